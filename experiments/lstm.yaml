# impala.yaml with the LSTM of the IMPALA paper (Espeholt et al. 2018), which also sees the last action and reward.
lstm:
  run: IMPALA
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 100
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0}
    model:
      custom_model: impala_cnn
      custom_model_config: {channels: [16, 32, 32], pooling: max, layer_norm: true}
      use_lstm: true
      lstm_cell_size: 256
      lstm_use_prev_action_reward: true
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
    vf_loss_coeff: 1
    entropy_coeff_schedule: [[0%, 0.01], [6.25%, 0.01], [100%, 0.002]]
