"""The defaults of each algorithm and preset. A recipe's own settings take precedence."""

from rollmesh.config.fields import Tree

ALGORITHMS: dict[str, Tree] = {
    "ppo": {
        "advantage": {"baseline": "critic", "scale": "batch"},
        "loss": {"kl": 0.05, "kl_in": "reward", "kl_estimator": "k1"},
    },
    "dpo": {"loss": {"kind": "sigmoid"}},
}

PRESETS: dict[str, Tree] = {
    "rloo": {
        "advantage": {"baseline": "leave-one-out", "scale": "none"},
        "loss": {"aggregation": "seq-mean-token-sum", "kl_in": "reward", "kl_estimator": "k1"},
    },
    "reinforce++": {
        "advantage": {"baseline": "none", "scale": "batch"},
        "loss": {"kl_in": "reward", "kl_estimator": "k1"},
    },
    "dr-grpo": {"advantage": {"scale": "none"}, "loss": {"aggregation": "seq-mean-token-sum-norm"}},
    "dapo": {
        "advantage": {"overlong_share": 0.2},
        "batch": {"resample": 9},
        "loss": {"clip_high": 0.28, "clip_dual": 10},
    },
    "gspo": {
        "loss": {
            "kind": "gspo",
            "aggregation": "seq-mean-token-mean",
            "clip_low": 3e-4,
            "clip_high": 4e-4,
        }
    },
    "sapo": {"loss": {"kind": "sapo", "aggregation": "seq-mean-token-mean"}},
    "cispo": {"loss": {"kind": "cispo", "clip_low": 1, "clip_high": 4}},
    "verl": {
        "loss": {"clip_dual": 3, "kl_estimator": "k3-clamped"},
        "optimizer": {"weight_decay": 0.01},
    },
    "trl": {
        "advantage": {"epsilon": 1e-4},
        "loss": {"kl_estimator": "k3-weighted"},
        "optimizer": {"schedule": "linear"},
    },
}


def with_defaults(values: Tree) -> Tree:
    """Returns the settings with the defaults of their preset and algorithm added.

    An unknown name, or a section that is not a mapping, is left for validation to refuse.
    """
    values = dict(values)
    for key, table in (("preset", PRESETS), ("algorithm", ALGORITHMS)):
        for name, defaults in table.get(str(values.get(key)), {}).items():
            if isinstance(section := values.get(name, {}), dict):
                values[name] = defaults | section
    return values
