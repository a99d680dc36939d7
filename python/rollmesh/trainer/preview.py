"""`rollmesh data`: a few rows as the model sees them. No weight is loaded and no worker starts."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rollmesh.agents.tools import Tools
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data.examples import Example, load_examples
from rollmesh.data.prompts import PromptDataset, PromptRow, room_for_prompts
from rollmesh.data.rows import RowDataset, load_splits
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import printable
from rollmesh.models.pretrained import Pretrained
from rollmesh.user_code.pool import ProcessPool

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_LEGENDS = {
    "sft": f"The tokens between {_OPEN} and {_CLOSE} are trained on.",
    "dpo": f"The tokens between {_OPEN} and {_CLOSE} are trained on.",
    "reward": f"The token between {_OPEN} and {_CLOSE} is scored.",
}


def preview_data(recipe: Recipe, count: int) -> str:
    """The first `count` rows of `data.train` and of `data.eval`, and what was dropped of each."""
    pretrained = Pretrained(recipe.model, recipe.revision)
    tokenizer, positions = Tokenizer(pretrained, recipe), pretrained.model.max_positions
    splits: Mapping[str, RowDataset[Any]] = (
        _load_prompts(recipe, tokenizer, positions)
        if recipe.is_online
        else load_examples(recipe, tokenizer, positions, trains=True)
    )
    lines = [_LEGENDS.get(recipe.algorithm, f"The model writes its sample at {_OPEN}{_CLOSE}.")]
    for data in splits.values():
        for row in data.rows[:count]:
            if isinstance(data, PromptDataset):
                lines += _show_prompt(data, row, tokenizer)
            else:
                lines += _show_example(row, tokenizer, recipe.algorithm)
    for key, data in splits.items():
        lines += ["", f"data.{key} is {data.summary}", *(f"  {each}" for each in data.warnings)]
    return printable("\n".join(lines))


def _load_prompts(recipe: Recipe, tokenizer: Tokenizer, positions: int) -> dict[str, PromptDataset]:
    limit = room_for_prompts(recipe, positions, recipe.data.max_prompt_tokens)
    with contextlib.closing(
        ProcessPool("tool", [tool.function for tool in recipe.tools], 1)
    ) as pool:
        schemas = Tools(recipe, pool, print).schemas

    def load(names: list[DataSource], split: str) -> PromptDataset:
        return PromptDataset(names, split, recipe.data, tokenizer, limit, schemas)

    return load_splits(recipe, tokenizer, load, trains=True)


def _show_prompt(data: PromptDataset, row: PromptRow, tokenizer: Tokenizer) -> Iterator[str]:
    (ids,) = data.encode([row])
    yield f"\n--- {data.place(row)}: {len(ids):,} tokens"
    yield tokenizer.decode(ids, with_special=True) + _OPEN + _CLOSE


def _show_example(row: Example, tokenizer: Tokenizer, algorithm: str) -> Iterator[str]:
    sequences = [(group.prompt.tokens, each) for group in row.groups for each in group.samples]
    for number, (prompt, sample) in enumerate(sequences):
        ids, mask = prompt + sample.tokens, [False] * len(prompt) + sample.mask
        if algorithm == "reward":  # its last id only carries the score of the token before
            ids, mask = ids[:-1], mask[1:]
        label = f", sequence {number + 1} of {len(sequences)}" if len(sequences) > 1 else ""
        if algorithm != "sft":
            label = (", chosen", ", rejected")[number]
        place = row.source.place(row.position)
        yield f"\n--- {place}{label}: {len(ids):,} tokens, {sum(mask):,} marked"
        yield _mark_tokens(tokenizer, ids, mask)


def _mark_tokens(tokenizer: Tokenizer, ids: list[int], mask: list[bool]) -> str:
    """Each stretch is decoded after those before it, or it would lose its leading space."""
    pieces, end, shown = [], 0, 0
    for is_trained, stretch in itertools.groupby(mask):
        end += len(list(stretch))
        text = tokenizer.decode(ids[:end], with_special=True)
        pieces.append(f"{_OPEN}{text[shown:]}{_CLOSE}" if is_trained else text[shown:])
        shown = len(text)
    return "".join(pieces)
