"""The ways in which model families write reasoning and tool calls in an assistant's turn."""

from dataclasses import dataclass
from typing import Literal

GEMMA_QUOTE = '<|"|>'
# Some chat templates write these in place of JSON's constants.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ArgumentTags:
    """The tags around each argument of a call. A string value is written without quotes."""

    before_key: str
    before_value: str
    after_value: str
    start_pattern: str  # matches the first two with the group `key`, with any spacing that occurs
    end_pattern: str
    after_all: str = ""  # a tag that follows the last argument, and begins the call's `closing`


@dataclass(frozen=True)
class CallLayout:
    """The text of a turn's calls, as the chat template writes it and a grammar enforces it."""

    opening: str  # tells a call from prose
    before_name: str
    after_name: str
    closing: str
    separator: str | None  # between one call's closing and the next opening; None if it has one
    is_list: bool = False  # if so, one `opening` precedes a JSON list of all calls
    before_closing_pattern: str = ""  # matches what a model may add after the arguments


@dataclass(frozen=True)
class TurnFormat:
    signs: tuple[str, ...]  # a chat template that holds all of these has the format
    layout: CallLayout
    # These enclose a call's body. Without the marker, it lasts until the next call or the end.
    open_pattern: str | None
    close_marker: str = ""
    # This matches a body up to its arguments, with the group `name`. Without it, a body is a JSON
    # object that has the name and the arguments, or a list of such objects.
    name_pattern: str | None = None
    arguments: Literal["json", "gemma"] | ArgumentTags = "json"
    has_bare_calls: bool = False  # whether such a JSON body is a call anywhere in the prose
    reasoning: tuple[str, str] = ("<think>", "</think>")
    reasoning_key: str = "reasoning_content"  # where the chat template looks for it in a message
    # These are for a format that writes a header before each part of a turn.
    header_pattern: str | None = None
    after_reasoning: str = ""
    before_answer: str = ""
    markers: tuple[str, ...] = ()  # the tokens that the patterns need and the layout lacks
    other_layouts: tuple[CallLayout, ...] = ()  # these may only follow a header


# Qwen 2.5 and 3, and the fallback for a chat template that has no known format.
JSON_IN_TAGS = TurnFormat(
    ("<tool_call>", '"arguments"'),
    CallLayout("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n"),
    "<tool_call>",
    "</tool_call>",
    has_bare_calls=True,
)
_QWEN_3_5 = TurnFormat(
    ("<tool_call>", "<function=", "<parameter="),
    CallLayout("<tool_call>", "\n<function=", ">\n", "</function>\n</tool_call>", "\n"),
    "<tool_call>",
    "</tool_call>",
    r"\s*<function=(?P<name>[^>\n]+)>",
    ArgumentTags(
        "<parameter=",
        ">\n",
        "\n</parameter>\n",
        r"<parameter=(?P<key>[^>\n]+)>\n?",
        r"\n?</parameter>",
        "</function>",
    ),
)


def _describe_glm(signs: tuple[str, ...], space: str) -> TurnFormat:
    return TurnFormat(
        signs,
        CallLayout("<tool_call>", "", space, "</tool_call>", space),
        "<tool_call>",
        "</tool_call>",
        r"\s*(?P<name>[^<\s]+)(?=[<\s]|\Z)",
        ArgumentTags(
            "<arg_key>",
            f"</arg_key>{space}<arg_value>",
            f"</arg_value>{space}",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
            "</arg_value>",
        ),
    )


_LLAMA_3 = TurnFormat(
    ("<|start_header_id|>", '"parameters"'),
    CallLayout('{"name":', ' "', '", "parameters": ', "}", None),
    None,
    has_bare_calls=True,
)
_MISTRAL_LIST = TurnFormat(
    ("[TOOL_CALLS]",),
    CallLayout(
        "[TOOL_CALLS]",
        '{"name": "',
        '", "arguments": ',
        "}",
        ", ",
        is_list=True,
        before_closing_pattern=', ?"id": "[0-9A-Za-z]{9}"',
    ),
    r"\[TOOL_CALLS\]",
    has_bare_calls=True,
)
_MISTRAL = TurnFormat(
    ("[TOOL_CALLS]", "[ARGS]"),
    CallLayout("[TOOL_CALLS]", "", "[ARGS]", "", ""),
    r"\[TOOL_CALLS\]",
    "",
    r"\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
    reasoning=("[THINK]", "[/THINK]"),
    markers=("[CALL_ID]",),
)
_GEMMA_4 = TurnFormat(
    ("<|tool_call>",),
    CallLayout("<|tool_call>", "call:", "", "<tool_call|>", ""),
    r"<\|tool_call>",
    "<tool_call|>",
    r"call:(?P<name>[^{\s]+)(?=\{)",
    "gemma",
    reasoning=("<|channel>thought\n", "<channel|>"),
    markers=(GEMMA_QUOTE,),
)
_GPT_OSS = TurnFormat(
    ("<|channel|>", "<|message|>"),
    CallLayout(
        "<|channel|>commentary to=functions.", "", " <|constrain|>json<|message|>", "", None
    ),
    r"(?:<\|channel\|>\w{1,16}|<\|start\|>assistant|\A) to=functions\.",
    "<|end|>",
    r"(?P<name>[^<\s]+)(?=[<\s]).*?<\|message\|>",
    reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
    reasoning_key="thinking",
    header_pattern=(
        r"<\|end\|>|<\|start\|>assistant"
        r"|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{1,16})?<\|message\|>"
    ),
    after_reasoning="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    # The chat template names the tool before the channel, and the model may name it after.
    other_layouts=(
        CallLayout(" to=functions.", "", "<|channel|>commentary json<|message|>", "", None),
    ),
)
# A format comes before any whose signs it also has.
_FORMATS = (
    _QWEN_3_5,
    _describe_glm(("</arg_key><arg_value>",), ""),
    _describe_glm(("<arg_key>",), "\n"),
    _MISTRAL,
    _MISTRAL_LIST,
    _GEMMA_4,
    _GPT_OSS,
    _LLAMA_3,
    JSON_IN_TAGS,
)


def find_turn_format(chat_template: str) -> TurnFormat | None:
    source = chat_template.replace('\\"', '"')  # a Jinja string may escape its quotes
    return next((each for each in _FORMATS if all(sign in source for sign in each.signs)), None)
