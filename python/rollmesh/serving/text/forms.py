"""The bodies of the requests."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from rollmesh.serving.errors import Body, check_size

MOST_CHOICES = 128

T = TypeVar("T")
# With one error, however many items are wrong.
Items = Annotated[list[T], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Ids = Items[Annotated[int, Field(strict=True)]]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Sampled(Body):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, le=2**24)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[Items[Stop], BeforeValidator(_as_list), Field(max_length=16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(check_size)
    ] = {}
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These change no answer.
    user: Any = None
    metadata: Any = None
    store: Literal[False] = False
    prompt_cache_key: Any = None
    safety_identifier: Any = None


class Completion(Sampled):
    prompt: str | Items[str] | Ids | Items[Ids]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class Text(Body):
    type: Literal["text"]
    text: str


class Message(Body, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Text] = ""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and "tool_calls" not in (self.model_extra or {}):
            raise ValueError("a message needs `content`")
        return self


class PlainText(Body):
    type: Literal["text"]


class Function(Body, extra="allow"):
    name: str
    strict: Literal[False] = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Sampled):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: PlainText | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | str], BeforeValidator(check_size)] = {}
