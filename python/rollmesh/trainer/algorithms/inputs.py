"""Opens the user's code and the prompts of an online run, for training and for the preview."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data.prompts import PromptDataset, room_for_prompts
from rollmesh.data.rows import load_splits
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.user_code.callables import find_secrets
from rollmesh.user_code.pool import ProcessPool
from rollmesh.user_code.protocol import FunctionKind


def open_pool(recipe: Recipe, kind: FunctionKind) -> contextlib.AbstractContextManager[ProcessPool]:
    """Starts the processes for the recipe's rewards, its tools or its environment."""
    functions, secrets = recipe.functions[kind], find_secrets(recipe)
    return contextlib.closing(ProcessPool(kind, functions, recipe.reward_processes, secrets))


def load_prompts(
    recipe: Recipe,
    tokenizer: Tokenizer,
    positions: int,
    tool_schemas: Sequence[Any],
    *,
    trains: bool,
    check: Callable[[PromptDataset], None] = lambda _: None,
) -> dict[str, PromptDataset]:
    """Loads the train and eval prompts, and calls `check` on each split as soon as it has loaded.

    `positions` is the model's context length.
    """
    limit = room_for_prompts(recipe, positions, recipe.data.max_prompt_tokens)

    def load(sources: list[DataSource], split: str) -> PromptDataset:
        data = PromptDataset(sources, split, recipe.data, tokenizer, limit, tool_schemas)
        check(data)
        return data

    return load_splits(recipe, tokenizer, load, trains=trains)
