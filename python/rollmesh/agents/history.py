"""Records an episode's calls, and finds the one that a request continues, to keep its ids."""

import array
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import AnyStr

from rollmesh._engine import core
from rollmesh.agents.prefix_tree import Prefix, PrefixTree
from rollmesh.agents.replies import encode_replies
from rollmesh.data.chat.messages import Chat, Message, Messages, read_messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.text.generation import Choice

_PIECE_LENGTH = 512  # in characters of a text, or in bytes of ids
_ID_TYPE = "i"


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """One answer that an agent has got. Its prompt is stored with those of the other calls."""

    response_id: str
    order: tuple[int, int, int]  # sorts an episode's calls in a way that does not depend on timing
    temperature: float
    asked_for_greedy: bool
    ids: Prefix[bytes]  # the prompt's
    text: Prefix[str] | None  # a completion's prompt, if that was given as text
    messages: Prefix[Message] | None  # a chat's prompt
    sample: core.Sample
    answer_ids: list[int]
    answer: Message  # as the agent has received it

    def list_prompt_ids(self) -> list[int]:
        return array.array(_ID_TYPE, b"".join(self.ids.list_pieces())).tolist()

    def join_prompt_text(self) -> str:
        return "".join(self.text.list_pieces()) if self.text else ""

    def list_conversation(self) -> Messages:
        earlier = (
            self.messages.list_pieces()
            if self.messages
            else [{"role": "user", "content": self.join_prompt_text()}]
        )
        return [*earlier, *read_messages([self.answer])]


class History:
    """The calls of one episode. One thread may add calls while others look them up."""

    def __init__(self, tokenizer: Tokenizer, max_context: int) -> None:
        self._tokenizer, self._max_context = tokenizer, max_context
        self._id_tree, self._text_tree = PrefixTree[bytes](), PrefixTree[str]()
        self._message_tree = PrefixTree[Message](lambda message: message["content"])
        # These two hold the calls that a later request may continue.
        self._chats: dict[bytes, list[ModelCall]] = {}  # by the digest of the conversation
        self._texts: dict[int, list[ModelCall]] = {}  # by the length of the prompt and completion

    def add(self, response_id: str, choice: Choice, sample: core.Sample) -> ModelCall:
        prompt, ending = choice.prompt, choice.detokenizer
        sampling = prompt.request["sampling"]
        temperature = float(sampling["distribution"]["temperature"])
        call = ModelCall(
            response_id,
            (len(prompt.ids), sampling["seed"], choice.index),
            temperature,
            temperature == 0 and "temperature" in prompt.body.model_fields_set,
            self._id_tree.add(_split(array.array(_ID_TYPE, prompt.ids).tobytes())),
            self._text_tree.add(_split(prompt.text)) if prompt.text else None,
            self._message_tree.add(prompt.chat.messages) if prompt.chat else None,
            sample,
            sample.tokens,
            choice.as_message(),
        )
        # The ids hold a stop string, which the agent has not seen and so cannot mean to continue.
        if not ending.finish or ending.matched_stop:
            return call
        if prompt.text:
            self._texts.setdefault(len(prompt.text) + len(call.answer["content"]), []).append(call)
        elif prompt.chat and not prompt.continues_turn:
            *_, digest = _list_digests(prompt.chat.with_messages(call.list_conversation()))
            self._chats.setdefault(digest, []).append(call)
        return call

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
            return call.list_prompt_ids() + call.answer_ids, rest
        return None

    def continue_text(self, text: str) -> list[int] | None:
        """Returns the ids of a prompt that begins with an earlier prompt and its completion."""
        for length in sorted(self._texts.copy(), reverse=True):
            repeated = [
                call.list_prompt_ids() + _list_shown_ids(call)
                for call in list(self._texts[length] if length <= len(text) else ())
                if text.startswith(call.join_prompt_text() + call.answer["content"])
            ]
            if repeated:
                rest = self._tokenizer.encode_continuation(text[length:], self._max_context)
                return max(repeated) + rest
        return None


def _split(whole: AnyStr) -> Iterator[AnyStr]:
    return (whole[at : at + _PIECE_LENGTH] for at in range(0, len(whole), _PIECE_LENGTH))


def _list_shown_ids(call: ModelCall) -> list[int]:
    """The agent has not seen the end token, so a longer prompt does not have it."""
    return call.answer_ids[:-1] if call.sample.finish == core.FinishReason.stop else call.answer_ids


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
