# Shows in a few minutes on two cores that a submission builds, trains and plays. Its score says little.
games: {coinrun: 1, starpilot: 1}
timesteps_total: 16384
time_total_s: 180
episodes: 32
rollout_time_s: 300
cpus: 2
memory_gb: 8
disk_gb: 10
