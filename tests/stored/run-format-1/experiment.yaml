test:
  run: IMPALA
  env: toys:cues
  stop: {timesteps_total: 1024, time_total_s: null}
  checkpoint_freq: 100
  keep_checkpoints_num: 5
  disable_evaluation_worker: false
  config:
    seed: 0
    env_config: {}
    model:
      custom_model: toys:Linear
      custom_model_config: {}
    wrappers: []
    augment: {translate: 0, cutout: 0}
    evaluation_temperature: 1.0
    rollout_fragment_length: 8
    train_batch_size: 64
    num_sgd_iter: 1
    sgd_minibatch_size: null
    max_policy_lag: 1
    gamma: 0.99
    lambda: 0.95
    optimizer: adam
    lr: 0.05
    lr_schedule: null
    entropy_coeff: 0.01
    entropy_coeff_schedule: null
    vf_loss_coeff: 0.5
    grad_clip: 0.5
    normalize_rewards: false
    num_workers: 0
    num_envs_per_worker: 8
    num_gpus: 0.0
    num_gpus_per_worker: 0.0
    learner_threads: 2
    worker_threads: 1
    env_threads: 1
    chunk_size: null
    precision: float32
    torch_compile: false
    stall_timeout_s: 120.0
    vtrace_clip_rho_threshold: 1.0
    vtrace_clip_pg_rho_threshold: 1.0
    clip_param: null
