"""Scores policies, locally and through Docker."""
