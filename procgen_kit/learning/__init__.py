"""The update step. It imports torch and NumPy only, so it runs without Ray or EnvPool."""
