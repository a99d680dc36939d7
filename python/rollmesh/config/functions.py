"""The sections that name the user's code: `reward`, `tools`, `environment` and `agent`."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rollmesh.config.fields import Count, OneOrMore, OnResume, PathKind, Positive, Section, Text
from rollmesh.config.objects import FunctionSource

_TIMEOUT_SECONDS = 60.0
Timeout = Annotated[Positive, OnResume.FREE]
# These names of data sources stand for a split of a verifiers environment's own rows.
LIBRARY_SPLITS = {"verifiers:train": "train", "verifiers:eval": "eval"}
_MCP_FUNCTION = "rollmesh.user_code.libraries.mcp_tools:use_server"


class FunctionSection(Section):
    """A section that may be written as its `function` alone."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"function": value} if isinstance(value, str) or callable(value) else value


class RewardConfig(FunctionSection):
    function: Annotated[FunctionSource | None, PathKind.FUNCTION] = None
    """Names the reward function: `file.py:function`, `module:function` or the name of a
    built-in."""
    model: Annotated[Text | None, PathKind.LOCAL_OR_HUB] = None
    """Gives the hub name or the folder of a sequence classifier, which scores in place of a
    function."""
    label: Text | None = None
    """Names the classifier's label whose logit is the reward. If the classifier has one or two
    labels, the default is the last."""
    weight: float = 1.0
    """Sets the factor of this reward in the sum of all rewards."""
    per: Literal["group", "batch"] = "group"
    """Chooses what one call of the function scores: a row's samples, or those of [all rows of a
    batch](rewards.md#a-whole-batch-per-call)."""
    timeout: Timeout = _TIMEOUT_SECONDS
    """Sets the time limit for one call of the function, in seconds."""
    args: dict[str, JsonValue] = {}
    """Gives further keyword arguments for the function. Unquoted numbers, `true` and `false` arrive
    as numbers and booleans."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.function) == bool(self.model):
            raise ValueError("each reward needs either `function` or `model`. Give it one of them.")
        if self.label if self.function else self.args:
            raise ValueError(
                f"reward {self.name}: `label` is for a model, and `args` for a function. Remove it."
            )
        if self.model and self.per == "batch":
            raise ValueError(f"reward {self.name}: `per` is for a function. Remove it.")
        return self

    @property
    def name(self) -> str:
        return str(self.function or self.model)


class ToolConfig(FunctionSection):
    function: Annotated[FunctionSource | None, PathKind.FUNCTION] = None
    """Names the tool: `file.py:function` or `module:function`. It needs type hints and a
    docstring."""
    mcp: Annotated[list[Text], OneOrMore, PathKind.FUNCTION] = []
    """Names an [MCP server](turns.md#tools-of-an-mcp-server) whose tools the model gets, in place
    of a function: its URL, its `file.py`, or its command as a list of words."""
    only: Annotated[list[Text], OneOrMore] = []
    """Names those of the MCP server's tools that the model gets. The default is all."""
    timeout: Timeout = _TIMEOUT_SECONDS
    """Sets the time limit for one call of the tool, in seconds."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.function) == bool(self.mcp):
            raise ValueError("each tool needs either `function` or `mcp`. Give it one of them.")
        if self.only and self.function:
            raise ValueError(f"tool {self.function}: `only` is for an MCP server. Remove it.")
        return self

    @property
    def source(self) -> FunctionSource:
        """The function that a pool loads for this entry."""
        return self.function or _MCP_FUNCTION

    @property
    def name(self) -> str:
        return str(self.function or " ".join(self.mcp))


class EnvironmentConfig(FunctionSection):
    function: Annotated[FunctionSource, PathKind.FUNCTION]
    """Names the environment: `file.py:Class` or `module:Class`. It needs a `reset` method."""
    style: Literal["auto", "steps", "tools"] = "auto"
    """Chooses whether the environment's `step` answers each turn, or its methods are [the model's
    tools](turns.md#an-environment-of-tools). `auto` is `steps` if it has a `step` method."""
    timeout: Timeout = _TIMEOUT_SECONDS
    """Sets the time limit for one call of any of its methods, in seconds."""
    args: dict[str, JsonValue] = {}
    """Gives keyword arguments for the environment's constructor."""


class AgentConfig(FunctionSection):
    function: Annotated[FunctionSource | None, PathKind.FUNCTION] = None
    """Names the [agent](agents.md): `file.py:function` or `module:function`."""
    openenv: Annotated[FunctionSource | None, PathKind.FUNCTION] = None
    """Names an [OpenEnv](environment-libraries.md#openenv) environment that a built-in agent plays:
    `file.py:Class`, `module:Class` or its server's URL."""
    verifiers: Annotated[Text | None, PathKind.FUNCTION] = None
    """Names a [verifiers](environment-libraries.md#verifiers) environment that plays itself: an
    installed one, or its `file.py`."""
    args: dict[str, JsonValue] = {}
    """Gives further keyword arguments for the function, or for making the environment."""
    timeout: Timeout = 600.0
    """Limits the seconds in which an episode neither returns nor waits for the model."""
    max_calls: Count = 100
    """Limits the answers that one episode may ask the model for."""
    max_context: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """Limits the tokens of a call's prompt and answer together. Memory is planned for it. The
    default is the model's context, but at most 4,096."""
    processes: Annotated[int, Field(ge=1, le=1024), OnResume.FREE] = 64
    """Limits the processes that run episodes. A plain function needs one for each running episode,
    while `async` episodes share them."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.function, self.openenv, self.verifiers))) != 1:
            raise ValueError(
                "`agent` needs one of `function`, `openenv` and `verifiers`. Give one."
            )
        return self

    @property
    def name(self) -> str:
        return str(self.function or self.openenv or self.verifiers)
