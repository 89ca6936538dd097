"""Files and code from 2020, and the fixes that refusals suggest."""

import re

import pytest
import yaml
from helpers import experiment, game
from hypothesis import given
from hypothesis import strategies as st

from procgen_kit.config.legacy import FIXED, RLLIB_DEFAULTS
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.system.errors import Refused

# The default configs of RLlib 0.8.6.
MODEL = yaml.safe_load("""{
  conv_filters: null, conv_activation: relu, fcnet_activation: tanh, fcnet_hiddens: [256, 256], dim: 84,
  free_log_std: false, no_final_linear: false, vf_share_layers: true, use_lstm: false, max_seq_len: 20,
  lstm_cell_size: 256, lstm_use_prev_action_reward: false, state_shape: null, framestack: true,
  grayscale: false, zero_mean: true, custom_model: null, custom_model_config: {}, custom_action_dist: null,
  custom_preprocessor: null, custom_options: -1}""")
COMMON = {"model": MODEL} | yaml.safe_load("""{
  num_workers: 2, num_envs_per_worker: 1, rollout_fragment_length: 200, sample_batch_size: -1, num_gpus: 0,
  batch_mode: truncate_episodes, train_batch_size: 200, optimizer: {}, gamma: 0.99, horizon: null, env: null,
  soft_horizon: false, no_done_at_end: false, env_config: {}, normalize_actions: false, clip_rewards: null,
  clip_actions: true, preprocessor_pref: deepmind, lr: 0.0001, monitor: false, log_level: WARN, explore: true,
  callbacks: DefaultCallbacks, ignore_worker_failures: false, log_sys_usage: true, fake_sampler: false,
  framework: tf, eager_tracing: false, no_eager_on_workers: false, evaluation_interval: null, seed: null,
  exploration_config: {type: StochasticSampling}, evaluation_num_episodes: 10, in_evaluation: false,
  evaluation_config: {}, evaluation_num_workers: 0, custom_eval_function: null, sample_async: false,
  observation_filter: NoFilter, synchronize_filters: true, tf_session_args: {allow_soft_placement: true},
  local_tf_session_args: {inter_op_parallelism_threads: 8}, compress_observations: false, memory: 0,
  collect_metrics_timeout: 180, metrics_smoothing_episodes: 100, remote_worker_envs: false, eager: -1,
  remote_env_batch_wait_ms: 0, min_iter_time_s: 0, timesteps_per_iteration: 0, num_cpus_per_worker: 1,
  extra_python_environs_for_driver: {}, extra_python_environs_for_worker: {}, num_gpus_per_worker: 0,
  custom_resources_per_worker: {}, num_cpus_for_driver: 1, object_store_memory: 0, memory_per_worker: 0,
  object_store_memory_per_worker: 0, input: sampler, input_evaluation: [is, wis], postprocess_inputs: false,
  shuffle_buffer_size: 0, output: null, output_compress_columns: [obs, new_obs], use_pytorch: -1,
  output_max_file_size: 67108864,
  multiagent: {policies: {}, policy_mapping_fn: null, policies_to_train: null, observation_fn: null}}""")
PPO = COMMON | yaml.safe_load("""{
  use_critic: true, use_gae: true, lambda: 1.0, kl_coeff: 0.2, train_batch_size: 4000, num_sgd_iter: 30,
  sgd_minibatch_size: 128, shuffle_sequences: true, lr: 0.00005, lr_schedule: null, vf_share_layers: false,
  vf_loss_coeff: 1.0, entropy_coeff: 0.0, entropy_coeff_schedule: null, clip_param: 0.3, vf_clip_param: 10.0,
  grad_clip: null, kl_target: 0.01, simple_optimizer: false, _fake_gpus: false}""")
