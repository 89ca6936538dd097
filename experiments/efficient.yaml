# For 500,000 steps, at the baseline's width. On starpilot, Muon and max pooling matter most: with Adam
# and a flatten, the return stays near a blind policy's. On fruitbot the policy collapses unless
# layer_norm is on and the entropy bonus begins high.
efficient:
  run: IMPALA
  stop: {timesteps_total: 500000}
  checkpoint_freq: 20
  config:
    seed: 1
    env_config: {env_name: starpilot, distribution_mode: easy, num_levels: 0}
    model:
      custom_model: impala_cnn
      custom_model_config: {channels: [16, 32, 32], pooling: max, layer_norm: true}
    wrappers: [merge_actions, {action_repeat: {repeats: 2}}]
    normalize_rewards: true
    rollout_fragment_length: 64
    train_batch_size: 2048
    sgd_minibatch_size: 256
    num_sgd_iter: 2
    clip_param: 0.2
    # With 0.99, and a lambda of 0.8, it learns to wait on coinrun and miner. The short horizon avoids
    # that, at a cost on games with late rewards.
    gamma: 0.97
    lambda: 0.9
    optimizer: muon
    lr_schedule: [[0, 3.0e-3], [350000, 3.0e-3], [500000, 2.0e-4]]
    vf_loss_coeff: 4
    entropy_coeff_schedule: [[0, 0.04], [500000, 0.002]]
