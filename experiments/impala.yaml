# The IMPALA paper's network at the competition's budget. It has not been scored, and needs a GPU to end in time.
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
    lr_schedule: [[0%, 2.0e-3], [3.125%, 2.0e-3], [6.25%, 3.0e-4], [100%, 5.0e-5]]
    # Keep both weights low. With a value weight of 4 and an entropy bonus of 0.03, the policy stays uniform on coinrun.
    vf_loss_coeff: 1
    entropy_coeff_schedule: [[0%, 0.01], [6.25%, 0.01], [100%, 0.002]]
