"""Defines the request schemas of `/v1/completions` and `/v1/chat/completions`.

No field that would change the output is silently ignored. Such a field is either implemented or
accepted only with values that have no effect. An unknown field gets an error that names it.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, Json, ValidationInfo, field_validator

from rollmesh.serving.errors import RequestBody, check_size

MAX_CHOICES = 128

T = TypeVar("T")
# A list whose validation stops at the first bad item, instead of making an error for each.
Items = Annotated[list[T], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=256)]
Ids = Items[Annotated[int, Field(strict=True)]]
TemplateVariables = Annotated[dict[str, bool | int | str], BeforeValidator(check_size)]


def _list_stops(value: object) -> object:
    """Wraps a single stop string in a list, and drops empty stop strings."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


class StreamOptions(RequestBody):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # ignored: it would only add a field of padding


class PlainFormat(RequestBody):
    type: Literal["text", "json_object"]


class JsonSchema(RequestBody):
    json_schema: Annotated[dict[str, Any], Field(alias="schema")] = {}
    # These fields are ignored. The schema is always enforced, and is not shown to the model.
    name: Any = None
    description: Any = None
    strict: Any = None


class SchemaFormat(RequestBody):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class StructuredOutputs(RequestBody):
    """vLLM's ways to give an answer's format."""

    json_schema: Annotated[dict[str, Any] | Json[dict[str, Any]] | None, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class SamplingRequest(RequestBody):
    """The fields that completion and chat requests have in common."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, le=2**24)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[Items[Stop], BeforeValidator(_list_stops), Field(max_length=16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(check_size)
    ] = {}
    ignore_eos: bool = False
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Requests share prefix cache entries only if these fields are equal. See `Session.route`.
    cache_salt: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None
    # These fields are accepted and ignored.
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None


class CompletionRequest(SamplingRequest):
    prompt: str | Items[str] | Ids | Items[Ids]
    echo: bool = False
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopLogprobs | None = None
    best_of: int = 1
    suffix: Literal[""] = ""

    @field_validator("best_of")
    @classmethod
    def _keeps_all_samples(cls, value: int, others: ValidationInfo) -> int:
        if value not in (1, others.data.get("n")):
            raise ValueError("choosing among samples is not supported. Remove it")
        return value


class ChatMessage(RequestBody, extra="allow"):
    """A chat message.

    `rollmesh.data.chat.messages` validates its content parts and extra fields.
    """

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any]] = ""


class FunctionDefinition(RequestBody, extra="allow"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolDefinition(RequestBody):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(RequestBody):
    name: str


class NamedTool(RequestBody):
    type: Literal["function"]
    function: FunctionName


class ChatCompletionRequest(SamplingRequest):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Any = None  # ignored: it is only a hint for speed
    # These are OpenAI's deprecated names for `tools` and `tool_choice`. No functions may be given.
    functions: Annotated[list[Any], Field(max_length=0)] = []
    function_call: Literal["auto", "none"] = "none"
    chat_template_kwargs: TemplateVariables = {}
