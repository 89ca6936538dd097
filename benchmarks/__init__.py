"""Speed and memory, as ratios to a peer in the same run. docs/benchmarks.md gives the methods."""
