"""Replies to each turn of a sample as soon as its tools or its environment have answered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollmesh._engine import core
from rollmesh.agents.environments import Environments, Episode
from rollmesh.agents.replies import encode_replies
from rollmesh.agents.tools import RunningCall, Tools
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import Messages
from rollmesh.data.chat.turn_parser import TurnParser
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.errors import InputError
from rollmesh.planning.job import Job
from rollmesh.rewards.completion import Completion
from rollmesh.rewards.metrics import RolloutMetrics
from rollmesh.rewards.row_batch import RowBatch, divide_rows
from rollmesh.user_code.protocol import Failure

_WAIT_SECONDS = 0.005
_CONTEXT_TOKENS = 64  # enough for all that a chat template writes of a turn
_SEEDED = " It may also use the global generators of `random` and `numpy.random`."


@dataclass
class _Conversation:
    episode: Episode | None
    context: Sequence[int] = ()  # the ids that the next turn follows, or the last of those
    messages: Messages = field(default_factory=list)
    parsed_messages: Messages = field(default_factory=list)  # with tool calls parsed, as in TRL
    turns: int = 0
    calls: list[RunningCall] = field(default_factory=list)  # the calls of the newest turn
    is_stepping: bool = False
    tool_calls: int = 0
    failed_tool_calls: int = 0


class Conversations:
    """The conversations of one training or evaluation pass. Without tools or an environment, each
    has a single turn."""

    def __init__(
        self,
        data: PromptDataset,
        job: Job,
        recipe: Recipe,
        tools: Tools,
        environments: Environments | None,
        batches: Iterator[tuple[int, list[PromptRow]]],
        samples: int,
    ) -> None:
        self._data, self._job, self._recipe = data, job, recipe
        self._tokenizer = job.tokenizer
        self._tools = tools
        self._environments = environments
        self._batches, self._samples = batches, samples
        self._max_turns = recipe.sampling.max_turns
        # These two are keyed by the batch's number and the row's number.
        self._groups: dict[tuple[int, int], tuple[PromptRow, list[_Conversation]]] = {}
        self._row_batches: dict[tuple[int, int], RowBatch] = {}
        self._waiting: list[core.Turn] = []

    @property
    def has_turns(self) -> bool:
        return bool(self._tools.schemas or self._environments)

    def next_batch(self) -> core.Batch | None:
        data = self._data
        number, rows = next(self._batches, (0, []))
        rows = [self._begin(number, row) for row in rows]
        divided = divide_rows([row.number for row in rows], self._recipe.batch.rows)
        self._row_batches |= {(number, row): each for row, each in divided.items()}
        groups = []
        for row, ids in zip(rows, data.encode(rows), strict=True):
            if len(ids) > data.max_tokens:
                raise InputError(
                    f"{data.place(row)}: with what the environment's `reset` adds, the prompt "
                    f"has {len(ids)} tokens. Keep it within {data.max_tokens}."
                )
            for conversation in self._groups[number, row.number][1]:
                conversation.context = ids
            groups.append(core.Group(data.make_prompt(row, ids), []))
        images = (image for row in rows for image in row.images)
        return self._job.tower.make_batch(number, groups, images) if groups else None

    def request(self, turn: core.Turn) -> None:
        conversation = self._find(turn)
        text = self._tokenizer.decode(turn.tokens)
        self._add_turn(conversation, turn.tokens)
        conversation.turns += 1
        episode, has_room = conversation.episode, conversation.turns < self._max_turns
        calls = conversation.parsed_messages[-1].get("tool_calls", ()) if has_room else ()
        conversation.calls = self._tools.start(calls, episode)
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
            calls = [name_call(at, call.name) for at, call in enumerate(conversation.calls)]
            last = turn.tokens[-1]
            ids = encode_replies(self._tokenizer, chat, replies, last, calls) if replies else []
            conversation.context = ids
            self._tokenizer.check_ids(ids)
            return core.Turn(turn.step, turn.row, turn.sample, ids)
        self._poll(_WAIT_SECONDS)
        return None

    def finish(
        self, group: core.Group, rollout_metrics: RolloutMetrics
    ) -> tuple[PromptRow, list[Completion], RowBatch]:
        """Ends a group's conversations, and adds their counts of turns and tool calls to
        `rollout_metrics`."""
        row, conversations = self._groups.pop((group.step, group.prompt.row))
        completions = []
        for number, (conversation, sample) in enumerate(
            zip(conversations, group.samples, strict=True)
        ):
            ids, mask, messages = sample.tokens, sample.mask, conversation.messages
            text = self._tokenizer.decode(ids)
            # `starts` has the index at which each of the model's turns begins.
            starts = [
                at for at, sampled in enumerate(mask) if sampled and not (at and mask[at - 1])
            ]
            if len(starts) > conversation.turns:  # the engine requested no reply to the last turn
                self._add_turn(conversation, ids[starts[-1] :])
            # If the sample ends with the model's turn, drop any later replies: they did not fit.
            while mask[-1] and messages[-1]["role"] != "assistant":
                del messages[-1], conversation.parsed_messages[-1]
            episode = conversation.episode
            completions.append(
                Completion(
                    ids,
                    text,
                    messages,
                    number,
                    conversation.parsed_messages,
                    turns=2 * len(starts) + (not mask[-1]),
                    episode=episode,
                )
            )
            if episode:
                episode.finish()
            if self.has_turns:
                rollout_metrics.add("turns", len(starts))
                key = completions[-1].name(row.number)
                rollout_metrics.messages[key] = conversation.parsed_messages
            if self._tools.schemas:
                rollout_metrics.add("tool_calls", conversation.tool_calls)
                rollout_metrics.add("failed_tool_calls", conversation.failed_tool_calls)
        return row, completions, self._row_batches.pop((group.step, row.number))

    def _begin(self, batch: int, row: PromptRow) -> PromptRow:
        """Starts the row's conversations. Returns the row with the environment's first observation
        added to its prompt."""
        name = f"{self._recipe.seed}/{batch}/{row.number}"
        episodes = [
            self._environments.begin(row.values, name) if self._environments else None
            for _ in range(self._samples)
        ]
        if text := self._await_reset(row, [episode for episode in episodes if episode]):
            row = _extend_prompt(row, self._tokenizer.as_plain_text(text))
        self._groups[batch, row.number] = row, [_Conversation(episode) for episode in episodes]
        return row

    def _add_turn(self, conversation: _Conversation, ids: Sequence[int]) -> None:
        tokenizer, tools = self._tokenizer, self._tools.schemas
        message = parsed = {"role": "assistant", "content": tokenizer.decode(ids)}
        if tools:
            before = tokenizer.decode(conversation.context[-_CONTEXT_TOKENS:], with_special=True)
            parser = TurnParser(tokenizer.turn_syntax, before, tools, takes_unknown_tools=True)
            parser.feed(tokenizer.decode_turn(ids), is_last=True)
            parsed = parser.turn.as_message()
        conversation.messages.append(message)
        conversation.parsed_messages.append(parsed)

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
            call_id = name_call(index, call.name)["id"]
            replies.append(message | {"tool_call_id": call_id, "content": result.text})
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


def name_call(index: int, tool: str) -> dict[str, Any]:
    """Returns a turn's call without its arguments. Mistral's template needs ids this long."""
    return {"id": f"call{index:05}", "type": "function", "function": {"name": tool}}


def _extend_prompt(row: PromptRow, text: str) -> PromptRow:
    if isinstance(row.prompt, str):
        return row._replace(prompt=row.prompt + text)
    *earlier, last = row.prompt
    if last["role"] != "user":
        return row._replace(prompt=[*row.prompt, {"role": "user", "content": text}])
    return row._replace(prompt=[*earlier, last | {"content": last["content"] + text}])
