import codecs
from dataclasses import replace

import pytest
from helpers import LAPTOP, ROOT, experiment, kit
from hypothesis import example, given
from hypothesis import strategies as st

from procgen_kit.api.launch import train
from procgen_kit.config.loader import Draft, parse_overrides
from procgen_kit.config.reader import Document
from procgen_kit.config.schema import flatten
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import decode
from procgen_kit.training.plan import make_plan

CLEAN = """\
mine:  # café
  run: IMPALA
  stop: {timesteps_total: 8000000}
  config:
    env_config: {env_name: coinrun, distribution_mode: easy}
    lr: 0.0005
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *assignments):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Draft.read(path).with_values(parse_overrides(assignments)).check()

    return load


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("coinrun", "CoinRun").replace("easy", "Easy"),
        CLEAN.replace("0.0005", "5e-4").replace("8000000", "8e6"),
        CLEAN.replace("8000000", "8_000_000"),
        CLEAN.replace("8000000", "8,000,000"),
        CLEAN.replace("{timesteps_total: 8000000}", "\n    timesteps_total: 8,000,000"),
        CLEAN.replace("8000000", "8 000 000"),
        "base: &base {lr: 0.0005}\n" + CLEAN.replace("lr: 0.0005", "<<: *base"),
        CLEAN + "    lr: 5.0e-4\n",
        CLEAN + "    model: {custom_model: impala_cnn_tf}\n",
        CLEAN + "    model: {custom_model: impala_cnn_torch, custom_options: {}}\n",
    ],
    ids=range(15),
)
def test_a_file_as_people_save_it_equals_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


def test_every_problem_is_reported_at_once_with_its_line_and_fix(load):
    text = CLEAN.replace("coinrun", "starpilt").replace("lr: 0.0005", "lr: fast")
    text += "    gama: 0.9\n    train_batch_size: 500\n    wrappers: [frame_stak]\n"
    text += "    model: {custom_model_config: {chanels: [1]}}\n    rollout_fragment_length: 32\n"
    with pytest.raises(Refused) as caught:
        load(text)
    fixes = {problem.line: problem.fix for problem in caught.value.problems}
    expected = {5: "starpilot", 6: "a number", 7: "gamma", 8: "512", 9: "frame_stack", 10: "channels"}
    assert fixes.keys() == expected.keys()
    assert all(word in fixes[line] for line, word in expected.items())
    assert "mine.yaml:7: config.gama" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model: {custom_model: uniform, use_lstm: true}", "no LSTM option"),
        ("batch_mode: complete_episodes", "batch size vary"),
        ("explore: false", "always samples"),
        ("model: {custom_preprocessor: Mine}", "wrapper"),
        ("num_workers: true", "whole number"),
        ("stall_timeout_s: 2:00", r"(?s)ambiguous.*7200.*120"),
        ("lr: 0,001", "a number"),
        ("kl_coeff: 0.5", "no adaptive KL penalty"),
        ("output: /tmp/batches", "not written"),
        ("evaluation_config: {exploration_config: {type: EpsilonGreedy}}", "softmax"),
        ("lr: {loguniform: [0.1, 1]}", "--samples"),
        ("num_learners: 3", "`num_learners: 2`"),
        ("gamma: .nan", "at most 1"),
        ("lr_schedule: [[5, 0.1], [1, 0.2]]", "places that rise"),
        ("gamma: {grid_search: [0.9, 0.99]}", "sweep"),
        ("sgd_minibatch_size: 16", "splits an unroll"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(load, line, said):
    with pytest.raises(Refused, match=said):
        load(f"{CLEAN}    {line}\n")


OLD = """\
old:
    env: stacked_procgen_env
    run: PPO
    disable_evaluation_worker: True
    checkpoint_at_end: True
    stop: {timesteps_total: 256}
    config:
        gamma: 0.9
        use_pytorch: False
        explore: True,
        kl_coeff: 0.0
        vf_share_layers: False
        lr_schedule: [[0, 5e-4], [8e6, 0]]
        entropy_coeff_schedule:
        num_workers: 6
        num_envs_per_worker: 12
        num_gpus: 0.3
        num_gpus_per_worker: 0.1
        sample_batch_size: 16
        train_batch_size: 128
        sgd_minibatch_size: 64
        gamma: 0.95
        model: {custom_model: impala_cnn_tf, custom_options: {channels: [4, 4]}}
