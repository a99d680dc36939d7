"""Turns a request's body into the engine's requests."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, cast

from rollmesh.data.chat.messages import Chat, read_messages, read_tools
from rollmesh.data.chat.template import find_hidden_tool
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.serving.errors import ApiError, check_model
from rollmesh.serving.openai.protocol import (
    MOST_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    SamplingRequest,
)

_COMPLETION_TOKENS = 16  # OpenAI's default
_GREEDY_BELOW = 1e-5  # logits over a smaller temperature could overflow


class RequestBuilder:
    def __init__(self, tokenizer: Tokenizer, context: int, names: list[str]) -> None:
        self.tokenizer, self.names = tokenizer, names
        self._context = context

    def for_completion(self, body: CompletionRequest) -> list[dict[str, Any]]:
        if body.echo and body.logprobs is not None:
            raise ApiError(
                400,
                "a prompt's own log-probabilities are not supported. Remove `echo` or `logprobs`.",
                param="echo",
            )
        is_single = (
            isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        )
        prompts = cast(list[str | list[int]], [body.prompt] if is_single else body.prompt)
        if len(prompts) * body.n > MOST_CHOICES:
            raise ApiError(
                400,
                f"prompts times `n` is over {MOST_CHOICES}. Send several requests.",
                param="prompt",
            )
        requests = []
        for prompt in prompts:
            ids = self._encode(prompt, "prompt") if isinstance(prompt, str) else prompt
            default = max(1, min(_COMPLETION_TOKENS, self._context - len(ids)))
            requests.append(
                self._make(body, ids, body.max_tokens or default, body.logprobs, "prompt")
            )
        return requests

    def for_chat(self, body: ChatCompletionRequest) -> list[dict[str, Any]]:
        if not self.tokenizer.has_template:
            raise ApiError(
                400, "this model has no chat template. Use /v1/completions.", param="messages"
            )
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        tools = [
            tool.model_dump(exclude_unset=True) for tool in body.tools if body.tool_choice == "auto"
        ]
        stored = [message.model_dump(exclude_unset=True) for message in body.messages]
        with _blaming("chat_template_kwargs"):
            variables = self.tokenizer.template.check_variables(body.chat_template_kwargs)
        with _blaming("messages"):
            # OpenAI takes a message with no content for an empty one.
            messages = read_messages(
                [each | {"content": each.get("content") or ""} for each in stored]
            )
            chat = Chat(messages, read_tools(tools), variables)
            text = self.tokenizer.template.render_prompt(chat)
        if find_hidden_tool(chat.tools, text):
            raise ApiError(
                400, "this model's chat template takes no tools. Remove them.", param="tools"
            )
        ids = self._encode(text, "messages")
        limit = body.max_completion_tokens or body.max_tokens or max(1, self._context - len(ids))
        return [
            self._make(body, ids, limit, body.top_logprobs if body.logprobs else None, "messages")
        ]

    def _encode(self, text: str, param: str) -> list[int]:
        (ids,) = self.tokenizer.encode([text], is_chat=param == "messages", limit=self._context)
        if len(ids) > self._context:
            raise self._too_long(f"the prompt has at least {len(ids):,} tokens", param)
        return ids

    def _too_long(self, found: str, param: str) -> ApiError:
        return ApiError(
            400,
            f"{found}, but this model's context is {self._context:,} tokens. Shorten the prompt, "
            "or lower `max_tokens`.",
            param=param,
            code="context_length_exceeded",
        )

    def _check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.tokenizer.vocabulary:
            raise ApiError(
                400,
                f"`{param}` must have ids from 0 to {self.tokenizer.vocabulary - 1}.",
                param=param,
            )

    def _make(
        self,
        body: SamplingRequest,
        ids: list[int],
        limit: int,
        alternatives: int | None,
        param: str,
    ) -> dict[str, Any]:
        check_model(body.model, self.names)
        if not ids:
            raise ApiError(400, "the prompt has no tokens. Give it some text.", param=param)
        if len(ids) + limit > self._context:
            raise self._too_long(
                f"the prompt has {len(ids):,} tokens and the answer up to {limit:,}", param
            )
        self._check_ids(ids, param)
        self._check_ids(list(body.logit_bias), "logit_bias")
        distribution: dict[str, Any] = {
            "temperature": body.temperature if body.temperature >= _GREEDY_BELOW else 0,
            "truncation": {
                "top_k": max(0, body.top_k) if body.top_p else 1,
                "top_p": body.top_p or 1,
            },
            "banned": [],
        }
        sampling = {
            "seed": secrets.randbits(63) if body.seed is None else body.seed,
            "samples": body.n,
            "max_new_tokens": limit,
            "distribution": distribution,
            "end_ids": [] if body.ignore_eos else self.tokenizer.end_ids,
            # The engine sees special tokens' text, unlike the client. A choice finds the rest.
            "stops": [
                stop
                for stop in body.stop
                if not any(
                    stop in token and stop != token
                    for token in self.tokenizer.special_tokens.values()
                )
            ],
            "has_turns": False,
            "bias": list(body.logit_bias.items()),
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "alternatives": alternatives,
        }
        return {
            "prompt": ids,
            "adapter": self.names.index(body.model or self.names[0]),
            "sampling": sampling,
        }


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
