"""Finds the earlier call that an agent's request continues, so that its ids can be kept."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator

from rollmesh._engine import core
from rollmesh.agents.replies import encode_replies
from rollmesh.data.chat.messages import Chat, Message, Messages, read_messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.text.request_builder import Prompt


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """One answer that an agent has got."""

    response_id: str
    prompt: Prompt
    choice: int
    sample: core.Sample
    answer_ids: list[int]
    answer: Message  # as the agent has received it

    @property
    def temperature(self) -> float:
        return float(self.prompt.request["sampling"]["distribution"]["temperature"])

    @property
    def asked_for_greedy(self) -> bool:
        return self.temperature == 0 and "temperature" in self.prompt.body.model_fields_set

    @property
    def order(self) -> tuple[int, int, int]:
        """Sorts an episode's calls in a way that does not depend on timing."""
        return len(self.prompt.ids), self.prompt.request["sampling"]["seed"], self.choice

    @property
    def conversation(self) -> Messages:
        prompt = self.prompt
        earlier = (
            prompt.chat.messages if prompt.chat else [{"role": "user", "content": prompt.text}]
        )
        return [*earlier, *read_messages([self.answer])]


class History:
    """The calls of one episode that a later request may continue. One thread may add calls while
    others look them up."""

    def __init__(self, tokenizer: Tokenizer, max_context: int) -> None:
        self._tokenizer, self._max_context = tokenizer, max_context
        self._chats: dict[bytes, list[ModelCall]] = {}  # by the digest of the conversation
        self._texts: list[tuple[str, list[int]]] = []  # completions, each after its prompt

    def add_chat(self, call: ModelCall) -> None:
        assert call.prompt.chat
        *_, digest = _list_digests(call.prompt.chat.with_messages(call.conversation))
        self._chats.setdefault(digest, []).append(call)

    def add_text(self, call: ModelCall) -> None:
        ids = call.answer_ids
        # The agent has not seen the end token, so a longer prompt does not have it.
        shown = ids[:-1] if call.sample.finish == core.FinishReason.stop else ids
        self._texts.append((call.prompt.text + call.answer["content"], call.prompt.ids + shown))

    def continue_chat(self, chat: Chat) -> tuple[list[int], list[int]] | None:
        """Returns the ids of the longest earlier call that the chat repeats with its answer, and
        the ids that follow those. Returns None if it repeats none."""
        for at, digest in reversed(list(enumerate(_list_digests(chat)))):
            if not (calls := self._chats.get(digest)):
                continue
            answer, replies = chat.messages[at], chat.messages[at + 1 :]
            # Answers with different tokens may read the same, but their calls' ids differ.
            ids = _list_call_ids(answer)
            call = min(calls, key=lambda each: (_list_call_ids(each.answer) != ids, each.order))
            rest = encode_replies(
                self._tokenizer,
                chat,
                replies,
                call.answer_ids[-1],
                answer.get("tool_calls", ()),
                self._max_context,
            )
            return call.prompt.ids + call.answer_ids, rest
        return None

    def continue_text(self, text: str) -> list[int] | None:
        """Returns the ids of a prompt that begins with an earlier prompt and its completion."""
        repeated = [each for each in list(self._texts) if text.startswith(each[0])]
        if not repeated:
            return None
        start, ids = max(repeated, key=lambda each: (len(each[0]), each[1]))
        return ids + self._tokenizer.encode_continuation(text[len(start) :], self._max_context)


def _list_call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _list_digests(chat: Chat) -> Iterator[bytes]:
    """Yields a digest of the chat up to each of its messages.

    Clients send an answer back with other white space, other spacing in its arguments or further
    keys. None of that rewrites the history, so none of it changes a digest.
    """
    digest = hashlib.sha256(json.dumps([chat.tools, chat.variables], sort_keys=True).encode())
    for message in chat.messages:
        essence: object = message
        if message["role"] == "assistant":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            essence = [
                message["content"].strip(),
                message.get("reasoning_content", "").strip(),
                calls,
            ]
        digest.update(json.dumps(essence, sort_keys=True).encode())
        yield digest.digest()
