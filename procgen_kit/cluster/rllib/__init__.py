"""Runs RLlib's own PPO, APPO and IMPALA as agents: on the experiment's game, wrappers and model."""
