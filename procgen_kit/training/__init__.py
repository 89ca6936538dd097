"""Trains one experiment within its budget, without Ray."""