IMPALA = COMMON | yaml.safe_load("""{
  vtrace: true, vtrace_clip_rho_threshold: 1.0, vtrace_clip_pg_rho_threshold: 1.0, num_gpus: 1, lr: 0.0005,
  rollout_fragment_length: 50, train_batch_size: 500, min_iter_time_s: 10, num_data_loader_buffers: 1,
  minibatch_buffer_size: 1, num_sgd_iter: 1, replay_proportion: 0.0, replay_buffer_num_slots: 0,
  learner_queue_size: 16, learner_queue_timeout: 300, max_sample_requests_in_flight_per_worker: 2,
  broadcast_interval: 1, num_aggregation_workers: 0, grad_clip: 40.0, opt_type: adam, lr_schedule: null,
  decay: 0.99, momentum: 0.0, epsilon: 0.1, vf_loss_coeff: 0.5, entropy_coeff: 0.01,
  entropy_coeff_schedule: null, after_train_step: null}""")
APPO = IMPALA | yaml.safe_load("""{
  vtrace: false, use_critic: true, use_gae: true, lambda: 1.0, clip_param: 0.4, use_kl_loss: false,
  kl_coeff: 1.0, kl_target: 0.01, num_gpus: 0, replay_buffer_num_slots: 100}""")


def draft(run="IMPALA", **config):
    return Draft.of(Document("f.yaml", {"e": {"run": run, "config": config}}))


@pytest.mark.parametrize(("run", "defaults"), [("PPO", PPO), ("IMPALA", IMPALA), ("APPO", APPO)])
def test_rllibs_defaults_load_together_and_each_size_alone(run, defaults):
    loaded, notices = draft(run, **defaults).check()
    assert (loaded.config.lr, loaded.config.train_batch_size) == (
        defaults["lr"],
        defaults["train_batch_size"],
    )
    assert any("`kl_coeff`" in notice and "not applied" in notice for notice in notices) == (run != "IMPALA")
    for key in {"train_batch_size", "rollout_fragment_length", "sgd_minibatch_size"} & set(defaults):
        assert getattr(draft(run, **{key: defaults[key]}).check()[0].config, key) == defaults[key]
    listed = RLLIB_DEFAULTS.get(run.lower(), {})
    assert all(defaults.get(key, value) == value for key, value in listed.items())


def test_a_minibatch_that_was_never_set_is_fitted_with_a_notice():
    loaded, (notice,) = draft("PPO", rollout_fragment_length=100, train_batch_size=400).check()
    assert (loaded.config.train_batch_size, loaded.config.sgd_minibatch_size) == (400, 400)
    assert "default sgd_minibatch_size of 2048" in notice


@pytest.mark.parametrize(
    ("scoring", "temperature"),
    [
        ({"exploration_config": {"type": "SoftQ", "temperature": 0.25}}, 0.25),
        ({"explore": False}, 0),
        ({}, 1),
    ],
)
def test_evaluation_config_sets_how_a_policy_is_scored(scoring, temperature):
    assert draft(evaluation_config=scoring).check()[0].config.evaluation_temperature == temperature


def test_only_a_file_from_2020_is_told_of_omitted_keys():
    assert draft("PPO").check()[1] == []
    omitted, ignored = draft("PPO", env_config={"return_max": 10}, use_pytorch=True).check()[1]
    assert "lr is 0.0005, not 5e-05" in omitted
    assert "use_pytorch" in ignored
    assert "return_max" in ignored


def test_the_name_that_a_refusal_gives_for_new_code_works(tmp_path, monkeypatch):
    (tmp_path / "agents").mkdir()
    with pytest.raises(Refused) as caught:
        draft("custom/MyTrainer").check()
    path = tmp_path / re.search(r"write (\S+)", str(caught.value))[1]
    path.parent.mkdir()
    path.write_text("from agents.ppo import Agent\n")
    monkeypatch.setenv("PROCGEN_KIT_PROJECT", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        draft("custom/MyTrainer", model={"custom_model": "toys:Linear"}).check()[0].config.vf_clip_param
        == 0.2
    )


