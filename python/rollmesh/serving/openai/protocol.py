"""The bodies of the requests.

Each of OpenAI's fields is honoured, or changes no answer, or is taken only with the values that
change none. Any other field is refused by name.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from rollmesh.serving.errors import RequestBody, check_size

MOST_CHOICES = 128

T = TypeVar("T")
# With one error, however many items are wrong.
Items = Annotated[list[T], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=256)]
Ids = Items[Annotated[int, Field(strict=True)]]


def _list_stops(value: object) -> object:
    """An empty stop string is none."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


class StreamOptions(RequestBody):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # it would only add a field of padding


class SamplingRequest(RequestBody):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, le=2**24)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[Items[Stop], BeforeValidator(_list_stops), Field(max_length=16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(check_size)
    ] = {}
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These keep one client's cached prompts from another.
    cache_salt: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None
    # These have no effect.
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None


class CompletionRequest(SamplingRequest):
    prompt: str | Items[str] | Ids | Items[Ids]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int = 1
    suffix: Literal[""] = ""

    @field_validator("best_of")
    @classmethod
    def _keeps_all_samples(cls, value: int, others: ValidationInfo) -> int:
        if value not in (1, others.data.get("n")):
            raise ValueError("choosing among samples is not supported. Remove it")
        return value


class ChatMessage(RequestBody, extra="allow"):
    """`rollmesh.data.chat.messages` reads the parts of its content, and its other fields."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any]] = ""


class PlainText(RequestBody):
    type: Literal["text"]


class FunctionDefinition(RequestBody, extra="allow"):
    name: str
    strict: Literal[False] = False


class ToolDefinition(RequestBody):
    type: Literal["function"]
    function: FunctionDefinition


class ChatCompletionRequest(SamplingRequest):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ToolDefinition] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: PlainText | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Any = None  # a hint for speed
    # The former names of `tools` and `tool_choice`.
    functions: Annotated[list[Any], Field(max_length=0)] = []
    function_call: Literal["auto", "none"] = "none"
    chat_template_kwargs: Annotated[dict[str, bool | int | str], BeforeValidator(check_size)] = {}
