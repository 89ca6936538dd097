"""Sampling, the RLlib algorithm and run folders."""
