experiment:
  run: PPO
  env: procgen_env_wrapper
  stop: {timesteps_total: 8, time_total_s: null, training_iteration: null, episode_reward_mean: null}
  checkpoint_freq: 100
  keep_checkpoints_num: 5
  checkpoint_score_attr: null
  disable_evaluation_worker: false
  config:
    seed: 0
    env_config: {env_name: starpilot, distribution_mode: easy, num_levels: 0, start_level: 0,
      center_agent: true, paint_vel_info: false, use_backgrounds: true, use_generated_assets: false,
      use_monochrome_assets: false, restrict_themes: false}
    model:
      custom_model: impala_cnn
      custom_model_config:
        channels: [2]
        hidden: 4
        pooling: max
      use_lstm: false
      lstm_cell_size: 256
      lstm_use_prev_action_reward: false
    wrappers: []
    loggers: []
    augment: {translate: 0, cutout: 0}
    evaluation_temperature: 1.0
    evaluation_interval: null
    evaluation_num_episodes: 64
    initial_weights: null
    initial_weights_strict: true
    freeze: []
    rollout_fragment_length: 4
    train_batch_size: 8
    num_sgd_iter: 3
    sgd_minibatch_size: 8
    max_policy_lag: 0
    gamma: 0.999
    lambda: 0.95
    optimizer: adam
    lr: 0.0005
    lr_schedule: null
    adam_epsilon: null
    weight_decay: 0.0
    entropy_coeff: 0.01
    entropy_coeff_schedule: null
    vf_loss_coeff: 0.5
    grad_clip: 0.5
    normalize_rewards: false
    normalize_rewards_gamma: null
    num_learners: 1
    num_workers: 0
    num_envs_per_worker: 2
    num_gpus: 0.0
    num_gpus_per_worker: 0.0
    learner_threads: 1
    worker_threads: 1
    env_threads: 1
    chunk_size: null
    precision: float32
    cuda_graphs: false
    torch_compile: false
    deterministic: false
    stall_timeout_s: 120.0
    vtrace_clip_rho_threshold: 1.0
    vtrace_clip_pg_rho_threshold: 1.0
    clip_param: 0.2
    vf_clip_param: 0.2
