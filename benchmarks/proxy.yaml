# A recipe at a size that two cores can repeat. docs/results.md changes one thing in it at a time.
proxy:
  run: IMPALA
  stop: {timesteps_total: 250000}
  config:
    env_config: {env_name: starpilot, distribution_mode: easy, num_levels: 0}
    model: {custom_model: "benchmarks.proxy:Model"}
    wrappers: [merge_actions, {action_repeat: {repeats: 2}}]
    normalize_rewards: true
    rollout_fragment_length: 64
    train_batch_size: 2048
    sgd_minibatch_size: 256
    num_sgd_iter: 2
    clip_param: 0.2
    gamma: 0.99
    lambda: 0.8
    optimizer: muon
    lr_schedule: [[0, 3.0e-3], [175000, 3.0e-3], [250000, 2.0e-4]]
    vf_loss_coeff: 4
    entropy_coeff_schedule: [[0, 0.04], [250000, 0.002]]
