"""What becomes of the keys that 2020 experiment files have and this kit has not."""

from collections.abc import Collection
from typing import Any

from procgen_kit.config.checking import Checker
from procgen_kit.config.reader import Keys

RENAMED = {
    "config": {"sample_batch_size": "rollout_fragment_length", "num_env_runners": "num_workers"},
    "model": {"custom_options": "custom_model_config"},
}

# They cannot change what is learnt here, whatever their value.
IGNORED = {
    "experiment": "checkpoint_at_end checkpoint_score_attr local_dir max_failures verbose",
    "config": """
        broadcast_interval clip_actions collect_metrics_timeout compress_observations eager
        eager_tracing evaluation_config
        evaluation_num_workers framework ignore_worker_failures kl_target learner_queue_size
        learner_queue_timeout log_level log_sys_usage max_sample_requests_in_flight_per_worker
        metrics_smoothing_episodes min_iter_time_s minibatch_buffer_size monitor normalize_actions
        num_aggregation_workers num_cpus_for_driver num_cpus_per_worker num_data_loader_buffers
        preprocessor_pref remote_worker_envs replay_buffer_num_slots sample_async simple_optimizer
        synchronize_filters tf_session_args timesteps_per_iteration use_pytorch vf_share_layers
    """,
    "model": "max_seq_len vf_share_layers",
    "env_config": "render_mode",
}

# They shaped RLlib's built-in networks, so a custom model never read them.
BUILT_IN_NETWORK = {
    "conv_activation", "conv_filters", "dim", "fcnet_activation", "fcnet_hiddens", "framestack",
    "free_log_std", "grayscale", "no_final_linear", "zero_mean",
}  # fmt: skip

_WRAPPER = "Write it as a wrapper, and list that under `wrappers`."
_OWN_AGENT = "Remove it, or add it in an agent of your own (docs/extending.md)."
_SAMPLES = ("training always samples its actions", "Remove it. For rollout, see evaluation_temperature.")
# key: (the values that ask for what the kit does anyway, why others are refused, the fix)
FIXED: dict[str, dict[str, tuple[tuple[Any, ...], str, str]]] = {
    "experiment": {"num_samples": ((1,), "`train` makes one run", "Use `sweep --seeds N`.")},
    "config": {
        "batch_mode": (
            ("truncate_episodes",),
            "whole episodes would make the batch size vary",
            "Use truncate_episodes, or remove it.",
        ),
        "clip_rewards": ((None, False), "rewards are not clipped", "Use normalize_rewards."),
        "exploration_config": ((None, {}, {"type": "StochasticSampling"}), *_SAMPLES),
        # `True,` is text, with its comma: the 2020 kit's own files have it.
        "explore": ((True, "True,", "true,"), *_SAMPLES),
        "horizon": ((None,), "episodes end only when the game ends them", _WRAPPER),
        "kl_coeff": ((0,), "there is no adaptive KL penalty", _OWN_AGENT),
        "no_done_at_end": ((False,), "episode ends always cut the return", _WRAPPER),
        "observation_filter": (
            ("NoFilter",),
            "frames reach the model unfiltered",
            "Scale them in the model.",
        ),
        "opt_type": (("adam",), "RMSProp is not offered", "Remove it, or see `optimizer`."),
        "replay_proportion": ((0,), "there is no replay buffer", _OWN_AGENT),
        "shuffle_sequences": ((True,), "minibatches are always shuffled", "Remove it."),
        "soft_horizon": ((False,), "episodes end only when the game ends them", _WRAPPER),
        "use_critic": ((True,), "advantages always use the value head", _OWN_AGENT),
        "use_gae": ((True,), "advantages always use the value head", "Set lambda: 1 instead."),
        "vtrace": ((True,), "V-trace is always on", "Set max_policy_lag: 0 to be on-policy."),
    },
    "model": {
        "custom_action_dist": (
            (None,),
            "actions are drawn from the softmax",
            "Shape the logits in the model.",
        ),
        "custom_preprocessor": ((None,), "RLlib's preprocessors are gone", _WRAPPER),
        "use_attention": ((False,), "no shipped model has attention", "Remove it, or see use_lstm."),
    },
    "env_config": {
        "rand_seed": ((None,), "levels are seeded by the run", "Set config.seed."),
        "use_sequential_levels": ((False,), "EnvPool's sequential levels do not work", "Remove it."),
    },
}


def legacy_names(section: str) -> list[str]:
    return [*IGNORED[section].split(), *FIXED[section]]


def drop_legacy_keys(
    given: dict[str, Any], section: str, keys: Keys, checker: Checker, declared: Collection[str] = ()
) -> dict[str, Any]:
    """One section without its 2020 keys. A key that the agent has `declared` stays."""
    kept: dict[str, Any] = {}
    for name, value in given.items():
        if name in declared:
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
            else:
                checker.error((*keys, name), f"{value!r} cannot be honoured: {reason}", fix)
        elif section == "model" and name in BUILT_IN_NETWORK and not given.get("custom_model"):
            fix = "Write the network in models/, and name it with custom_model."
            checker.error((*keys, name), "RLlib's built-in networks are not used", fix)
        elif name in IGNORED[section].split() or (section == "model" and name in BUILT_IN_NETWORK):
            checker.ignored.append(name)
        else:
            kept.setdefault(name, value)
    return kept
