# Prioritized Level Replay (Jiang et al. 2021) on 200 levels. The keys that are left out have PPO's defaults.
plr:
  run: PLR
  stop: {timesteps_total: 25000000}  # as in the paper. The competition allows 8M.
  checkpoint_freq: 10
  config:
    seed: 0
    env_config: {env_name: coinrun, distribution_mode: easy, num_levels: 200}
    model: {custom_model: impala_cnn, custom_model_config: {channels: [16, 32, 32]}}
    replay_temperature: 0.1
    staleness_coeff: 0.1
