"""Runs an HTTP request's prompts on the engine, and turns their tokens into text and calls."""

import asyncio
import contextlib
import hashlib
import string
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from rollmesh.data.chat.messages import Message
from rollmesh.data.chat.turn_parser import Turn, TurnDelta
from rollmesh.serving.engine_client import EngineClient, RequestStream
from rollmesh.serving.errors import ApiError
from rollmesh.serving.text.detokenizer import ChoiceDelta, IncrementalDetokenizer, Token
from rollmesh.serving.text.request_builder import Prompt, RequestBuilder
from rollmesh.stages import payloads

_BATCH_TOKENS = 64  # the most tokens that a stream sends in one write
# The most `top_logprobs` entries in a response that is not streamed, and so is held in memory.
_MAX_TOP_LOGPROBS = 2**22
_PARSED_ON_LOOP = 2048  # a longer text is parsed on a thread
_PROMPT_INDEX = -1
# Mistral's chat template takes only ids of nine letters and digits.
_CALL_ID_LENGTH = 9
_CALL_ID_CHARACTERS = string.ascii_letters + string.digits


class Choice:
    """One sample of one prompt."""

    def __init__(self, builder: RequestBuilder, prompt: Prompt, index: int) -> None:
        self.prompt, self.index = prompt, index
        self._parser = prompt.open_parser() if prompt.open_parser else None
        self.turn = self._parser.turn if self._parser else Turn()  # all that `take` has returned
        self.tokens = 0
        begins_turn = prompt.chat and not prompt.continues_turn
        self.detokenizer = IncrementalDetokenizer(
            builder.tokenizer,
            prompt.body.stop,
            () if begins_turn else prompt.ids,
            builder.tokenizer.turn_syntax.markers if self._parser else frozenset(),
        )

    @property
    def finish_reason(self) -> str | None:
        finish = self.detokenizer.finish
        return "tool_calls" if finish == "stop" and self.turn.calls else finish

    async def take(self) -> ChoiceDelta:
        """Returns what the choice has gained since the previous call."""
        delta = self.detokenizer.take()
        is_last = bool(delta.finish)
        if not self._parser:
            delta.parts = [TurnDelta("text", delta.text)] if delta.text else []
            self.turn.text += delta.text
        elif len(delta.text) > _PARSED_ON_LOOP:
            delta.parts = await asyncio.to_thread(self._parser.feed, delta.text, is_last=is_last)
        else:
            delta.parts = self._parser.feed(delta.text, is_last=is_last)
        return delta

    def name_call(self, number: int) -> str:
        """Returns a tool call's id. A chat template may show it to the model later, so it depends
        only on what the tokens depend on."""
        key = [self.prompt.request["sampling"]["seed"], len(self.prompt.ids), self.index, number]
        digest = hashlib.sha256(ascii(key).encode()).digest()[:_CALL_ID_LENGTH]
        return "".join(_CALL_ID_CHARACTERS[byte % len(_CALL_ID_CHARACTERS)] for byte in digest)

    def as_message(self) -> Message:
        """Returns the turn so far as a message of OpenAI's chats."""
        message: Message = {"role": "assistant", "content": self.turn.text}
        if self.turn.reasoning:
            message["reasoning_content"] = self.turn.reasoning
        if self.turn.calls:
            message["tool_calls"] = [
                {"id": self.name_call(at), "type": "function", "function": call._asdict()}
                for at, call in enumerate(self.turn.calls)
            ]
        return message


