# What every system in the speed benchmarks trains.
benchmark:
  run: IMPALA
  config:
    env_config: {env_name: starpilot, distribution_mode: easy}
    model: {custom_model: impala_cnn, custom_model_config: {channels: [16, 32, 32]}}
    rollout_fragment_length: 32
    train_batch_size: 512
    num_sgd_iter: 1
