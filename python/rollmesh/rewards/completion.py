"""A sample as rewards see it."""

from dataclasses import dataclass

from rollmesh.functions.messages import Failure, Score
from rollmesh.tokens import Messages


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str  # with the replies to its turns
    messages: Messages
    outcome: Score | Failure | None = None  # in an environment
