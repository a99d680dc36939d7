"""The types and the markers with which settings are declared.

A setting's declaration has its type, limits, default and description. Markers in its `Annotated`
type say whether it is a path, which algorithms read it, and whether it may change on resuming.
"""

import dataclasses
import enum
import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

M = TypeVar("M")
Tree = dict[str, Any]  # settings as nested dicts, before validation


class OnResume(enum.Enum):
    """Marks a setting that may change when a run resumes.

    A change to an unmarked setting is refused, with the exceptions in `run_settings.list_changes`.
    """

    FREE = enum.auto()
    REPLANS = enum.auto()  # a change also makes the run search for a new placement


class PathKind(enum.Enum):
    """Marks a setting whose text may be a path, which is made absolute when it is read."""

    LOCAL = enum.auto()
    LOCAL_OR_HUB = enum.auto()
    TEMPLATE = enum.auto()  # a path, a hub name or Jinja source
    GRAMMAR = enum.auto()  # a path, or a grammar's text
    FUNCTION = enum.auto()  # `file.py:function` or `module:function`


def is_grammar_text(text: str) -> bool:
    """Every Lark grammar has the rule `start:`, and every GBNF grammar a `::=`."""
    return "::=" in text or bool(re.search(r"\bstart\s*:", text))


@dataclasses.dataclass(frozen=True)
class UsedBy:
    """Marks a setting that only these algorithms read. The others warn if it is set."""

    algorithms: tuple[str, ...]


ONLINE = UsedBy(("grpo", "ppo", "distill"))
OFFLINE = UsedBy(("sft", "dpo", "reward"))
PAIRS = UsedBy(("dpo", "reward"))
PPO = UsedBy(("ppo",))
DPO = UsedBy(("dpo",))
SFT = UsedBy(("sft",))
DISTILL = UsedBy(("distill",))

# A list setting also accepts a single value.
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])

# The upper limits keep the engine's products of sizes within 64 bits.
MAX_SAMPLES = 2**12
MAX_COUNT = 2**24
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=MAX_COUNT)]
SampleCount = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
NonNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """A group of settings. A field's docstring is its description in docs/reference/keys.md."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def list_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields every dotted key under the section, each subsection before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from list_keys(kind, f"{prefix}{name}.")


def find_markers(section: type[Section], kind: type[M]) -> dict[str, M]:
    """Returns the marker of this kind for each dotted key that has one."""
    return {
        key: marker
        for key, field in list_keys(section)
        for marker in field.metadata
        if isinstance(marker, kind)
    }
