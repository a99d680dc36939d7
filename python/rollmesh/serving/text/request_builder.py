"""Turns the body of a completion or a chat into engine requests, one for each prompt."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from rollmesh.data.chat.image_parts import read_image_parts
from rollmesh.data.chat.messages import Chat, Message, list_images, read_messages, read_tools
from rollmesh.data.chat.template import find_hidden_tool
from rollmesh.data.chat.turn_parser import TurnParser
from rollmesh.data.grammars.compiler import GrammarCompiler, OutputFormat
from rollmesh.data.images.reader import PART_TYPES, Image
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.serving.errors import ApiError, as_error_in, check_model
from rollmesh.serving.options import ServerOptions
from rollmesh.serving.text.image_inputs import RequestImageReader
from rollmesh.serving.text.output_format import find_grammar
from rollmesh.serving.text.protocol import (
    MAX_CHOICES,
    ChatCompletionRequest,
    CompletionRequest,
    SamplingRequest,
)

Body = TypeVar("Body", bound=SamplingRequest)

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow


class Prompt(NamedTuple):
    body: SamplingRequest  # with the builder's defaults
    request: dict[str, Any]  # as calls/token_reports.h defines it
    text: str = ""  # a completion's prompt, if that was given as text
    chat: Chat | None = None
    open_parser: Callable[[], TurnParser] | None = None  # None if an answer can only be text

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.request["prompt"]
        return ids

    @property
    def continues_turn(self) -> bool:
        return isinstance(self.body, ChatCompletionRequest) and self.body.continue_final_message


class RequestBuilder:
    """Tokenizes and validates the requests for one served model name.

    `names` lists the base model and then its adapters. The engine knows each by its index there.
    """

    _context_remedy = "Shorten the prompt, or lower `max_tokens`."
    _default_format: OutputFormat | None = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_context: int,
        names: list[str],
        options: ServerOptions | None = None,
        compiler: GrammarCompiler | None = None,
    ) -> None:
        """`options` has the limits on images. Without it, no image is accepted."""
        self._options = options
        self.tokenizer, self.names = tokenizer, names
        self._max_context = max_context
        self._compiler = compiler or GrammarCompiler(tokenizer)

    def for_completion(self, body: CompletionRequest) -> list[Prompt]:
        body = self._add_defaults(body)
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "`max_tokens` is 0. Raise it, or set `echo`.", param="max_tokens")
        is_single = (
            isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        )
        given = cast(list[str | list[int]], [body.prompt] if is_single else body.prompt)
        if len(given) * body.n > MAX_CHOICES:
            raise ApiError(
                400,
                f"prompts times `n` is over {MAX_CHOICES}. Send several requests.",
                param="prompt",
            )
        grammar = self._find_grammar(body, "")
        prompts = []
        for each in given:
            ids = self._encode_text(each) if isinstance(each, str) else each
            asked = None if body.max_tokens is None else max(1, body.max_tokens)
            limit = self._choose_limit(asked, _DEFAULT_MAX_TOKENS, len(ids))
            request = self._make_request(body, ids, limit, body.logprobs, "prompt")
            request["sampling"] |= {
                "grammar": grammar,
                "scores_prompt": body.echo and body.logprobs is not None,
            }
            prompts.append(Prompt(body, request, each if isinstance(each, str) else ""))
        return prompts

    def for_chat(self, body: ChatCompletionRequest) -> Prompt:
        body = self._add_defaults(body)
        if not self.tokenizer.has_template:
            raise ApiError(
                400, "this model has no chat template. Use /v1/completions.", param="messages"
            )
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        stored = [message.model_dump(exclude_unset=True) for message in body.messages]
        if not has_images(body):
            return self._make_chat_prompt(body, stored)
        with as_error_in("messages"):
            reader = self._open_image_reader()
            stored = self._read_images(stored, reader)
            prompt = self._make_chat_prompt(body, stored)
            checked = read_image_parts(stored, lambda part: reader.check(part["image"]))
            if checked != stored:  # a file may give its orientation after its pixels
                prompt = self._make_chat_prompt(body, checked)
            assert prompt.chat
            prompt.request.update(
                self._describe_images(prompt.ids, list_images(prompt.chat.messages))
            )
            return prompt

    def _add_defaults(self, body: Body) -> Body:
        as_ids = bool(self._options and self._options.return_tokens_as_token_ids)
        return fill_in(body, {"return_tokens_as_token_ids": as_ids})

    def _choose_limit(self, asked: int | None, default: int, prompt_tokens: int) -> int:
        """Returns the most tokens that the answer may have."""
        return asked or max(1, min(default, self._max_context - prompt_tokens))

    def _choose_seed(self, body: SamplingRequest, ids: list[int]) -> int:
        return secrets.randbits(63) if body.seed is None else body.seed

    def _find_grammar(self, body: SamplingRequest, prompt: str) -> str:
        return find_grammar(self._compiler, body, prompt, self._default_format)

    def _encode_text(self, text: str) -> list[int]:
        return self._encode(text, "prompt")

    def _encode_chat(self, chat: Chat, *, continues: bool) -> tuple[list[int], str]:
        """Returns the prompt's ids, and its text or the end of that."""
        text = self.tokenizer.template.render_prompt(chat, continues=continues)
        if find_hidden_tool(chat.tools, text):
            raise ApiError(
                400,
                "this model's chat template takes no tools. Remove them, or give the model a "
                "template that does.",
                param="tools",
            )
        return self._encode(text, "messages"), text

    def _make_chat_prompt(
        self, body: ChatCompletionRequest, stored: list[dict[str, Any]]
    ) -> Prompt:
        chat = self._read_chat(body, stored)
        with as_error_in("messages"):
            ids, text = self._encode_chat(chat, continues=body.continue_final_message)
        asked = body.max_completion_tokens or body.max_tokens
        limit = self._choose_limit(asked, self._max_context, len(ids))
        top_logprobs = body.top_logprobs if body.logprobs else None
        request = self._make_request(body, ids, limit, top_logprobs, "messages")
        request["sampling"]["grammar"] = grammar = self._find_grammar(body, text)
        syntax = self.tokenizer.turn_syntax
        if not syntax.needs_parser(has_tools=bool(chat.tools)):
            return Prompt(body, request, chat=chat)
        open_parser = functools.partial(
            TurnParser,
            syntax,
            text,
            chat.tools or (),
            takes_bare_calls=not grammar,
            max_calls=None if body.parallel_tool_calls else 1,
        )
        return Prompt(body, request, chat=chat, open_parser=open_parser)

    def _read_chat(self, body: ChatCompletionRequest, stored: list[dict[str, Any]]) -> Chat:
        template = self.tokenizer.template
        tools = [
            tool.model_dump(exclude_unset=True) for tool in body.tools if body.tool_choice != "none"
        ]
        with as_error_in("chat_template_kwargs"):
            variables = template.check_variables(body.chat_template_kwargs)
        if body.reasoning_effort:
            if "reasoning_effort" not in template.source:
                raise ApiError(
                    400,
                    "this model's chat template has no `reasoning_effort`. Remove it.",
                    param="reasoning_effort",
                )
            variables = {"reasoning_effort": body.reasoning_effort} | variables
        with as_error_in("messages"):
            # OpenAI treats a message without content as an empty message.
            messages = read_messages(
                [each | {"content": each.get("content") or ""} for each in stored]
            )
            return Chat(list(map(self._fit_message, messages)), read_tools(tools), variables)

    def _fit_message(self, message: Message) -> Message:
        if message["role"] == "tool":  # a tool's output must not be able to end its turn
            return message | {"content": self.tokenizer.as_plain_text(message["content"])}
        key = self.tokenizer.turn_syntax.format.reasoning_key
        # gpt-oss's template has one place for what precedes a call, which the content takes.
        if "reasoning_content" in message and not (message["content"] and "tool_calls" in message):
            return message | {key: message["reasoning_content"]}
        return message

    def _open_image_reader(self) -> RequestImageReader:
        if self.tokenizer.image_refusal:
            raise InputError(
                "a message has an image, but this model is served for text only. Remove it."
            )
        if not self._options:
            raise InputError("a message has an image, but agents are trained on text. Remove it.")
        if not self._options.max_images:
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
        """Agent libraries recognise this error by the words "maximum context length"."""
        return ApiError(
            400,
            f"{found}, but this model's maximum context length is {self._max_context:,} tokens. "
            f"{self._context_remedy}",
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
            "min_p": body.min_p,
        }
        sampling = {
            "seed": self._choose_seed(body, ids),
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
            "grammar": "",
            "bias": list(body.logit_bias.items()),
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "repetition_penalty": body.repetition_penalty,
            "top_logprobs": top_logprobs,
            "scores_prompt": False,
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


def fill_in(body: Body, defaults: dict[str, Any]) -> Body:
    """Returns the body with `defaults` for the fields that its sender has left out. Its
    `model_fields_set` stays that of the sender.
    """
    missing = {key: value for key, value in defaults.items() if key not in body.model_fields_set}
    filled = body.model_copy(update=missing)
    filled.model_fields_set.difference_update(missing)
    return filled
