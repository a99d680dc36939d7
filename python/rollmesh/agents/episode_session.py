"""Serves the requests of one episode, and records what the model has answered."""

import contextlib
import dataclasses
import hashlib
import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from rollmesh._engine import core
from rollmesh.agents.history import History, ModelCall
from rollmesh.config.training import SamplingConfig
from rollmesh.data.chat.messages import Chat
from rollmesh.data.grammars.compiler import GrammarCompiler, OutputFormat
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.errors import ApiError
from rollmesh.serving.text.generation import Choice, Generation
from rollmesh.serving.text.protocol import SamplingRequest
from rollmesh.serving.text.request_builder import Body, RequestBuilder, fill_in
from rollmesh.serving.text.response_store import ResponseStore
from rollmesh.serving.text.session import Session
from rollmesh.user_code.agent_pool import AgentTask

# The trainer cannot apply these, so its log-probabilities would differ from the sampler's.
_REFUSED = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias")


@dataclasses.dataclass(frozen=True)
class EpisodeRules:
    """What all episodes of a training or an evaluation pass have in common."""

    model: str
    tokenizer: Tokenizer
    compiler: GrammarCompiler
    sampling: SamplingConfig  # the defaults of a request, and the limit on its answer
    output_format: OutputFormat | None
    max_context: int
    max_calls: int
    service: core.GenerationService
    engine_client: EngineClient


class _EpisodeRequestBuilder(RequestBuilder):
    _context_remedy = "Shorten the conversation, or raise the recipe's `agent.max_context`."

    def __init__(self, rules: EpisodeRules, history: History, name: str) -> None:
        super().__init__(rules.tokenizer, rules.max_context, [rules.model], None, rules.compiler)
        self._default_format = rules.output_format
        self._sampling, self._history, self._name = rules.sampling, history, name
        self._repeats: dict[bytes, Iterator[int]] = {}  # counts the requests for each prompt

    def _add_defaults(self, body: Body) -> Body:
        for name in _REFUSED:
            if getattr(body, name) != SamplingRequest.model_fields[name].default:
                raise ApiError(400, f"`{name}` cannot be trained with. Remove it.", param=name)
        keys = {"temperature", "top_k", "top_p", "min_p", "stop", "ignore_eos"}
        return fill_in(body, self._sampling.model_dump(include=keys))

    def _choose_limit(self, asked: int | None, default: int, prompt_tokens: int) -> int:
        most = self._sampling.max_new_tokens
        return super()._choose_limit(asked and min(asked, most), most, prompt_tokens)

    def _choose_seed(self, body: SamplingRequest, ids: list[int]) -> int:
        """The seed does not depend on the order in which different prompts arrive. A request's own
        seed repeats an answer only within the episode, since a group's episodes must differ."""
        prompt = hashlib.sha256(ascii([self._name, ids]).encode()).digest()
        repeats = self._repeats.setdefault(prompt, itertools.count())
        variant = [next(repeats)] if body.seed is None else body.seed
        return int.from_bytes(hashlib.sha256(ascii([prompt, variant]).encode()).digest()[:7])

    def _encode_text(self, text: str) -> list[int]:
        return self._history.continue_text(text) or super()._encode_text(text)

    def _encode_chat(self, chat: Chat, *, continues: bool) -> tuple[list[int], str]:
        if continues or not (found := self._history.continue_chat(chat)):
            return super()._encode_chat(chat, continues=continues)
        earlier, rest = found
        return earlier + rest, self.tokenizer.decode(rest, with_special=True)


class EpisodeSession(Session):
    """It is used on the endpoint's event loop, apart from its builder."""

    task: AgentTask  # its owner sets this

    def __init__(self, rules: EpisodeRules, name: str, replica: int) -> None:
        """`name` decides the episode's sampling noise, and `replica` where its cache is."""
        self._history = History(rules.tokenizer, rules.max_context)
        builder = _EpisodeRequestBuilder(rules, self._history, name)
        super().__init__(rules.engine_client, {rules.model: builder}, ResponseStore())
        self.key = f"rollmesh-{secrets.token_hex(16)}"
        self.calls: list[ModelCall] = []
        self._rules, self._replica = rules, replica
        self._started_calls = 0
        self._open: set[Generation] = set()
        self._has_ended = False

    def route(self, body: SamplingRequest) -> dict[str, Any]:
        return {"cache_scope": 0, "replica": self._replica}

    @contextlib.contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        if self._has_ended:
            raise describe_dead_key()
        self._started_calls += len(generation.choices)
        if self._started_calls > self._rules.max_calls:
            raise ApiError(
                400,
                f"an episode may call the model {self._rules.max_calls} times. End it sooner, or "
                "raise the recipe's `agent.max_calls`.",
                code="max_calls_exceeded",
            )
        self._open.add(generation)
        self.task.open_calls += 1
        is_answered = False
        try:
            yield
            is_answered = True
        finally:
            self._record(generation, is_answered=is_answered)

    def end(self) -> None:
        """Stops the episode's open requests. No call is recorded afterwards."""
        self._has_ended = True
        for generation in list(self._open):
            generation.stream.fail("the episode has ended.")
            self._record(generation, is_answered=False)
        self.calls.sort(key=lambda call: call.order)

    def _record(self, generation: Generation, *, is_answered: bool) -> None:
        """An answer that the agent has given up on counts as far as it has been streamed."""
        is_open = generation in self._open
        if is_open:
            self._open.remove(generation)
            self.task.open_calls -= 1
            self.task.active_at = time.monotonic()
        size = generation.body.n
        while generation.stream.ids:
            first = (len(generation.stream.ids) - 1) * size
            choices = generation.choices[first : first + size]
            lengths = [choice.tokens for choice in choices]
            samples = self._rules.service.take_samples(generation.stream.ids.pop(), lengths)
            for choice, sample in zip(choices, samples, strict=True):
                if is_open and choice.tokens and (is_answered or generation.body.stream):
                    self._add_call(generation, choice, sample)

    def _add_call(self, generation: Generation, choice: Choice, sample: core.Sample) -> None:
        is_cut_off = choice.detokenizer.finish == "length"
        sample.finish = core.FinishReason.length if is_cut_off else core.FinishReason.stop
        self.calls.append(self._history.add(generation.id, choice, sample))


def describe_dead_key() -> ApiError:
    return ApiError(
        401,
        "no running episode has this address and key. Use those that the agent was called with.",
        code="invalid_api_key",
    )
