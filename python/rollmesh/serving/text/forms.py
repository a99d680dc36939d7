"""The bodies of the requests."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollmesh.serving.errors import Body

MOST_CHOICES = 128

Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Ids = list[Annotated[int, Field(strict=True)]]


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
    stop: Annotated[list[Stop], BeforeValidator(_as_list), Field(max_length=16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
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
    prompt: str | list[str] | Ids | list[Ids]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class Text(Body):
    type: Literal["text"]
    text: str


class Message(Body, extra="allow"):
    role: str
    content: str | list[Text] = ""


class PlainText(Body):
    type: Literal["text"]


class Function(Body, extra="allow"):
    name: str
    strict: Literal[False] = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Sampled):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: PlainText | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
