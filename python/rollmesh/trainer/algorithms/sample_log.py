"""Describes sampled completions as lines of samples.jsonl and eval_samples.jsonl."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import Message, Messages
from rollmesh.data.images.reader import name_key
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.rewards.completion import SampleKey
from rollmesh.rewards.metrics import RolloutMetrics, as_json
from rollmesh.trainer.sample_tables import shorten

Line = dict[str, Any]
# A column that a reward logs under one of these names gets a prefix, whether or not a line has it.
_OPTIONAL_KEYS = (
    "mask", "versions", "values", "advantages", "spare", "part", "rewards", "sequence", "calls",
    "messages",
)  # fmt: skip


class _Sequence(NamedTuple):
    """A sample, whose line counts the tokens before its first sampled one as the prompt."""

    sample: core.Sample
    prompt_ids: list[int]
    start: int


def split_episodes(group: core.Group) -> list[list[core.Sample]]:
    """Returns each episode's samples. Only an agent's episode can have several."""
    episodes: list[list[core.Sample]] = []
    for sample in group.samples:
        if not sample.continues_episode:
            episodes.append([])
        episodes[-1].append(sample)
    return episodes


class SampleDescriber:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, data: PromptDataset) -> None:
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._data = data

    def describe_step(self, record: core.StepRecord, logged: RolloutMetrics) -> Iterator[Line]:
        """An agent's episode that is left out of the step has no line."""
        recipe = self._recipe
        needs_reward = recipe.agent and recipe.algorithm != "distill"
        for group in record.groups:
            for line in self._describe(group, logged, functools.partial(self._list_tokens, group)):
                if line["reward"] is not None or not needs_reward:
                    yield {"step": record.step} | line

    def describe_held_out(
        self,
        groups: Iterable[core.Group],
        parts: Mapping[str, Sequence[int]],
        logged: RolloutMetrics,
    ) -> Iterator[Line]:
        """A row that is in several parts is given the last, which is its `data_source`."""
        part_of = {number: {"part": part} for part, numbers in parts.items() for number in numbers}
        for group in groups:
            part = part_of.get(group.prompt.row, {})
            yield from self._describe(group, logged, lambda _: part)  # noqa: B023 - used at once

    @functools.cached_property
    def _rows(self) -> dict[int, PromptRow]:
        return {row.number: row for row in self._data.rows}

    def _list_tokens(self, group: core.Group, sequence: _Sequence) -> Line:
        recipe, (sample, prompt_ids, start) = self._recipe, sequence
        optional = {
            "mask": bool(recipe.tools or recipe.environment or recipe.agent),
            "versions": recipe.max_staleness > 0,
            "values": recipe.algorithm == "ppo",
            "advantages": bool(sample.advantages) or not recipe.advantage.compares_samples,
        }
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": sample.tokens[start:],
            "logprobs": sample.log_probs[start:],
            "advantage": sample.advantage,
            **{key: getattr(sample, key)[start:] for key, is_on in optional.items() if is_on},
            **({"spare": group.is_spare} if recipe.batch.resample else {}),
        }

    def _describe(
        self, group: core.Group, logged: RolloutMetrics, list_details: Callable[[_Sequence], Line]
    ) -> Iterator[Line]:
        tokenizer, row, shared = self._tokenizer, group.prompt.row, group.prompt.tokens
        images = [name_key(each.key) for each in group.prompt.images if not each.first_feature]
        answer = self._data.answer(self._rows[row])
        truth = {} if answer is None else {"ground_truth": shorten(as_json(answer))}

        @functools.cache
        def decode_prompt(own: tuple[int, ...]) -> str:
            text = tokenizer.decode([*shared, *own], with_special=True)
            return tokenizer.images.abbreviate(text) if images else text

        for index, episode in enumerate(split_episodes(group)):
            key = row, index, _list_completion_ids(episode)
            for number, sample in enumerate(episode if key[2] else ()):
                ids, start = sample.tokens, sample.calls[0].start if sample.calls else 0
                line = {
                    "row": row,
                    "sample": index,
                    **({"sequence": number} if sample.calls else {}),
                    "prompt": decode_prompt(tuple(ids[:start])),
                    "completion": tokenizer.decode(ids[start:]),
                    "finish": sample.finish.name,
                    "reward": sample.reward,
                    **list_details(_Sequence(sample, shared + ids[:start], start)),
                    **({"rewards": logged.rewards[key]} if key in logged.rewards else {}),
                    **({"images": images} if images else {}),
                    **self._describe_conversation(sample, key, logged),
                }
                columns = logged.columns(key, {"step", *line, *_OPTIONAL_KEYS})
                yield line | truth | columns

    def _describe_conversation(
        self, sample: core.Sample, key: SampleKey, logged: RolloutMetrics
    ) -> Line:
        """Returns `messages`, whose trained turns are `sampled`, and an agent's `calls`."""
        if turns := logged.messages.get(key):
            marked = [
                each | {"sampled": True} if each["role"] == "assistant" else each for each in turns
            ]
            return {"messages": as_json(marked)}
        if not sample.calls:
            return {}
        calls: list[Line] = []
        messages: Messages = []
        previous: Messages = []  # the previous call's conversation, with its answer
        ids = sample.tokens
        start = end = sample.calls[0].start
        for call in sample.calls:
            details = dict(logged.calls[key][call.index])
            *earlier, answer = conversation = details.pop("list_messages")()
            if _list_roles(earlier[: len(previous)]) == _list_roles(previous):
                messages += map(_without_mark, earlier[len(previous) :])
            # A text prompt has the earlier turns in one message, so only the ids tell what is new.
            elif added := ids[end : call.start]:
                text = self._tokenizer.decode(added, with_special=True)
                messages.append({"role": "user", "content": text})
            messages.append(answer | {"sampled": True})
            calls.append({"start": call.start - start, "end": call.end - start} | details)
            previous, end = conversation, call.end
        return {"calls": calls, "messages": as_json(messages)}


def _list_completion_ids(episode: list[core.Sample]) -> tuple[int, ...]:
    """Returns the ids that rewards were given, which for an agent are those of its answers."""
    if not episode[0].calls:
        return tuple(episode[0].tokens)
    answers: dict[int, list[int]] = {}
    for sample in episode:
        ids = sample.tokens
        answers |= {call.index: ids[call.start : call.end] for call in sample.calls}
    return tuple(token for index in sorted(answers) for token in answers[index])


def _without_mark(message: Message) -> Message:
    """An agent may send messages that it has taken from a log, with their `sampled`."""
    return {key: value for key, value in message.items() if key != "sampled"}


def _list_roles(messages: Messages) -> list[str]:
    return [message["role"] for message in messages]
