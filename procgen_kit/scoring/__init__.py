"""Plays a trained policy, and says how well it did."""
