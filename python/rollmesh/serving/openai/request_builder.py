"""Turns the body of an OpenAI request into engine requests, one for each prompt."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, cast

from rollmesh.data.chat.image_parts import read_image_parts
from rollmesh.data.chat.messages import Chat, list_images, read_messages, read_tools
from rollmesh.data.chat.template import find_hidden_tool
from rollmesh.data.images.reader import PART_TYPES, Image
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.serving.errors import ApiError, check_model
from rollmesh.serving.openai.image_inputs import RequestImageReader
from rollmesh.serving.openai.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    SamplingRequest,
)
from rollmesh.serving.options import ServerOptions

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow


class RequestBuilder:
    """Tokenizes and validates the requests for one served model name.

    `names` lists the base model and then its adapters. The engine knows each by its index there.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_context: int,
        names: list[str],
        options: ServerOptions | None = None,
    ) -> None:
        """`options` has the limits on images. Without it, no image is accepted."""
        self._options = options
        self.tokenizer, self.names = tokenizer, names
        self._max_context = max_context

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
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(
                400,
                f"prompts times `n` is over {MAX_CHOICES}. Send several requests.",
                param="prompt",
            )
        requests = []
        for prompt in prompts:
            ids = self._encode(prompt, "prompt") if isinstance(prompt, str) else prompt
            default = max(1, min(_DEFAULT_MAX_TOKENS, self._max_context - len(ids)))
            requests.append(
                self._make_request(body, ids, body.max_tokens or default, body.logprobs, "prompt")
            )
        return requests

    def for_chat(self, body: ChatCompletionRequest) -> list[dict[str, Any]]:
        if not self.tokenizer.has_template:
            raise ApiError(
                400, "this model has no chat template. Use /v1/completions.", param="messages"
            )
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        stored = [message.model_dump(exclude_unset=True) for message in body.messages]
        if not has_images(body):
            return [self._make_chat_request(body, stored)[0]]
        with _as_error_in("messages"):
            reader = self._open_image_reader()
            stored = self._read_images(stored, reader)
            request, images = self._make_chat_request(body, stored)
            checked = read_image_parts(stored, lambda part: reader.check(part["image"]))
            if checked != stored:  # a file may give its orientation after its pixels
                request, images = self._make_chat_request(body, checked)
            return [request | self._describe_images(request["prompt"], images)]

    def _make_chat_request(
        self, body: ChatCompletionRequest, stored: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], list[Image]]:
        tools = [
            tool.model_dump(exclude_unset=True) for tool in body.tools if body.tool_choice == "auto"
        ]
        with _as_error_in("chat_template_kwargs"):
            variables = self.tokenizer.template.check_variables(body.chat_template_kwargs)
        with _as_error_in("messages"):
            # OpenAI treats a message without content as an empty message.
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
        limit = (
            body.max_completion_tokens or body.max_tokens or max(1, self._max_context - len(ids))
        )
        top_logprobs = body.top_logprobs if body.logprobs else None
        return self._make_request(body, ids, limit, top_logprobs, "messages"), list_images(messages)

    def _open_image_reader(self) -> RequestImageReader:
        if self.tokenizer.image_refusal:
            raise InputError(
                "a message has an image, but this model is served for text only. Remove it."
            )
        if not self._options or not self._options.max_images:
            raise InputError(
                "a message has an image, but the server's --max-images is 0. Remove it."
            )
        return RequestImageReader(self._options)

    def _read_images(self, messages: list[dict[str, Any]], reader: RequestImageReader) -> Any:
        """Reads the images' headers, and stops as soon as their tokens alone exceed the context."""
        tokens = 0

        def read(part: dict[str, Any]) -> Image:
            nonlocal tokens
            image = reader.read(part)
            tokens += sum(self.tokenizer.images.lay_out(image.size).runs)
            if tokens > self._max_context:
                raise self._too_long(f"the images have at least {tokens:,} tokens", "messages")
            return image

        return read_image_parts(messages, read)

    def _describe_images(self, ids: list[int], images: list[Image]) -> dict[str, Any]:
        if not images:
            return {}
        tokens = self.tokenizer.images
        spans = [
            span._asdict()
            | {"tokens": {"first": span.tokens[0], "size": span.tokens[1]}, "features": None}
            for span in tokens.find_spans(ids, images)
        ]
        return {"images": spans, "image_files": list(tokens.pack(images).items())}

    def _encode(self, text: str, param: str) -> list[int]:
        (ids,) = self.tokenizer.encode([text], is_chat=param == "messages", limit=self._max_context)
        if len(ids) > self._max_context:
            raise self._too_long(f"the prompt has at least {len(ids):,} tokens", param)
        return ids

    def _too_long(self, found: str, param: str) -> ApiError:
        return ApiError(
            400,
            f"{found}, but this model's context is {self._max_context:,} tokens. Shorten the "
            "prompt, or lower `max_tokens`.",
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

    def _make_request(
        self,
        body: SamplingRequest,
        ids: list[int],
        limit: int,
        top_logprobs: int | None,
        param: str,
    ) -> dict[str, Any]:
        check_model(body.model, self.names)
        if not ids:
            raise ApiError(400, "the prompt has no tokens. Give it some text.", param=param)
        if len(ids) + limit > self._max_context:
            raise self._too_long(
                f"the prompt has {len(ids):,} tokens and the answer up to {limit:,}", param
            )
        self._check_ids(ids, param)
        self._check_ids(list(body.logit_bias), "logit_bias")
        distribution: dict[str, Any] = {
            "temperature": body.temperature if body.temperature >= _GREEDY_BELOW else 0,
            "truncation": {
                # A `top_p` of 0 keeps only the likeliest token. A `top_k` of -1 or 0 keeps all.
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
            # The engine matches stop strings against text that includes special tokens, which the
            # client never sees. So a stop string that is part of a special token is left to
            # `IncrementalDetokenizer`.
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
            "top_logprobs": top_logprobs,
        }
        return {
            "prompt": ids,
            "adapter": self.names.index(body.model or self.names[0]),
            "sampling": sampling,
        }


def has_images(body: ChatCompletionRequest) -> bool:
    parts = (
        part for each in body.messages if not isinstance(each.content, str) for part in each.content
    )
    return any(part.get("type") in PART_TYPES for part in parts)


@contextlib.contextmanager
def _as_error_in(param: str) -> Iterator[None]:
    """Turns an `InputError` into a 400 that names the request field `param`."""
    try:
        yield
    except ApiError:
        raise
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
