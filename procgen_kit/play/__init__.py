"""Lets a person play a level in the browser."""
