"""Answers `/v1/chat/completions`, and defines the base of the routes that translate into chats."""

import abc
import collections

import fastapi

from rollmesh.serving.text.detokenizer import ChoiceDelta
from rollmesh.serving.text.generation import Choice, Generation
from rollmesh.serving.text.openai_chunks import (
    Fields,
    name_token,
    respond_with_choices,
    token_bytes,
)
from rollmesh.serving.text.protocol import ChatCompletionRequest
from rollmesh.serving.text.session import Session


class ChatExchange(abc.ABC):
    """One request that stands for a chat, and its response."""

    generation: Generation  # set by `prepare`
    _id_prefix: str

    def __init__(self, session: Session, chat: ChatCompletionRequest) -> None:
        self.chat, self._session = chat, session
        self._builder = session.find_builder(chat)

    def prepare(self) -> None:
        """Renders and tokenizes the chat, which is too slow for the event loop."""
        session, builder = self._session, self._builder
        self.generation = Generation(
            session.engine_client,
            builder,
            [builder.for_chat(self.chat)],
            session.route(self.chat),
            session.running,
            self._id_prefix,
        )

    @abc.abstractmethod
    async def respond(self) -> fastapi.Response: ...


class ChatCompletionExchange(ChatExchange):
    _id_prefix = "chatcmpl-"

    def __init__(self, session: Session, chat: ChatCompletionRequest) -> None:
        super().__init__(session, chat)
        self._started: set[int] = set()  # the choices that have sent a chunk
        self._calls = collections.Counter[int]()  # how many each choice has begun

    async def respond(self) -> fastapi.Response:
        chat, generation = self.chat, self.generation
        ids = {"prompt_token_ids": generation.prompts[0].ids} if chat.return_token_ids else {}
        object_type = "chat.completion.chunk" if chat.stream else "chat.completion"
        return await respond_with_choices(generation, object_type, self._format, ids)

    def _format(self, choice: Choice, delta: ChoiceDelta) -> Fields:
        fields: Fields = (
            {"delta": self._format_delta(choice, delta)}
            if self.chat.stream
            else {"message": choice.as_message()}
        )
        if self.chat.logprobs:
            content = (
                self._format_logprob(token.id, token.log_prob)
                | {"top_logprobs": [self._format_logprob(*each) for each in token.top_logprobs]}
                for token in delta.tokens
            )
            fields["logprobs"] = {"content": content, "refusal": None}
        return fields

    def _format_delta(self, choice: Choice, delta: ChoiceDelta) -> Fields:
        message: Fields = {} if choice.index in self._started else {"role": "assistant"}
        self._started.add(choice.index)
        message["content"] = ""
        calls: dict[int, Fields] = {}
        for kind, text in delta.parts:
            if kind in ("text", "reasoning"):
                key = "content" if kind == "text" else "reasoning_content"
                message[key] = message.get(key, "") + text
                continue
            self._calls[choice.index] += kind == "call"
            index = self._calls[choice.index] - 1
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            if kind == "call":
                call |= {"id": choice.name_call(index), "type": "function"}
                call["function"]["name"] = text
            else:
                call["function"]["arguments"] += text
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _format_logprob(self, token: int, log_prob: float) -> Fields:
        data = token_bytes(self._builder.tokenizer, token)
        as_id = self.generation.body.return_tokens_as_token_ids
        text = name_token(token) if as_id else data.decode(errors="replace")
        return {"token": text, "logprob": log_prob, "bytes": list(data)}
