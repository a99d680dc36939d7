"""Replies to each turn of a sample as soon as its tools or its environment have answered."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rollmesh._engine import core
from rollmesh.agents.environments import Environments, Episode
from rollmesh.agents.replies import encode_replies
from rollmesh.agents.tools import ToolCall, Tools
from rollmesh.data.chat.messages import Messages
from rollmesh.data.chat.tool_parser import parse_turn
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.rewards.completion import Completion
from rollmesh.rewards.metrics import RolloutMetrics
from rollmesh.user_code.protocol import Failure

_WAIT_SECONDS = 0.005
_SEEDED = " It may also use the global generators of `random` and `numpy.random`."


@dataclass
class _Conversation:
    episode: Episode | None
    messages: Messages = field(default_factory=list)
    parsed_messages: Messages = field(default_factory=list)  # with tool calls parsed, as in TRL
    turns: int = 0
    calls: list[ToolCall] = field(default_factory=list)  # the calls of the newest turn
    is_stepping: bool = False
    tool_calls: int = 0
    failed_tool_calls: int = 0


class Conversations:
    """The conversations of one training or evaluation pass. Without tools or an environment, each
    has a single turn."""

    def __init__(
        self,
        data: PromptDataset,
        tokenizer: Tokenizer,
        tools: Tools,
        environments: Environments | None,
        max_turns: int,
        seed: int,
    ) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._tools = tools
        self._environments = environments
        self._max_turns = max_turns
        self._seed = seed
        # Each row's conversations, keyed by the batch's number and the row's number.
        self._groups: dict[tuple[int, int], tuple[PromptRow, list[_Conversation]]] = {}
        self._waiting: list[core.Turn] = []

    @property
    def has_turns(self) -> bool:
        return bool(self._tools.schemas or self._environments)

    def begin(self, batch: int, row: PromptRow, samples: int) -> PromptRow:
        """Starts the row's conversations. Returns the row with the environment's first observation
        added to its prompt."""
        name = f"{self._seed}/{batch}/{row.number}"
        episodes = [
            self._environments.begin(row.values, name) if self._environments else None
            for _ in range(samples)
        ]
        if text := self._await_reset(row, [episode for episode in episodes if episode]):
            row = _extend_prompt(row, self._tokenizer.as_plain_text(text))
        self._groups[batch, row.number] = row, [_Conversation(episode) for episode in episodes]
        return row

    def request(self, turn: core.Turn) -> None:
        conversation = self._find(turn)
        text = self._tokenizer.decode(turn.tokens)
        self._add_turn(conversation, text)
        conversation.turns += 1
        episode, has_room = conversation.episode, conversation.turns < self._max_turns
        conversation.calls = self._tools.start(text, episode) if has_room else []
        has_steps = self._environments is not None and self._environments.has_steps
        conversation.is_stepping = has_steps and not conversation.calls
        if episode and conversation.is_stepping:
            episode.step(text)
        self._waiting.append(turn)

    def receive(self) -> core.Turn | None:
        """Returns any reply that is ready, or None after a short wait."""
        self._poll(0)
        for index, turn in enumerate(self._waiting):
            conversation = self._find(turn)
            replies = self._collect(conversation)
            if replies is None:
                continue
            del self._waiting[index]
            chat = self._data.chat(self._groups[turn.step, turn.row][0])
            ids = encode_replies(self._tokenizer, chat, replies, turn.tokens[-1]) if replies else []
            self._tokenizer.check_ids(ids)
            return core.Turn(turn.step, turn.row, turn.sample, ids)
        self._poll(_WAIT_SECONDS)
        return None

    def finish(
        self, group: core.Group, rollout_metrics: RolloutMetrics
    ) -> tuple[PromptRow, list[Completion]]:
        """Ends a group's conversations, and adds their counts of turns and tool calls to
        `rollout_metrics`."""
        row, conversations = self._groups.pop((group.step, group.prompt.row))
        completions = []
        for conversation, sample in zip(conversations, group.samples, strict=True):
            ids, mask, messages = sample.tokens, sample.mask, conversation.messages
            text = self._tokenizer.decode(ids)
            # `starts` has the index at which each of the model's turns begins.
            starts = [
                at for at, sampled in enumerate(mask) if sampled and not (at and mask[at - 1])
            ]
            if len(starts) > conversation.turns:  # the engine requested no reply to the last turn
                last = self._tokenizer.decode(ids[starts[-1] :]) if messages else text
                self._add_turn(conversation, last)
            # If the sample ends with the model's turn, drop any later replies: they did not fit.
            while mask[-1] and messages[-1]["role"] != "assistant":
                del messages[-1], conversation.parsed_messages[-1]
            episode = conversation.episode
            completions.append(
                Completion(
                    ids,
                    text,
                    messages,
                    conversation.parsed_messages,
                    turns=2 * len(starts) + (not mask[-1]),
                    episode=episode,
                )
            )
            if episode:
                episode.finish()
            if self.has_turns:
                rollout_metrics.add("turns", len(starts))
            if self._tools.schemas:
                rollout_metrics.add("tool_calls", conversation.tool_calls)
                rollout_metrics.add("failed_tool_calls", conversation.failed_tool_calls)
        return row, completions

    def _add_turn(self, conversation: _Conversation, text: str) -> None:
        message = {"role": "assistant", "content": text}
        conversation.messages.append(message)
        conversation.parsed_messages.append(parse_turn(text) if self._tools.schemas else message)

    def _find(self, turn: core.Turn) -> _Conversation:
        return self._groups[turn.step, turn.row][1][turn.sample]

    def _collect(self, conversation: _Conversation) -> Messages | None:
        """Adds the replies to the conversation's newest turn, and returns them. Returns None if
        they are not ready yet."""
        if conversation.episode and conversation.is_stepping:
            observation = conversation.episode.poll()
            if observation is None:
                return None
            ends = observation.is_done or conversation.turns >= self._max_turns
            replies = [] if ends else [{"role": "user", "content": observation.text}]
            conversation.messages += replies
            conversation.parsed_messages += replies
            return replies
        calls = conversation.calls
        results = [call.poll() for call in calls]
        if any(result is None for result in results):
            return None
        conversation.tool_calls += len(calls)
        conversation.failed_tool_calls += sum(isinstance(result, Failure) for result in results)
        if conversation.episode and conversation.episode.has_failed:
            return []
        replies = []
        for index, call in enumerate(calls):
            result, message = self._tools.read(call), {"role": "tool", "name": call.name}
            # Mistral's template wants an id of nine characters.
            replies.append(message | {"tool_call_id": f"call{index:05}", "content": result.text})
            conversation.parsed_messages.append({**message, "content": result.content})
        conversation.messages += replies
        return replies

    def _await_reset(self, row: PromptRow, episodes: Sequence[Episode]) -> str:
        while None in [episode.poll() for episode in episodes]:
            self._poll(_WAIT_SECONDS)
        texts = {seen.text for episode in episodes if (seen := episode.poll()) and not seen.is_done}
        if len(texts) > 1:
            raise InputError(
                f"{self._data.place(row)}: the environment's `reset` shows the row's samples "
                "different things, but they share one prompt. Make it depend on the row alone, as "
                "on a `seed` column."
                + ("" if self._environments and self._environments.has_steps else _SEEDED)
            )
        return texts.pop() if texts else ""

    def _poll(self, seconds: float) -> None:
        if self._environments:
            self._environments.pool.poll(seconds)
        self._tools.pool.poll(0 if self._environments else seconds)


def _extend_prompt(row: PromptRow, text: str) -> PromptRow:
    if isinstance(row.prompt, str):
        return row._replace(prompt=row.prompt + text)
    *earlier, last = row.prompt
    if last["role"] != "user":
        return row._replace(prompt=[*row.prompt, {"role": "user", "content": text}])
    return row._replace(prompt=[*earlier, last | {"content": last["content"] + text}])
