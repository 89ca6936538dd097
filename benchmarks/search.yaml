# A search whose best setting is known: `x: 0.7`, `y: 0.2`. benchmarks/search.py has the env.
search:
  run: IMPALA
  env: benchmarks.search:Hill
  stop: {timesteps_total: 1152}
  config:
    env_config: {x: {uniform: [0, 1]}, y: {uniform: [0, 1]}}
    model: {custom_model: "benchmarks.near_free:Model"}
    num_workers: 0
    rollout_fragment_length: 8
    train_batch_size: 64
    lr: 0.1
