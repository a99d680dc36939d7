"""A sample as rewards see it."""

from dataclasses import dataclass, field

from rollmesh.data.chat.messages import Messages
from rollmesh.user_code.protocol import Failure, Score


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str  # includes the replies of tools and of the environment
    messages: Messages  # each turn's unparsed text, which any chat template can render
    # The messages with their tool calls parsed, as TRL passes them to a reward function.
    parsed_messages: Messages = field(default_factory=list)
    turns: int = 2  # verl's `num_turns`: the prompt, the model's turns and each round of replies
    outcome: Score | Failure | None = None  # the environment's reward, if there is one
