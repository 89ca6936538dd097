# cpu.yaml for the generalization track: 200 training levels, each in its mirrors, and a test curve.
generalization:
  run: IMPALA
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 50
  keep_checkpoints_num: 2
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 200}
    model: {custom_model: focus_cnn}
    wrappers: [merge_actions, {frame_stack: {frames: 2}}]
    reflect_episodes: true
    evaluation_interval: 122  # every 500,000 steps
    evaluation_num_episodes: 32
    rollout_fragment_length: 64
    train_batch_size: 4096
    sgd_minibatch_size: 512
    num_sgd_iter: 1
    clip_param: 0.2
    normalize_rewards: true
    advantage_memory: 0.98
    previous_action_coeff: 0.2
    gamma: 0.99
    lambda: 0.85
    optimizer: muon
    weight_decay: 0.02
    lr_schedule: [[0%, 3.0e-3], [12.5%, 2.5e-3], [100%, 1.0e-4]]
    vf_loss_coeff: 1
    entropy_coeff_schedule: [[0%, 0.02], [12.5%, 0.015], [100%, 0.003]]
