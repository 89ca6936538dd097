"""Validates, builds, evaluates and submits a repository."""