class Generation:
    """It is constructed on a thread of the body reader, and then used only on the event loop."""

    def __init__(
        self,
        engine_client: EngineClient,
        builder: RequestBuilder,
        prompts: Sequence[Prompt],
        route: dict[str, Any],
        running: Callable[["Generation"], contextlib.AbstractContextManager[None]],
        id_prefix: str,
    ) -> None:
        """`route` and `running` are those of the request's `Session`."""
        self.id = id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.prompts, self.body = prompts, prompts[0].body
        self.model = self.body.model or builder.names[0]
        self.choices = [
            Choice(builder, prompt, at * self.body.n + sample)
            for at, prompt in enumerate(prompts)
            for sample in range(self.body.n)
        ]
        # With `echo` and `logprobs`, each prompt's tokens after its first.
        self.scored_prompts: list[list[Token]] = [[] for _ in prompts]
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self.cached_tokens = self.completion_tokens = 0
        self.stream = RequestStream(engine_client)
        self._engine_client, self._running = engine_client, running
        self._requests = [payloads.pack(prompt.request | route) for prompt in prompts]
        self._top_logprobs = 0  # the entries so far

    async def collect(self) -> list[ChoiceDelta]:
        """Runs the requests to their end, and returns the whole of each choice."""
        with self._running(self):
            async with contextlib.aclosing(self._generate()) as changes:
                async for _ in changes:
                    if self._top_logprobs > _MAX_TOP_LOGPROBS:
                        raise ApiError(
                            400,
                            f"the answer has over {_MAX_TOP_LOGPROBS:,} log-probabilities. Set "
                            "`stream`, or ask for fewer.",
                            code="answer_too_large",
                        )
            return [await choice.take() for choice in self.choices]

    async def deltas(self) -> AsyncGenerator[list[tuple[Choice, ChoiceDelta]], None]:
        """Runs the requests, and yields the choices that have new tokens, with those."""
        last = []
        with self._running(self):
            async with contextlib.aclosing(self._generate()) as changes:
                async for changed in changes:
                    last = [(choice, await choice.take()) for choice in changed]
                    if not all(choice.detokenizer.finish for choice in self.choices):
                        yield last
        yield last

    async def _generate(self) -> AsyncGenerator[list[Choice], None]:
        """Submits the requests, and yields the choices that have new tokens.

        It yields after every _BATCH_TOKENS tokens, and whenever no further event is waiting.
        """
        metrics = self._engine_client.metrics
        start: float | None = time.monotonic()
        changed: list[int] = []
        try:
            with await self._engine_client.open(self._requests, self.stream) as stream:
                while not stream.is_done:
                    request, kind, value = await stream.next()
                    if kind == "done":
                        self.cached_tokens += value["cached_tokens"]
                    elif kind == "report" and (choice := self._add_report(request, *value)):
                        changed.append(choice.index)
                        if choice.detokenizer.finish and self._has_stopped_early():
                            self._engine_client.close(stream)
                    if changed and (stream.events.empty() or len(changed) == _BATCH_TOKENS):
                        if start is not None:
                            metrics.first_token.observe(time.monotonic() - start)
                            start = None
                        yield [self.choices[index] for index in sorted(set(changed))]
                        changed.clear()
        finally:
            if start is None:
                metrics.tokens.labels("prompt").inc(self.prompt_tokens)
                metrics.tokens.labels("cached").inc(self.cached_tokens)
                metrics.tokens.labels("completion").inc(self.completion_tokens)

    def _add_report(
        self,
        request: int,
        sample: int,
        token: int,
        log_prob: float,
        finish: str | None,
        top_logprobs: Sequence[tuple[int, float]],
    ) -> Choice | None:
        """Takes a report as calls/token_reports.h defines it, and returns its choice."""
        # Each of a prompt's choices repeats the prompt's entries.
        self._top_logprobs += len(top_logprobs) * (self.body.n if sample == _PROMPT_INDEX else 1)
        if sample == _PROMPT_INDEX:
            self.scored_prompts[request].append(Token.make(token, log_prob, top_logprobs, 0))
            return None
        choice = self.choices[request * self.body.n + sample]
        if choice.detokenizer.finish:
            return None
        if self.body.max_tokens == 0:  # the engine samples at least one token
            choice.detokenizer.end("length")
            return choice
        choice.detokenizer.add(token, log_prob, finish, top_logprobs)
        choice.tokens += 1
        self.completion_tokens += 1
        return choice

    def _has_stopped_early(self) -> bool:
        """Whether all choices have ended, and the engine has missed the stop string of one."""
        detokenizers = [choice.detokenizer for choice in self.choices]
        return all(each.finish for each in detokenizers) and any(
            each.stopped_early for each in detokenizers
        )
