"""Defines the request of `/v1/messages`, and translates it into a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollmesh.data.chat.messages import Message, Messages
from rollmesh.serving.errors import ApiError, RequestBody, parse_body
from rollmesh.serving.text.protocol import ChatCompletionRequest, Items, TemplateVariables

Blocks = Items[dict[str, Any]]
# These fields have the same name and meaning in a chat, which checks their values.
_SHARED = {
    "model", "max_tokens", "temperature", "top_p", "top_k", "stream", "min_p", "seed", "cache_salt",
}  # fmt: skip
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class InputMessage(RequestBody):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks


class Tool(RequestBody):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    cache_control: Any = None  # ignored: every prefix is cached
    eager_input_streaming: Any = None  # ignored: arguments always stream


class ToolChoice(RequestBody):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestBody):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Any = None  # ignored: it is only a hint
    display: Any = None  # ignored: the reasoning is returned whole


class SchemaFormat(RequestBody):
    type: Literal["json_schema"]
    json_schema: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(RequestBody):
    format: SchemaFormat | None = None
    effort: str | None = None


class MessagesRequest(RequestBody):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)]
    system: str | Blocks = ""
    stop_sequences: Any = None
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: dict[str, Any] = {}
    model: str | None = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stream: bool = False
    min_p: Any = None
    seed: Any = None
    cache_salt: Any = None
    chat_template_kwargs: TemplateVariables = {}
    # These fields are accepted and ignored.
    service_tier: Any = None
    cache_control: Any = None

    def as_chat(self) -> ChatCompletionRequest:
        system = [InputMessage(role="system", content=self.system)] if self.system else []
        messages: Messages = []
        for at, message in enumerate([*system, *self.messages], -len(system)):
            place = f"messages.{at}" if at >= 0 else "system"
            try:
                messages += _read_message(message)
            except (KeyError, TypeError) as error:
                fault = f"lacks {error}" if isinstance(error, KeyError) else "is malformed"
                raise ApiError(400, f"a block of `{place}` {fault}.", param=place) from None
        choice, answer = self.tool_choice, self.output_config.format
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        fields = self.model_dump(include=_SHARED, exclude_unset=True) | {
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant",
            "stop": self.stop_sequences,
            "user": self.metadata.get("user_id"),
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
            "reasoning_effort": self.output_config.effort,
            "tools": list(map(_read_tool, self.tools)),
            "tool_choice": _TOOL_CHOICES.get(choice.type)
            or {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": answer
            and {"type": "json_schema", "json_schema": {"schema": answer.json_schema}},
        }
        return parse_body(ChatCompletionRequest, fields)


class TokenCountRequest(MessagesRequest):
    max_tokens: Literal[1] = 1


def _read_tool(tool: Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": function}


def _read_message(message: InputMessage) -> Messages:
    """Each result of a tool becomes a message of its own, before the rest."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: Messages = []
    parts: list[dict[str, Any]] = []
    rest: Message = {"role": message.role, "content": parts}
    for block in message.content:
        match block["type"]:
            case "tool_result":
                given = block.get("content") or ""
                content = given if isinstance(given, str) else list(map(_read_part, given))
                results.append(
                    {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
                )
            case "tool_use":
                function = {"name": block["name"], "arguments": block["input"]}
                call = {"id": block["id"], "type": "function", "function": function}
                rest.setdefault("tool_calls", []).append(call)
            case "thinking":
                rest["reasoning_content"] = rest.get("reasoning_content", "") + block["thinking"]
            case _:
                parts.append(_read_part(block))
    return results if results and not parts else [*results, rest]


def _read_part(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] != "image":
        raise ApiError(
            400,
            f"a block has the type `{str(block['type'])[:80]}`, which is not supported. Remove it.",
            param="messages",
        )
    source = block["source"]
    is_inline = source["type"] == "base64"
    url = f"data:{source['media_type']};base64,{source['data']}" if is_inline else source["url"]
    return {"type": "image_url", "image_url": {"url": url}}