"""


def test_a_2020_file_trains_with_notices(load, tmp_path, caplog):
    loaded, (repeated, omitted, schedule, ignored) = load(OLD)
    assert "runs to step 8,000,000" in schedule
    assert "num_sgd_iter is 3, not 30" in omitted
    assert not {"gamma", "lr"} & set(omitted.split())
    assert "`gamma` is repeated" in repeated
    assert all(key in ignored for key in ("checkpoint_at_end", "use_pytorch", "explore", "vf_share_layers"))
    config = loaded.config
    assert (config.gamma, config.rollout_fragment_length, config.lr_schedule) == (
        0.95,
        16,
        [(0, 5e-4), (8e6, 0)],
    )
    assert (config.wrappers, config.model.custom_model_config) == (
        [{"frame_stack": {"frames": 4}}],
        {"channels": [4, 4]},
    )
    assert train(loaded, tmp_path / "run", machine=replace(LAPTOP, cpus=1))["updates"] == 2
    assert caplog.text.count("scaled down") == 1
    assert "num_workers from 6 to 0, num_gpus from 0.3 to 0" in caplog.text


def test_a_random_policy_ignores_its_model(load):
    text = CLEAN.replace("IMPALA", "RandomPolicy") + "    model: {custom_preprocessor: Mine}\n"
    assert "model.custom_preprocessor" in load(text)[1][0]


def test_unknown_code_is_named_with_how_to_add_it(load):
    with pytest.raises(Refused, match=r"(?s)agents/sac/.*package\.module:function.*models/duel\.py"):
        load(
            CLEAN.replace("IMPALA", "SAC\n  env: mine")
            + "    model: {custom_model: duel}\n    dueling: true\n"
        )


def test_set_overrides_and_is_blamed_for_its_own_mistakes(load):
    loaded, _ = load(
        CLEAN, "config.env_config.env_name=maze", "stop.timesteps_total=2e4", "config.augment.cutout=3"
    )
    assert (loaded.game, loaded.stop.timesteps_total, loaded.config.augment.cutout) == ("maze", 20_000, 3)
    with pytest.raises(Refused, match=r"(?s)^--set: config\.lrr.*`lr`"):
        load(CLEAN, "config.lrr=1")
    with pytest.raises(Refused, match="KEY=VALUE"):
        load(CLEAN, "config.lr")


@pytest.mark.parametrize("key", ["lr", "entropy_coeff"])
def test_a_constant_never_loses_to_a_schedule_in_silence(load, key):
    scheduled = CLEAN.replace("lr: 0.0005", f"{key}_schedule: [[0, 0.1]]")
    for content, assignments, schedule, said in (
        (scheduled, [f"config.{key}=0.2"], None, "replaces the file's"),
        (scheduled, [f"config.{key}=0.2", f"config.{key}_schedule.0.1=0.3"], [(0, 0.3)], "no effect"),
        (f"{scheduled}    {key}: 0.2\n", [], [(0, 0.1)], "no effect"),
    ):
        loaded, (notice,) = load(content, *assignments)
        assert (getattr(loaded.config, key), getattr(loaded.config, f"{key}_schedule")) == (0.2, schedule)
        assert said in notice


@pytest.mark.parametrize("agent", ["PPO", "PPG", "RandomPolicy", "DrAC", "DAAC", "PLR", "DQN"])
def test_the_default_experiment_takes_any_agent(load, agent):
    assert load((ROOT / "experiments/impala.yaml").read_text(), f"run={agent}")[0].run == agent


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (BOMB, "aliases"),
        ("#" * 300_000, "larger than"),
        ("a: &a [*a]", "contains itself"),
        ("a: !!python/object/apply:os.getcwd []", "not allowed"),
        ("a:\n\trun: PPO", "2: the line has a tab in its indentation"),
        ("", "no named experiment"),
        (CLEAN + CLEAN.replace("mine", "other"), "several"),
    ],
    ids=range(7),
)
def test_hostile_or_empty_files_are_refused(load, content, said):
    with pytest.raises(Refused, match=said):
        load(content)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
KEYS = [*flatten(experiment().to_data()["test"]), "config", "stop", "config.model", "config.env_config"]


@given(st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=6))
def test_any_values_load_or_are_refused(overrides):
    try:
        loaded, _ = Draft.of(Document("f", {"e": {}})).with_values(overrides).check()
    except Refused as refusal:
        assert str(refusal)
    else:
        assert Draft.of(Document("f", loaded.to_data())).check()[0] == loaded


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.yaml")), ids=lambda path: path.stem)
def test_shipped_experiments_load_and_resolve_to_themselves(path, load):
    loaded, notices = Draft.read(path).check()
    resolved = make_plan(loaded, replace(LAPTOP, memory=60 * 2**30)).experiment
    assert notices == []
    assert load(resolved.to_yaml())[0] == resolved


def test_a_batch_too_large_for_memory_is_refused_with_the_estimate():
    with pytest.raises(Refused, match=r"needs about 12\.\d GiB of memory, and there is 8\.0 GiB"):
        make_plan(experiment(steps=2**20, train_batch_size=2**20), LAPTOP)


@pytest.mark.slow
def test_the_command_refuses_before_any_work(outputs):
    result, said = kit("train", "--set", "config.lrr=1", status=2)
    assert result["problems"][0]["fix"] in said
    assert not outputs.exists()


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=8), st.booleans())
@example("é→è", True)
@example("~{<:Ky2;S{#,NpJ)l6HK!#~}", False)
def test_valid_utf_8_is_read_as_that(words, has_mark):
    text = f"# {words}\nx:\n  run: IMPALA\n"
    assert decode(text.encode("utf-8-sig" if has_mark else "utf-8")) == text


@pytest.mark.parametrize("written", ["{num_levels:0}", "{env_name: maze, num_levels=0}", "{num_levels 0}"])
def test_a_key_that_runs_into_its_value_gets_advice_that_works(load, written):
    with pytest.raises(Refused, match="Write `num_levels: 0`"):
        load(f"mine:\n  config:\n    env_config: {written}\n")
