"""A sample as rewards see it."""

from dataclasses import dataclass, field
from typing import Protocol

from rollmesh.data.chat.messages import Messages
from rollmesh.user_code.protocol import Failure, Score


class FinishedEpisode(Protocol):
    """A sample's episode in an environment or of an agent, after its last turn."""

    @property
    def instance(self) -> object:
        """The user's object, or None if that is not in this process."""

    @property
    def outcome(self) -> Score | Failure:
        """The environment's reward, which is final once `wait` has returned True."""

    def wait(self, seconds: float) -> bool: ...

    def release(self) -> None:
        """Frees the instance, once no reward needs it."""


SampleKey = tuple[int, int, tuple[int, ...]]  # a sample's row, its index in the group, and its ids


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str  # includes the replies of tools and of the environment
    messages: Messages  # each turn's unparsed text, which any chat template can render
    number: int = 0  # the sample's index in its group
    # The messages with their tool calls parsed, as TRL passes them to a reward function.
    parsed_messages: Messages = field(default_factory=list)
    turns: int = 2  # verl's `num_turns`: the prompt, the model's turns and each round of replies
    episode: FinishedEpisode | None = None
    is_chat: bool = False  # whether rewards get messages even if the row's prompt is text
    is_left_out: bool = False  # its episode has failed, so there is nothing to score

    def name(self, row: int) -> SampleKey:
        return row, self.number, tuple(self.ids)
