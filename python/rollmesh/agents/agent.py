"""A run's agent: its processes, its endpoint, and the arguments that a row gives it."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rollmesh.config.functions import LIBRARY_SPLITS
from rollmesh.config.objects import DataSource, InMemoryRows, PythonFunction
from rollmesh.config.recipe import Recipe
from rollmesh.data.columns import match_name
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.errors import InputError
from rollmesh.user_code.agent_template import AgentTemplate
from rollmesh.user_code.callables import find_secrets, pickle_function
from rollmesh.user_code.protocol import LibraryAgent, PickledFunction

if TYPE_CHECKING:
    from rollmesh.agents.endpoint import AgentEndpoint

_CLIENT_ARGUMENTS = ("base_url", "api_key", "model")


class Agent:
    def __init__(self, recipe: Recipe, stack: contextlib.ExitStack) -> None:
        """Starts to import the agent, which `load` then waits for. `stack` ends it."""
        assert recipe.agent
        self.settings, self._recipe, self._stack = recipe.agent, recipe, stack
        self.model = recipe.model
        self.template = AgentTemplate(self._find_source(), find_secrets(recipe))
        stack.callback(self.template.close)

    def load(self) -> None:
        self.template.load()
        signature, name = self.template.signature, self.template.name
        if not signature.takes_any and not {"base_url", "api_key"} <= {*signature.names}:
            raise InputError(
                f"{name} must take `base_url` and `api_key`, with which it reaches the model. Add "
                "them."
            )
        if taken := self._args.keys() & {*_CLIENT_ARGUMENTS}:
            raise InputError(
                f"Rollmesh gives the agent its `{min(taken)}`. Rename that key of `agent.args`."
            )
        if not signature.takes_any and (unknown := self._args.keys() - signature.names):
            raise InputError(f"{name} takes no `{min(unknown)}`. Remove it from `agent.args`.")

    @functools.cached_property
    def endpoint(self) -> "AgentEndpoint":
        from rollmesh.agents.endpoint import AgentEndpoint

        endpoint = AgentEndpoint(self.template, self.settings, self.model)
        self._stack.callback(endpoint.close)
        return endpoint

    def resolve_source(self, source: DataSource) -> DataSource:
        """Replaces a name that stands for the rows of the agent's environment by those rows."""
        if not (self.settings.verifiers and isinstance(source, str) and source in LIBRARY_SPLITS):
            return source
        return InMemoryRows(source, self.template.list_rows(LIBRARY_SPLITS[source]))

    def check(self, data: PromptDataset) -> None:
        """Refuses rows that lack a column which the agent or a reward model needs."""
        has_reward_model = any(reward.model for reward in self._recipe.reward)
        if has_reward_model and (bare := next((row for row in data.rows if not row.prompt), None)):
            raise InputError(
                f"a reward model scores an answer after its prompt, but {data.place(bare)} has "
                "none. Add a `prompt`, or name its column in `data.columns.prompt`."
            )
        given = {*_CLIENT_ARGUMENTS, *self._args}
        for name in self.template.signature.required:
            lacking = (row for row in data.rows if not match_name(_list_columns(row), name))
            if name not in given and (row := next(lacking, None)):
                raise InputError(
                    f"{self.template.name} takes `{name}`, but {data.place(row)} has "
                    f"{', '.join(row.values)}. Rename it, add the column, or give it a default."
                )

    def make_arguments(self, row: PromptRow, client: dict[str, str]) -> dict[str, object]:
        signature, columns = self.template.signature, _list_columns(row)
        spellings = {name: match_name(columns, name) for name in signature.names}
        named = {name: columns[column] for name, column in spellings.items() if column}
        available = {**row.values, **named, **self._args, **client}
        return {
            name: value
            for name, value in available.items()
            if signature.takes_any or name in signature.names
        }

    @property
    def _args(self) -> dict[str, object]:
        return dict(self.settings.args) if self.settings.function else {}

    def _find_source(self) -> str | PickledFunction | LibraryAgent:
        settings = self.settings
        source = settings.function or settings.openenv or settings.verifiers
        assert source
        given = pickle_function("agent", source) if isinstance(source, PythonFunction) else source
        if settings.function:
            return given
        return LibraryAgent("openenv" if settings.openenv else "verifiers", given, settings.args)


def _list_columns(row: PromptRow) -> Mapping[str, object]:
    """The row's prompt is also its `prompt`, whichever column holds it."""
    has_other_name = row.prompt and not match_name(row.values, "prompt")
    return {**row.values, "prompt": row.prompt} if has_other_name else row.values
