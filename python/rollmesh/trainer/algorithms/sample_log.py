"""Describes sampled completions as lines of samples.jsonl and eval_samples.jsonl."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.images.reader import name_key
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.rewards.metrics import RolloutMetrics, as_json
from rollmesh.trainer.sample_tables import shorten

Line = dict[str, Any]
# A column that a reward logs under one of these names gets a prefix, whether or not a line has it.
_OPTIONAL_KEYS = ("mask", "versions", "values", "advantages", "spare", "part", "rewards")


class SampleDescriber:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, data: PromptDataset) -> None:
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._data = data

    def describe_step(self, record: core.StepRecord, logged: RolloutMetrics) -> Iterator[Line]:
        recipe = self._recipe
        optional = {
            "mask": bool(recipe.tools or recipe.environment),
            "versions": recipe.max_staleness > 0,
            "values": recipe.algorithm == "ppo",
            "advantages": not recipe.advantage.compares_samples,
        }
        for group in record.groups:
            details = [
                {
                    "prompt_ids": group.prompt.tokens,
                    "completion_ids": sample.tokens,
                    "logprobs": sample.log_probs,
                    "advantage": sample.advantage,
                    **{key: getattr(sample, key) for key, is_on in optional.items() if is_on},
                    **({"spare": group.is_spare} if recipe.batch.resample else {}),
                }
                for sample in group.samples
            ]
            yield from (
                {"step": record.step} | line for line in self._describe(group, details, logged)
            )

    def describe_held_out(
        self,
        groups: Iterable[core.Group],
        parts: Mapping[str, Sequence[int]],
        logged: RolloutMetrics,
    ) -> Iterator[Line]:
        """A row that is in several parts is given the last, which is its `data_source`."""
        part_of = {number: {"part": part} for part, numbers in parts.items() for number in numbers}
        for group in groups:
            details = [part_of.get(group.prompt.row, {})] * len(group.samples)
            yield from self._describe(group, details, logged)

    @functools.cached_property
    def _rows(self) -> dict[int, PromptRow]:
        return {row.number: row for row in self._data.rows}

    def _describe(
        self, group: core.Group, details: Sequence[Line], logged: RolloutMetrics
    ) -> Iterator[Line]:
        tokenizer, row = self._tokenizer, group.prompt.row
        prompt = tokenizer.decode(group.prompt.tokens, with_special=True)
        images = [name_key(each.key) for each in group.prompt.images if not each.first_feature]
        answer = self._data.answer(self._rows[row])
        truth = {} if answer is None else {"ground_truth": shorten(as_json(answer))}
        for index, (sample, own) in enumerate(zip(group.samples, details, strict=True)):
            key = row, index, tuple(sample.tokens)
            line = {
                "row": row,
                "sample": index,
                "prompt": tokenizer.images.abbreviate(prompt) if images else prompt,
                "completion": tokenizer.decode(sample.tokens),
                "finish": sample.finish.name,
                "reward": sample.reward,
                **own,
                **({"rewards": logged.rewards[key]} if key in logged.rewards else {}),
                **({"images": images} if images else {}),
            }
            columns = logged.columns(key, {"step", *line, *_OPTIONAL_KEYS})
            yield line | truth | columns
