"""All that uses Ray: its session, remote runners, the RLlib algorithm and sweeps."""
