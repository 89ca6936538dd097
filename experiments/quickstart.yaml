# Learns coinrun on a laptop in a few minutes, with plain V-trace and Adam.
quickstart:
  run: IMPALA
  env: procgen_env_wrapper
  stop: {timesteps_total: 800000, time_total_s: 470}
  checkpoint_freq: 200
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0, start_level: 0}
    model: {custom_model: small_cnn}
    wrappers: [merge_actions]
    normalize_rewards: true
    rollout_fragment_length: 32
    train_batch_size: 1024
    gamma: 0.99
    lambda: 0.95
    lr_schedule: [[0%, 7.0e-4], [50%, 7.0e-4], [100%, 1.0e-4]]
    entropy_coeff: 0.005
