generalization:
  run: IMPALA
  env: procgen_env_wrapper
  stop: {timesteps_total: 8000000, time_total_s: null, training_iteration: null, episode_reward_mean: null}
  checkpoint_freq: 50
  keep_checkpoints_num: 2
  checkpoint_score_attr: null
  disable_evaluation_worker: false
  config:
    seed: 0
    env_config: {env_name: starpilot, distribution_mode: easy, num_levels: 200, start_level: 0,
      center_agent: true, paint_vel_info: false, use_backgrounds: true, use_generated_assets: false,
      use_monochrome_assets: false, restrict_themes: false}
    model:
      custom_model: focus_cnn
      custom_model_config: {}
      use_lstm: false
      lstm_cell_size: 256
      lstm_use_prev_action_reward: false
    wrappers:
    - merge_actions: {}
    - frame_stack: {frames: 2}
    loggers: []
    augment: {translate: 0, cutout: 0}
    reflect_episodes: true
    evaluation_temperature: 1.0
    evaluation_interval: 122
    evaluation_num_episodes: 32
    initial_weights: null
    initial_weights_strict: true
    freeze: []
    rollout_fragment_length: 64
    train_batch_size: 4096
    num_sgd_iter: 1
    sgd_minibatch_size: 512
    max_policy_lag: 1
    gamma: 0.99
    lambda: 0.85
    optimizer: muon
    lr: 0.0005
    lr_schedule:
    - [0%, 0.003]
    - [12.5%, 0.0025]
    - [100%, 0.0001]
    adam_epsilon: null
    weight_decay: 0.02
    entropy_coeff: 0.01
    entropy_coeff_schedule:
    - [0%, 0.02]
    - [12.5%, 0.015]
    - [100%, 0.003]
    vf_loss_coeff: 1.0
    grad_clip: 0.5
    normalize_rewards: true
    normalize_rewards_gamma: null
    num_learners: 1
    num_workers: 0
    num_envs_per_worker: 64
    num_gpus: 0.0
    num_gpus_per_worker: 0.0
    learner_threads: 1
    worker_threads: 1
    env_threads: 1
    chunk_size: null
    precision: bfloat16
    cuda_graphs: false
    torch_compile: false
    deterministic: false
    stall_timeout_s: 120.0
    vtrace_clip_rho_threshold: 1.0
    vtrace_clip_pg_rho_threshold: 1.0
    clip_param: 0.2
    advantage_memory: 0.98
    previous_action_coeff: 0.2
