"""Implements `rollmesh data`, which shows rows as the model sees them, without loading weights."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from rollmesh.agents.agent import Agent
from rollmesh.config.recipe import Recipe
from rollmesh.data.examples import Example, ExampleDataset, load_examples
from rollmesh.data.model_tokenizer import open_tokenizer
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.rows import RowDataset
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import printable
from rollmesh.models.transformers_pretrained import open_pretrained
from rollmesh.trainer.algorithms.inputs import list_tool_schemas, load_agent_rows, load_prompts

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_LEGENDS = {
    "sft": f"The tokens between {_OPEN} and {_CLOSE} are trained on.",
    "dpo": f"The tokens between {_OPEN} and {_CLOSE} are trained on.",
    "reward": f"The token between {_OPEN} and {_CLOSE} is scored.",
}


def preview_data(recipe: Recipe, count: int) -> str:
    """Returns the first `count` rows of `data.train` and of `data.eval` as text, with counts of
    dropped rows."""
    pretrained = open_pretrained(
        recipe.model,
        recipe.revision,
        model_impl=recipe.model_impl,
        trust_remote_code=recipe.trust_remote_code,
    )
    tokenizer, positions = open_tokenizer(pretrained, recipe), pretrained.model.max_positions
    splits: Mapping[str, RowDataset[Any]]
    agent = None
    if recipe.is_online and recipe.agent:
        with contextlib.ExitStack() as stack:
            (agent := Agent(recipe, stack)).load()
            splits = load_agent_rows(recipe, tokenizer, agent, trains=True)
    elif recipe.is_online:
        schemas = list_tool_schemas(recipe)
        splits = load_prompts(recipe, tokenizer, positions, schemas, trains=True)
    else:
        splits = load_examples(recipe, tokenizer, positions, trains=True)
    legend = _LEGENDS.get(recipe.algorithm, f"The model writes its sample at {_OPEN}{_CLOSE}.")
    lines = ["The agent gets these arguments, and writes its own prompts." if agent else legend]
    for data in splits.values():
        unpacked = data.unpacked if isinstance(data, ExampleDataset) else []
        rows: list[Any] = (unpacked or data.rows)[:count]
        for row in rows:
            if agent:
                arguments = json.dumps(
                    agent.make_arguments(row, {}), ensure_ascii=False, default=str
                )
                shown = agent.template.secrets.hide(arguments)
                lines += [f"\n--- {row.source.place(row.position)}", shown]
            elif isinstance(data, PromptDataset):
                lines += _show_prompt(data, row, tokenizer)
            else:
                lines += _show_example(row, tokenizer, recipe.algorithm)
    for key, data in splits.items():
        lines += ["", f"data.{key} is {data.summary}", *(f"  {each}" for each in data.warnings)]
    return printable("\n".join(lines))


def _show_prompt(data: PromptDataset, row: PromptRow, tokenizer: Tokenizer) -> Iterator[str]:
    (ids,) = data.encode([row])
    yield f"\n--- {data.place(row)}: {len(ids):,} tokens"
    text = tokenizer.decode(ids, with_special=True) + _OPEN + _CLOSE
    yield tokenizer.images.abbreviate(text) if row.images else text


def _show_example(row: Example, tokenizer: Tokenizer, algorithm: str) -> Iterator[str]:
    sequences = [(group.prompt.tokens, each) for group in row.groups for each in group.samples]
    for number, (prompt, sample) in enumerate(sequences):
        ids, mask = prompt + sample.tokens, [False] * len(prompt) + sample.mask
        if algorithm == "reward":  # the last id is a placeholder that carries the score
            ids, mask = ids[:-1], mask[1:]
        label = f", sequence {number + 1} of {len(sequences)}" if len(sequences) > 1 else ""
        if algorithm != "sft":
            label = (", chosen", ", rejected")[number]
        place = row.source.place(row.position)
        yield f"\n--- {place}{label}: {len(ids):,} tokens, {sum(mask):,} marked"
        text = _mark_tokens(tokenizer, ids, mask)
        yield tokenizer.images.abbreviate(text) if row.images else text


def _mark_tokens(tokenizer: Tokenizer, ids: list[int], mask: list[bool]) -> str:
    """Brackets the trained tokens. Each span is decoded together with the tokens before it, since
    it would lose its leading space otherwise."""
    pieces, end, shown = [], 0, 0
    for is_trained, span in itertools.groupby(mask):
        end += len(list(span))
        text = tokenizer.decode(ids[:end], with_special=True)
        pieces.append(f"{_OPEN}{text[shown:]}{_CLOSE}" if is_trained else text[shown:])
        shown = len(text)
    return "".join(pieces)
