"""What becomes of the keys that 2020 experiment files have and this kit has not."""

import json
from collections.abc import Collection
from typing import Any

from procgen_kit.config.checking import INVALID, Checker
from procgen_kit.config.reader import Keys

RENAMED = {
    "config": {"sample_batch_size": "rollout_fragment_length", "num_env_runners": "num_workers"},
    "model": {"custom_options": "custom_model_config"},
}
DEPRECATED = -1  # RLlib's default for an old name

# They cannot change what is learnt here, whatever their value.
IGNORED = {
    "experiment": "checkpoint_at_end local_dir max_failures verbose",
    "config": """
        _fake_gpus broadcast_interval clip_actions collect_metrics_timeout compress_observations
        custom_resources_per_worker decay eager eager_tracing epsilon evaluation_num_workers framework
        ignore_worker_failures in_evaluation input_evaluation kl_target learner_queue_size
        learner_queue_timeout local_tf_session_args log_level log_sys_usage
        max_sample_requests_in_flight_per_worker memory memory_per_worker metrics_smoothing_episodes
        min_iter_time_s minibatch_buffer_size momentum monitor no_eager_on_workers normalize_actions
        num_aggregation_workers num_cpus_for_driver num_cpus_per_worker num_data_loader_buffers
        object_store_memory object_store_memory_per_worker output_compress_columns output_max_file_size
        postprocess_inputs preprocessor_pref remote_env_batch_wait_ms remote_worker_envs
        replay_buffer_num_slots sample_async shuffle_buffer_size simple_optimizer synchronize_filters
        tf_session_args timesteps_per_iteration use_pytorch vf_share_layers
    """,
    "model": "max_seq_len state_shape vf_share_layers",
    "env_config": "render_mode return_blind return_max return_min",
}

# They shaped RLlib's built-in networks, so a custom model never read them. These were their defaults.
BUILT_IN_NETWORK = {
    "conv_activation": "relu", "conv_filters": None, "dim": 84, "fcnet_activation": "tanh",
    "fcnet_hiddens": [256, 256], "framestack": True, "free_log_std": False, "grayscale": False,
    "no_final_linear": False, "zero_mean": True,
}  # fmt: skip

_WRAPPER = "A wrapper can do it: list that under `wrappers`."
_OWN_AGENT = "An agent of your own can do it (docs/extending.md)."
_SAMPLES = ("training always samples its actions", "For scoring, see evaluation_temperature.")
_NO_CODE = ("a file cannot name code there", "See `loggers`, and log_metric in docs/extending.md.")
_ENVIRON = ("the kit sets no variables", "Export them before you run the command.")
_ONE_AGENT: dict[str, Any] = {
    "policies": {},
    "policy_mapping_fn": None,
    "policies_to_train": None,
    "observation_fn": None,
}
# key: (the values that ask for what the kit does anyway, why others are refused, what else to do)
FIXED: dict[str, dict[str, tuple[tuple[Any, ...], str, str]]] = {
    "experiment": {"num_samples": ((1,), "`train` makes one run", "See `sweep --seeds` and `--samples`.")},
    "config": {
        "after_train_step": ((None,), *_NO_CODE),
        "batch_mode": (("truncate_episodes",), "whole episodes would make the batch size vary", ""),
        "callbacks": ((None, {}, "DefaultCallbacks"), *_NO_CODE),
        "clip_rewards": ((None, False), "rewards are not clipped", "normalize_rewards scales them."),
        "custom_eval_function": ((None,), *_NO_CODE),
        "env": ((None, "procgen_env_wrapper"), "the env is not named here", "Name it beside `run`."),
        "exploration_config": ((None, {}, {"type": "StochasticSampling"}), *_SAMPLES),
        # `True,` is text, with its comma: the 2020 kit's own files have it.
        "explore": ((True, "True,", "true,"), *_SAMPLES),
        "extra_python_environs_for_driver": ((None, {}), *_ENVIRON),
        "extra_python_environs_for_worker": ((None, {}), *_ENVIRON),
        "fake_sampler": ((False,), "every batch is really played", ""),
        "horizon": ((None,), "episodes end only when the game ends them", _WRAPPER),
        "input": (("sampler",), "there is no offline training", ""),
        "kl_coeff": ((0,), "there is no adaptive KL penalty", _OWN_AGENT),
        "multiagent": ((None, {}, _ONE_AGENT), "there is one policy", ""),
        "no_done_at_end": ((False,), "episode ends always cut the return", _WRAPPER),
        "observation_filter": (
            ("NoFilter",),
            "frames reach the model unfiltered",
            "Scale them in the model.",
        ),
        "opt_type": (("adam",), "RMSProp is not offered", "See `optimizer`."),
        "output": ((None,), "batches are not written to files", _OWN_AGENT),
        "replay_proportion": ((0,), "this agent replays nothing", _OWN_AGENT),
        "shuffle_sequences": ((True,), "minibatches are always shuffled", ""),
        "soft_horizon": ((False,), "episodes end only when the game ends them", _WRAPPER),
        "use_critic": ((True,), "advantages always use the value head", _OWN_AGENT),
        "use_gae": ((True,), "advantages always use the value head", "With lambda at 1, returns are whole."),
        "use_kl_loss": ((False,), "there is no KL penalty", _OWN_AGENT),
        "vtrace": ((True,), "V-trace is always on", "With max_policy_lag at 0, it is plain GAE."),
    },
    "model": {
        "custom_action_dist": (
            (None,),
            "actions are drawn from the softmax",
            "Shape the logits in the model.",
        ),
        "custom_preprocessor": ((None,), "RLlib's preprocessors are gone", _WRAPPER),
        "use_attention": ((False,), "no shipped model has attention", "See use_lstm."),
    },
    "env_config": {
        "rand_seed": ((None,), "levels are seeded by the run", "See config.seed."),
        "use_sequential_levels": ((False,), "EnvPool's sequential levels do not work", ""),
    },
}
# Defaults of RLlib's PPO and APPO that the kit cannot follow. They load, with a notice of their own.
UNFOLLOWED = {"kl_coeff": (0.2, 1.0), "vtrace": (False,)}

