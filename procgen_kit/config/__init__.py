"""An experiment file becomes a checked `Experiment`. Nothing here imports torch."""