@pytest.mark.parametrize(
    ("code", "kind", "said"),
    [
        (
            "from ray.rllib.gone import TorchModelV2\nclass Old(TorchModelV2): ...",
            "model",
            "return logits, values",
        ),
        (
            "import torch\nclass TorchModelV2: ...\nclass Old(TorchModelV2, torch.nn.Module): ...",
            "model",
            "ModelV2",
        ),
        ("import gym\nclass Old(gym.Wrapper): ...", "wrapper", "VectorWrapper"),
        ("import gymnasium\nclass Old(gymnasium.ObservationWrapper): ...", "wrapper", "single env"),
    ],
)
def test_code_from_2020_is_refused_with_its_port(tmp_path, monkeypatch, code, kind, said):
    module = f"old_{len(code)}"
    (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.setenv("PROCGEN_KIT_PROJECT", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    config = (
        {"model": {"custom_model": f"{module}:Old"}} if kind == "model" else {"wrappers": [f"{module}:Old"]}
    )
    with pytest.raises(Refused, match=said):
        draft("agents.impala:Agent", **config).check()


def test_a_name_in_another_alphabet(tmp_path):
    text = "# Первый опыт с малой моделью.\nопыт:\n" + "".join(  # noqa: RUF001
        f"  {line}\n"
        for line in yaml.safe_dump({"stop": {"timesteps_total": 4096}, "checkpoint_freq": 2}).splitlines()
    )
    (tmp_path / "e.yaml").write_bytes(text.encode("cp1251"))
    assert Draft.read(tmp_path / "e.yaml").check()[0].name == "опыт"


def applied(draft, problem):
    """The draft, changed as the problem's fix says."""
    *path, key = problem.message.partition(":")[0].split(".")
    changed = draft.with_values({})
    section = changed.document.data
    for name in path:
        section = section[name]
    if word := re.match(r"Did you mean `(\w+)`|Use one of: (\w+)", problem.fix):
        if "unknown key" in problem.message:
            section[word[1]] = section.pop(key)
        else:
            section[key] = word[1] or word[2]
    elif problem.fix.startswith("Remove it"):
        del section[key]
    else:
        values = re.findall(r"`(\w+): (\d+)`", problem.fix)
        assert values, problem
        section.update({name: int(value) for name, value in values})
    return changed


sizes = st.fixed_dictionaries(
    {},
    optional={
        key: st.integers(1, 5000)
        for key in ("train_batch_size", "rollout_fragment_length", "sgd_minibatch_size")
    },
)
names = st.sampled_from([*experiment().to_data()["test"]["config"], *FIXED["config"], "scale_rewards"])
misspelt = st.builds(lambda name, at: name[:at] + "x" + name[at + 1 :] + "s", names, st.integers(0, 5))
mistakes = st.one_of(
    sizes,
    st.builds(lambda n: {"num_learners": n}, st.integers(1, 40)),
    st.dictionaries(misspelt, st.sampled_from([2.5, "text", True]), min_size=1, max_size=1),
    st.dictionaries(st.sampled_from(list(FIXED["config"])), st.just("other"), min_size=1, max_size=1),
    st.builds(lambda name: {"env_config": {"env_name": name}}, st.sampled_from(["minor", "qqq"])),
    st.sampled_from(
        [{"env_config": {"distribution_mode": "memory"}}, {"optimizer": "moun"}, {"scale_reward": 2.0}]
    ),
)


@given(st.sampled_from(["IMPALA", "PPO", "DQN"]), mistakes, st.booleans())
def test_every_suggested_fix_loads(run, config, recurrent):
    mistaken = draft(run, **{"model": {"use_lstm": recurrent and run != "DQN"}, **config})
    for problem in mistaken.examine()[1]:
        assert len(problem.fix) < 250
        mistaken = applied(mistaken, problem)
    assert mistaken.examine()[1] == []


def test_sizes_are_refused_once_with_ones_that_load():
    uneven = draft("PPO", rollout_fragment_length=300, train_batch_size=4096, sgd_minibatch_size=512)
    (problem,) = uneven.examine()[1]
    config = applied(uneven, problem).check()[0].config
    assert (config.train_batch_size, config.sgd_minibatch_size) == (4200, 525)
    with pytest.raises(Refused, match="`timesteps_total: 128`"):
        game(steps=100)
