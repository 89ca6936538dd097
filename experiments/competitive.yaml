# A recipe for the evaluator's node: 8 vCPUs, one GPU, two hours. It has the 2020 finalists' width, two
# stacked frames, and batches that fill a GPU. It was not measured on such a node, nor at this budget.
competitive:
  run: IMPALA
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 50
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0}
    model:
      custom_model: impala_cnn
      custom_model_config: {channels: [32, 64, 64], pooling: max, layer_norm: true}
    wrappers: [merge_actions, {frame_stack: {frames: 2}}]
    normalize_rewards: true
    rollout_fragment_length: 64
    train_batch_size: 8192
    sgd_minibatch_size: 1024
    num_sgd_iter: 2
    clip_param: 0.2
    gamma: 0.995
    lambda: 0.95
    optimizer: muon
    lr_schedule: [[0, 2.0e-3], [8000000, 1.0e-4]]
    vf_loss_coeff: 4
    entropy_coeff_schedule: [[0, 0.04], [1000000, 0.01], [8000000, 0.002]]
