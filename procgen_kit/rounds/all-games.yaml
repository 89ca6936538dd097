# All 16 games, on all levels, with the competition's budget for each.
games: [bigfish, bossfight, caveflyer, chaser, climber, coinrun, dodgeball, fruitbot,
        heist, jumper, leaper, maze, miner, ninja, plunder, starpilot]
num_levels: 0
timesteps_total: 8000000
time_total_s: 7200
episodes: 1000
cpus: 8
memory_gb: 60
gpu: true
