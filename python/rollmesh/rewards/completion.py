"""A sample as rewards see it."""

from dataclasses import dataclass, field

from rollmesh.data.chat.messages import Messages
from rollmesh.user_code.protocol import Failure, Score


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str  # with the replies to its turns
    messages: Messages  # each turn's whole text, which any chat template shows
    parsed_messages: Messages = field(default_factory=list)  # as TRL gives them to a function
    turns: int = 2  # as verl counts: the prompt, the model's turns and each round of replies
    outcome: Score | Failure | None = None  # in an environment
