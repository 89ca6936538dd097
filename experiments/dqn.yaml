# Double, dueling, 3-step DQN. Its buffer takes 2.9 GiB.
dqn:
  run: DQN
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 0
  keep_checkpoints_num: 2
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0}
    model: {custom_model: impala_cnn, custom_model_config: {channels: [16, 32, 32]}}
    wrappers: [merge_actions]
    buffer_size: 250000
    n_step: 3
    target_network_update_freq: 8192
    epsilon_timesteps: 250000
    final_epsilon: 0.01
