# The competition setting, and the default submission. docs/experiments.md lists every key.
impala:
  run: IMPALA
  env: procgen_env_wrapper
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 100
  keep_checkpoints_num: 5
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0, start_level: 0}
    model: {custom_model: impala_cnn, custom_model_config: {channels: [16, 32, 32]}}
    wrappers: []
    num_workers: auto
    num_envs_per_worker: auto
    num_gpus: auto
    rollout_fragment_length: 32
    train_batch_size: 512
    num_sgd_iter: 1
    normalize_rewards: true
    gamma: 0.99
    lambda: 0.95
    lr: 5.0e-4
    entropy_coeff: 0.01
