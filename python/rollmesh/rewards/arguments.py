"""Builds the arguments of a reward function, in TRL's form or in verl's single or batched form."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rollmesh.config.functions import RewardConfig
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import with_parts
from rollmesh.data.columns import look_up, match_name
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.errors import InputError
from rollmesh.rewards.completion import Completion
from rollmesh.user_code import builtin_rewards
from rollmesh.user_code.protocol import (
    CallRequest,
    CompletionMessages,
    RewardLog,
    Signature,
    TrainerState,
)

Arguments = dict[str, Any]
ENVIRONMENTS_ADVICE = (
    "A reward in TRL's form gets the environment's instances only if `reward_processes` is 0."
)


class RolloutGroup(NamedTuple):
    """A row's completions, and how far the run had come when they were sampled."""

    data: PromptDataset
    row: PromptRow
    completions: Sequence[Completion]
    steps_done: int = 0
    trainer_state: TrainerState = TrainerState()
    environments: Sequence[object] = ()  # each sample's instance, if those are in this process


def check_arguments(
    reward: RewardConfig, signature: Signature, data: PromptDataset, recipe: Recipe
) -> None:
    """Refuses a function that needs an argument which these rows cannot give."""
    instances = [None] if recipe.environment and not recipe.reward_processes else []
    group = RolloutGroup(data, data.rows[0], [Completion([], "", [])], environments=instances)
    available = next(_list_available(signature, [group], RewardLog())) | reward.args
    if recipe.environment and "environments" in {*signature.names} - available.keys():
        raise InputError(f"reward {reward.name} takes `environments`. {ENVIRONMENTS_ADVICE}")
    for name in signature.required:
        if name not in available:
            raise InputError(
                f"reward {reward.name} takes `{name}`, but with {data.name} it can "
                f"take {', '.join(available)}. Rename it, add the column, or set it in `args`."
            )
    if not signature.takes_any and (unknown := reward.args.keys() - signature.names):
        raise InputError(f"reward {reward.name} takes no `{unknown.pop()}`. Remove it from `args`.")
    needed = {*signature.required} - reward.args.keys()
    needs_answers = _has_verl_signature(signature) and needed & {"ground_truth", "ground_truths"}
    # verl passes a null answer to the user's function, which may judge such rows in another way.
    takes_nulls = reward.function not in builtin_rewards.NAMES
    if needs_answers and not (takes_nulls and all(_has_verl_answer(row) for row in data.rows)):
        data.require_answers(f"reward {reward.name}")


def make_requests(
    function: int, reward: RewardConfig, signature: Signature, groups: Sequence[RolloutGroup]
) -> Iterator[CallRequest]:
    """Yields the calls that score all samples of the groups, in order."""
    # verl's single form scores one sample per call, and returns a number instead of a list.
    is_single = "solution_str" in signature.names
    samples = None if is_single else sum(len(group.completions) for group in groups)
    log = RewardLog()
    for available in _list_available(signature, groups, log):
        taken = {
            name: value
            for name, value in available.items()
            if signature.takes_any or name in signature.names
        } | reward.args
        is_shared = groups[0].environments and "environments" in taken
        shared = {"environments": taken.pop("environments")} if is_shared else {}
        yield CallRequest(function, taken, samples, log, shared)


def _has_verl_signature(signature: Signature) -> bool:
    return "solution_str" in signature.names or "solution_strs" in signature.names


def _list_available(
    signature: Signature, groups: Sequence[RolloutGroup], log: RewardLog
) -> Iterator[Arguments]:
    """Yields, for each call that scores the groups, all arguments that the function could take."""
    if not _has_verl_signature(signature):
        yield _as_trl(signature, groups, log)
        return
    samples = [_as_verl(group, each) for group in groups for each in group.completions]
    if "solution_str" in signature.names:
        yield from samples
    else:
        yield {f"{name}s": [copy.deepcopy(each[name]) for each in samples] for name in samples[0]}


def _as_trl(signature: Signature, groups: Sequence[RolloutGroup], log: RewardLog) -> Arguments:
    parts = [_list_per_sample(signature, group) for group in groups]
    return {name: [entry for part in parts for entry in part[name]] for name in parts[0]} | {
        "trainer_state": groups[0].trainer_state,
        "log_extra": log.log_extra,
        "log_metric": log.log_metric,
    }


def _list_per_sample(signature: Signature, group: RolloutGroup) -> dict[str, list[Any]]:
    """Returns those of TRL's arguments that have an entry for each sample."""
    row, completions = group.row, group.completions
    is_chat = not isinstance(row.prompt, str)
    prompt = row.prompt
    if is_chat and row.images and (chat := group.data.chat(row)):
        prompt = list(map(with_parts, chat.messages))

    def repeat(name: str, value: object) -> list[object]:
        """Returns one copy of `value` for each sample, since a reward function may modify it."""
        is_taken = signature.takes_any or name in signature.names
        return [copy.deepcopy(value) if is_taken else value for _ in completions]

    own: dict[str, list[Any]] = {
        "prompts": repeat("prompts", prompt),
        "completions": [
            CompletionMessages(each.parsed_messages) if is_chat or each.is_chat else each.text
            for each in completions
        ],
        "completion_ids": [each.ids for each in completions],
    }
    if group.environments:
        own["environments"] = list(group.environments)
    columns = {name: row.values.get(name) for name in group.data.columns}
    for name in signature.names:
        if name not in own and name not in columns and match_name(group.data.columns, name):
            columns[name] = look_up(row.values, name)
    return {name: repeat(name, value) for name, value in columns.items()} | own


def _as_verl(group: RolloutGroup, completion: Completion) -> Arguments:
    data, values = group.data, group.row.values
    extra_info = look_up(values, "extra_info")
    if extra_info is None:
        # A row that is not in verl's layout is passed whole as `extra_info`, since the function
        # could not see its columns otherwise.
        has_verl_layout = any(
            match_name(data.columns, name) for name in ("reward_model", "extra_info")
        )
        extra_info = {} if has_verl_layout else values
    if isinstance(extra_info, dict):
        added = {
            "num_turns": completion.turns,
            "rollout_reward_scores": {},
            "turn_scores": [],
            "tool_rewards": [0.0 for each in completion.messages if each["role"] == "tool"],
            **dict.fromkeys(
                ("global_steps", "min_global_steps", "max_global_steps"), group.steps_done
            ),
        }
        extra_info = added | values if extra_info is values else extra_info | added
    return {
        "data_source": look_up(values, "data_source"),
        "solution_str": completion.text,
        "ground_truth": data.answer(group.row),
        "extra_info": extra_info,
    }


def _has_verl_answer(row: PromptRow) -> bool:
    """Whether the row has verl's `reward_model` column, even if the answer in it is null."""
    return isinstance(look_up(row.values, "reward_model"), dict)
