"""A run's folder: its record, checkpoints, progress and loggers."""
