"""Reads and checks experiment files, and fits them to the machine."""
