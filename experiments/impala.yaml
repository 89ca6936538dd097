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
    model:
      custom_model: impala_cnn
      custom_model_config: {channels: [16, 32, 32], pooling: max, layer_norm: true}
    wrappers: []
    num_workers: auto
    num_envs_per_worker: auto
    num_gpus: auto
    rollout_fragment_length: 32
    train_batch_size: 512
    sgd_minibatch_size: 128
    num_sgd_iter: 1
    clip_param: 0.2  # null: plain V-trace, on whole unrolls
    normalize_rewards: true
    gamma: 0.99
    lambda: 0.9
    optimizer: muon
    lr_schedule: [[0, 2.0e-3], [250000, 2.0e-3], [500000, 3.0e-4], [8000000, 5.0e-5]]
    # With 4 and 0.03 in these two, the policy stays uniform on coinrun, so that it waits.
    vf_loss_coeff: 1
    entropy_coeff_schedule: [[0, 0.01], [500000, 0.01], [8000000, 0.002]]
