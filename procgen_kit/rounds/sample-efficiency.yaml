# The competition's sample-efficiency track, on the six public games of its second round.
games: {coinrun: 1, bigfish: 1, miner: 1, chaser: 1, starpilot: 1, plunder: 1}
num_levels: 0
timesteps_total: 8000000
time_total_s: 7200
episodes: 1000
cpus: 8
memory_gb: 60
gpu: true
