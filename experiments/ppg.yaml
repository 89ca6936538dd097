# PPG (Cobbe et al. 2021) in its single-network form, with the batch of one of the paper's four workers.
# docs/methods.md has the other differences. Its buffer takes 6 GiB.
ppg:
  run: PPG
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  checkpoint_freq: 32  # just after an auxiliary phase, when the buffer is empty
  keep_checkpoints_num: 2
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 0}
    model:
      custom_model: impala_cnn
      custom_model_config: {channels: [16, 32, 32]}
    aux_interval: 32
    aux_epochs: 6
    beta_clone: 1.0
