"""Defines the request of `/v1/responses`, and translates it into a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollmesh.data.chat.messages import Message, Messages
from rollmesh.serving.errors import ApiError, RequestBody, parse_body
from rollmesh.serving.text.protocol import (
    ChatCompletionRequest,
    FunctionDefinition,
    Items,
    JsonSchema,
    PlainFormat,
    TemplateVariables,
)

# These fields have the same name and meaning in a chat, which checks their values.
_SHARED = {
    "model", "temperature", "top_p", "stream", "parallel_tool_calls", "user", "safety_identifier",
    "prompt_cache_key", "top_k", "min_p", "seed", "cache_salt", "chat_template_kwargs",
}  # fmt: skip


class FunctionTool(FunctionDefinition):
    type: Literal["function"]


class NamedFunction(RequestBody):
    type: Literal["function"]
    name: str


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(RequestBody):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(RequestBody):
    effort: str | None = None
    summary: Any = None  # ignored: the reasoning is returned whole


class ResponsesRequest(RequestBody):
    input: str | Items[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    model: str | None = None
    temperature: float = 1
    top_p: float = 1
    stream: bool = False
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    cache_salt: Any = None
    chat_template_kwargs: TemplateVariables = {}
    # These fields are accepted only with values that ask for nothing.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    include: Items[Literal["reasoning.encrypted_content"]] = []
    # These fields are accepted and ignored.
    metadata: Any = None
    service_tier: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None  # it limits only OpenAI's built-in tools
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    def read_input(self) -> Messages:
        """Returns `input` as messages. The items of one answer become one message."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        messages: Messages = []
        previous = ""  # the type of the previous item, if that was the assistant's
        for at, item in enumerate(self.input):
            kind = item.get("type") or "message"
            try:
                message = _read_item(kind, item)
                is_answer = message["role"] == "assistant"
                if is_answer and previous and (kind == "function_call" or kind != previous):
                    _merge(messages[-1], message)
                else:
                    messages.append(message)
            except (KeyError, TypeError) as error:
                fault = f"lacks {error}" if isinstance(error, KeyError) else "is malformed"
                raise ApiError(400, f"`input.{at}` {fault}.", param=f"input.{at}") from None
            previous = kind if is_answer else ""
        return messages

    def as_chat(self, conversation: Messages) -> ChatCompletionRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice, answer = self.tool_choice, self.text.format
        fields = self.model_dump(include=_SHARED, exclude_unset=True) | {
            "messages": system + conversation,
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [{"type": "function", "function": _untyped(each)} for each in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": _untyped(choice)},
            "response_format": {"type": answer.type, "json_schema": _untyped(answer)}
            if isinstance(answer, SchemaFormat)
            else answer,
        }
        return parse_body(ChatCompletionRequest, fields)


def _untyped(body: RequestBody) -> dict[str, Any]:
    return body.model_dump(exclude={"type"}, exclude_unset=True, by_alias=True)


def _read_item(kind: object, item: dict[str, Any]) -> Message:
    match kind:
        case "message":
            content = item["content"]
            if item["role"] == "assistant" and not isinstance(content, str):
                content = "".join(
                    part["refusal" if "refusal" in part else "text"] for part in content
                )
            return {"role": item["role"], "content": content}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            thought = "".join(part["text"] for part in parts)
            return {"role": "assistant", "content": "", "reasoning_content": thought}
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    raise ApiError(
        400,
        f"`input` has an item of the type `{str(kind)[:80]}`. Send messages, reasoning, function "
        "calls and their outputs.",
        param="input",
    )


def _merge(answer: Message, more: Message) -> None:
    for key, value in more.items():
        if key != "role":
            answer[key] = answer[key] + value if key in answer else value
