"""What passes between the pool and its processes, over a socket pair that only they hold."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Signature:
    names: list[str]
    required: list[str]
    takes_any: bool

    @property
    def is_per_sample(self) -> bool:
        """verl's form. Any other is TRL's, with a call per group."""
        return "solution_str" in self.names


@dataclass(frozen=True)
class Request:
    function: int
    arguments: dict[str, object] | None  # None asks for a tool's schema
    samples: int | None = None  # how many scores a reward's list must hold, if it returns one


class Chat(list[dict[str, Any]]):
    """A completion's messages. A reward that searched them as a text would always give 0."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            raise TypeError(
                "this row's prompt is a list of messages, and so is its completion. Search "
                'completion[-1]["content"].'
            )
        return super().__contains__(item)


@dataclass(frozen=True)
class Score:
    value: float | None
    extras: dict[str, float]


@dataclass(frozen=True)
class Failure:
    text: str


# A reward's scores, or a tool's text or schema.
Result = list[Score] | str | dict[str, Any] | Failure
