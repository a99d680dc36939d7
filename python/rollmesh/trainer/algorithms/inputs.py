"""Opens the user's code and the prompts of an online run, for training and for the preview."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rollmesh.agents.agent import Agent
from rollmesh.agents.environments import Environments
from rollmesh.agents.tools import Tools
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data.agent_rows import AgentDataset
from rollmesh.data.prompts import PromptDataset, room_for_prompts
from rollmesh.data.rows import load_splits
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, print_stderr
from rollmesh.user_code.callables import find_secrets
from rollmesh.user_code.inline_pool import InlinePool
from rollmesh.user_code.pool import Pool
from rollmesh.user_code.process_pool import ProcessPool


def open_pool(
    recipe: Recipe, kind: Literal["reward", "tool", "environment"]
) -> contextlib.AbstractContextManager[Pool]:
    """Opens the pool for the recipe's rewards, its tools or its environment."""
    functions, secrets = recipe.functions[kind], find_secrets(recipe)
    if not recipe.reward_processes:
        return contextlib.closing(InlinePool(kind, functions, secrets))
    return contextlib.closing(ProcessPool(kind, functions, recipe.reward_processes, secrets))


def open_responders(
    recipe: Recipe, tool_pool: Pool, environment_pool: Pool, warn: Callable[[str], None]
) -> tuple[Tools, Environments | None]:
    """Returns what answers the model's turns. The tools include those of the environment."""
    if not recipe.environment:
        return Tools(recipe, tool_pool, warn), None
    environments = Environments(recipe.environment, environment_pool)
    if not recipe.reward and not environments.traits.has_reward:
        raise InputError(
            f"environment {recipe.environment.function} gives no reward, since its methods are "
            "tools and it has no `get_reward`. Add `reward`, a `get_reward()`, or a `step(text)` "
            "that returns (observation, reward, done)."
        )
    return Tools(recipe, tool_pool, warn, environments.traits.tool_schemas), environments


def list_tool_schemas(recipe: Recipe) -> list[dict[str, Any]]:
    """Returns the tools that the model is shown, for a caller that runs none of them."""
    with open_pool(recipe, "tool") as tools, open_pool(recipe, "environment") as environment:
        return open_responders(recipe, tools, environment, print_stderr)[0].schemas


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


def load_agent_rows(
    recipe: Recipe,
    tokenizer: Tokenizer,
    agent: Agent,
    *,
    trains: bool,
    check: Callable[[PromptDataset], None] = lambda _: None,
) -> dict[str, PromptDataset]:
    """Like `load_prompts`, for a run whose `agent` has loaded."""

    def load(sources: list[DataSource], split: str) -> PromptDataset:
        data = AgentDataset(list(map(agent.resolve_source, sources)), split, recipe.data, tokenizer)
        agent.check(data)
        check(data)
        return data

    return load_splits(recipe, tokenizer, load, trains=trains)
