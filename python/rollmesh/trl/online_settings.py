"""Translates the arguments of TRL's GRPOConfig and RLOOConfig into the keys of a recipe."""

from rollmesh.config.fields import Tree
from rollmesh.errors import InputError
from rollmesh.trl.arguments import choose, require_keys
from rollmesh.trl.configs import GRPOConfig, OnlineConfig, RLOOConfig
from rollmesh.trl.settings import as_dict

_ADVANTAGE_EPSILON = 1e-4
# Each `loss_type` as a `loss.kind` and a `loss.aggregation`.
_LOSSES = {
    "dapo": ("clipped", "token-mean"),
    "bnpo": ("clipped", "token-mean"),
    "grpo": ("clipped", "seq-mean-token-mean"),
    "dr_grpo": ("clipped", "seq-mean-token-sum-norm"),
    "luspo": ("clipped", "seq-mean-token-sum"),
    "cispo": ("cispo", "token-mean"),
    "sapo": ("sapo", "seq-mean-token-mean"),
}
_SCALES = {"group": "group", "batch": "batch-rewards", "none": "none"}
# The keys of `generation_kwargs`, under transformers' names and vLLM's.
_SAMPLING_KEYS = {
    "max_new_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "stop_strings": "stop",
    "stop": "stop",
    "ignore_eos": "ignore_eos",
}
_LEAST_TOKENS_KEYS = ("min_new_tokens", "min_tokens")


def translate_online(args: OnlineConfig) -> Tree:
    return {
        "chat_template_kwargs": as_dict(args.chat_template_kwargs),
        "data": {"shuffle": args.shuffle_dataset, "drop_last": True},
        "batch": _translate_batch(args),
        "sampling": _translate_sampling(args),
        "advantage": {"epsilon": _ADVANTAGE_EPSILON},
        "loss": {
            "clip_low": args.epsilon,
            "clip_high": args.epsilon if args.epsilon_high is None else args.epsilon_high,
            "kl": args.beta,
            "mask_cut_off": args.mask_truncated_completions,
        },
        "eval": {"samples": args.num_generations_eval},
    }


def translate_grpo(args: GRPOConfig) -> Tree:
    kind, aggregation = choose("loss_type", args.loss_type, _LOSSES)
    levels = {"token": kind} | ({"sequence": "gspo"} if kind == "clipped" else {})
    if args.entropy_coef and aggregation != "token-mean":
        raise InputError(
            f"`entropy_coef` is not supported with the `loss_type` {args.loss_type}. Use dapo."
        )
    loss = {
        "kind": choose("importance_sampling_level", args.importance_sampling_level, levels),
        "aggregation": aggregation,
        "clip_dual": args.delta if kind == "clipped" else None,
        "kl_estimator": "k3-weighted" if args.use_bias_correction_kl else "k3",
        "entropy": args.entropy_coef,
        "sapo_temperatures": [args.sapo_temperature_pos, args.sapo_temperature_neg],
    }
    if kind == "cispo":  # its `epsilon_high` is the ratio's limit itself, and it has no lower one
        loss |= {"clip_low": 1, "clip_high": (args.epsilon_high or 1) - 1}
    rounds = args.max_tool_calling_iterations
    return {
        "loss": loss,
        "advantage": {"scale": choose("scale_rewards", args.scale_rewards, _SCALES)},
        "sampling": {"max_turns": args.max_completion_length if rounds is None else rounds + 1},
    }


def translate_rloo(args: RLOOConfig) -> Tree:
    return {
        "advantage": {
            "baseline": "leave-one-out",
            "scale": "batch-samples" if args.normalize_advantages else "none",
            "reward_clip": args.reward_clip_range,
        },
        "loss": {
            "kind": "sequence",
            "aggregation": "seq-mean-token-sum",
            "kl_in": "reward",
            "kl_estimator": "k1",
        },
    }


def _translate_batch(args: OnlineConfig) -> Tree:
    """TRL counts completions: those that are sampled together, and those of an update."""
    sampled = args.generation_batch_size or 0
    update = args.update_size
    if update % sampled == 0 and args.num_iterations == 1:
        sampled = update  # all of an update's batches come from the same weights
    if sampled % update:
        raise InputError(
            f"an update has {update} completions, and {sampled} are sampled together. Make "
            "`steps_per_generation` a multiple of `gradient_accumulation_steps`."
        )
    return {
        "rows": sampled // args.num_generations,
        "samples": args.num_generations,
        "updates": sampled // update,
        "iterations": args.num_iterations,
    }


def _translate_sampling(args: OnlineConfig) -> Tree:
    extras = as_dict(args.generation_kwargs)
    require_keys("generation_kwargs", extras, (*_SAMPLING_KEYS, *_LEAST_TOKENS_KEYS))
    sampling: Tree = {
        "max_new_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_k": max(0, args.top_k or 0),
        "top_p": args.top_p,
        "min_p": args.min_p,
        "regex": args.vllm_structured_outputs_regex,
    } | {own: extras[key] for key, own in _SAMPLING_KEYS.items() if key in extras}
    sampling["min_p"] = sampling["min_p"] or 0.0  # transformers turns it off with None
    if sampling["max_new_tokens"] is None:
        raise InputError("`max_completion_length` is None, but memory is planned for it. Set it.")
    for key in extras.keys() & _LEAST_TOKENS_KEYS:
        sampling["ignore_eos"] = choose(
            f"generation_kwargs.{key}", extras[key], {0: False, sampling["max_new_tokens"]: True}
        )
    return sampling
