"""What Python callers and the commands share: a run from its experiment to its summary."""
