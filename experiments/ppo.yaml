# PPO with the settings that Cobbe et al. (2020) published for Procgen's easy mode.
ppo:
  run: PPO
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 10
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0}
    model: {custom_model: impala_cnn, custom_model_config: {channels: [16, 32, 32]}}
    normalize_rewards: true
    rollout_fragment_length: 256
    train_batch_size: 16384  # 64 envs
    sgd_minibatch_size: 2048
    num_sgd_iter: 3
    gamma: 0.999
    lambda: 0.95
    lr: 5.0e-4
    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    grad_clip: 0.5