# RLlib 0.8.6's defaults for the keys that decide what is learnt.
_IMPALA = {
    "rollout_fragment_length": 50, "train_batch_size": 500, "num_sgd_iter": 1, "gamma": 0.99, "lambda": 1.0,
    "lr": 5e-4, "vf_loss_coeff": 0.5, "entropy_coeff": 0.01, "grad_clip": 40.0,
}  # fmt: skip
_PPO = _IMPALA | {
    "rollout_fragment_length": 200, "train_batch_size": 4000, "sgd_minibatch_size": 128, "num_sgd_iter": 30,
    "lr": 5e-5, "vf_loss_coeff": 1.0, "entropy_coeff": 0.0, "grad_clip": None, "clip_param": 0.3,
    "vf_clip_param": 10.0, "normalize_rewards": False,
}  # fmt: skip
RLLIB_DEFAULTS: dict[str, dict[str, Any]] = {"impala": _IMPALA, "ppo": _PPO}


def note_omitted_keys(run: str, given: Collection[str], used: dict[str, Any], checker: Checker) -> None:
    """Tells a file from 2020 where leaving a key out no longer means what it meant."""
    changed = [
        f"{key} is {json.dumps(used[key])}, not {json.dumps(default)}"
        for key, default in RLLIB_DEFAULTS.get(run.lower(), {}).items()
        if key not in given and used.get(f"{key}_schedule") is None and used.get(key, default) != default
    ]
    if changed:
        checker.notices.append(
            f"Keys that are left out have this kit's defaults, not RLlib's: {'; '.join(changed)}."
        )


def take_evaluation_config(given: dict[str, Any], checker: Checker) -> None:
    """In 2020 it said how a policy was scored. What it said of the actions becomes a temperature."""
    keys = ("config", "evaluation_config")
    scoring = checker.mapping(given.pop("evaluation_config", None), keys)
    exploration = checker.mapping(scoring.pop("exploration_config", None), (*keys, "exploration_config"))
    explores = scoring.pop("explore", True)
    explores = checker.value(
        bool, explores.rstrip(",") if isinstance(explores, str) else explores, (*keys, "explore")
    )
    checker.ignored += [f"evaluation_config.{key}" for key in scoring]
    kind = exploration.get("type", "StochasticSampling")
    if explores and kind == "StochasticSampling":
        return
    if explores and kind != "SoftQ":
        message = (
            f"{kind!r} cannot be honoured: a scored policy draws from its softmax, or takes its best action"
        )
        return checker.error((*keys, "exploration_config"), message, "Remove it. See evaluation_temperature.")
    where = (*keys, "exploration_config", "temperature")
    temperature = (
        checker.value(float, exploration.get("temperature", 1), where, {"ge": 0}) if explores else 0.0
    )
    if temperature is not INVALID:
        used = given.setdefault("evaluation_temperature", temperature)
        overruled = "" if used == temperature else f", but evaluation_temperature ({used}) wins"
        checker.notices.append(
            f"evaluation_config scores the policy at the temperature {temperature:g}{overruled}."
        )


def drop_legacy_keys(
    given: dict[str, Any], section: str, keys: Keys, checker: Checker, declared: Collection[str] = ()
) -> dict[str, Any]:
    """One section without its 2020 keys. A key that the agent has `declared` stays."""
    kept: dict[str, Any] = {}
    for name, value in given.items():
        is_unset = value == DEPRECATED and name in RENAMED.get(section, {})
        if is_unset or (name, value) in (("optimizer", {}), ("custom_model", None)):
            checker.ignored.append(name)
        elif name in declared:
            kept[name] = value
        elif new := RENAMED.get(section, {}).get(name):
            if isinstance(value, dict | None) and isinstance(given.get(new), dict | None):
                kept[new] = {**(value or {}), **(given.get(new) or {})}
            else:
                kept[new] = given.get(new, value)
                if kept[new] != value:
                    checker.notices.append(f"`{name}` is the old name of `{new}`, which wins.")
            lines = checker.document.lines
            for old in [path for path in lines if path[: len(keys) + 1] == (*keys, name)]:
                lines.setdefault((*keys, new, *old[len(keys) + 1 :]), lines[old])
        elif name in FIXED[section]:
            allowed, reason, fix = FIXED[section][name]
            if value in allowed:
                checker.ignored.append(name)
            elif value in UNFOLLOWED.get(name, ()):
                checker.notices.append(
                    f"`{name}` has RLlib's default of {value}, which is not applied: {reason}."
                )
            else:
                checker.error(
                    (*keys, name), f"{value!r} cannot be honoured: {reason}", f"Remove it. {fix}".strip()
                )
        elif (
            section == "model"
            and not given.get("custom_model")
            and BUILT_IN_NETWORK.get(name, value) != value
        ):
            fix = "Remove it. Write the network in models/, and name it with custom_model."
            checker.error((*keys, name), "RLlib's built-in networks are not used", fix)
        elif name in IGNORED[section].split() or (section == "model" and name in BUILT_IN_NETWORK):
            checker.ignored.append(name)
        else:
            kept.setdefault(name, value)
    return kept
