"""The games and their wrappers."""
