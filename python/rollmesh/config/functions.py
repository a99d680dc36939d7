"""The sections that name the user's code: `reward`, `tools` and `environment`."""

from typing import Annotated, Literal, Self

from pydantic import JsonValue, model_validator

from rollmesh.config.fields import OnResume, PathKind, Positive, Section, Text
from rollmesh.config.objects import FunctionSource

_TIMEOUT_SECONDS = 60.0
Timeout = Annotated[Positive, OnResume.FREE]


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
    function: Annotated[FunctionSource, PathKind.FUNCTION]
    """Names the tool: `file.py:function` or `module:function`. It needs type hints and a
    docstring."""
    timeout: Timeout = _TIMEOUT_SECONDS
    """Sets the time limit for one call of the tool, in seconds."""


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
