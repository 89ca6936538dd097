"""Checks, builds and sends a submission."""
