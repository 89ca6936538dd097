"""Envs and a model give a batch. Training and scoring both act through it."""
