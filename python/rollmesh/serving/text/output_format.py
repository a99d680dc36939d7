"""Finds what a request demands of its answer's form, and returns the grammar that enforces it."""

import re

from rollmesh.data.grammars.compiler import CallRules, GrammarCompiler, OutputFormat
from rollmesh.serving.errors import ApiError, as_error_in
from rollmesh.serving.text.protocol import (
    ChatCompletionRequest,
    NamedTool,
    SamplingRequest,
    SchemaFormat,
)

_ANY_OBJECT = OutputFormat("json_schema", {"type": "object"})


def find_grammar(
    compiler: GrammarCompiler, body: SamplingRequest, prompt: str, default: OutputFormat | None
) -> str:
    """Returns "" if the answer is free. `default` applies if the request names no format."""
    answer, field = _read_format(body)
    answer = answer or default
    calls = _read_call_rules(body, answer) if isinstance(body, ChatCompletionRequest) else None
    if not answer and not calls:
        return ""
    if body.ignore_eos:
        raise ApiError(400, "an answer with a format must end. Remove `ignore_eos`.", param=field)
    with as_error_in("tools" if calls and not answer else field):
        if isinstance(body, ChatCompletionRequest) or not answer:
            return compiler.for_turn(prompt, answer, calls)
        return compiler.for_text(answer)


def _read_format(body: SamplingRequest) -> tuple[OutputFormat | None, str]:
    """Returns the format, and the name of the field that gives it."""
    given, own = body.response_format, body.structured_outputs
    formats = []
    if isinstance(given, SchemaFormat):
        formats.append(OutputFormat("json_schema", given.json_schema.json_schema))
    elif given and given.type == "json_object":
        formats.append(_ANY_OBJECT)
    field = "response_format" if formats else "structured_outputs"
    if own.json_schema is not None:
        formats.append(OutputFormat("json_schema", own.json_schema))
    if own.json_object:
        formats.append(_ANY_OBJECT)
    if own.regex is not None:
        formats.append(OutputFormat("regex", own.regex))
    if own.choice is not None:
        escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each) for each in own.choice)
        formats.append(OutputFormat("regex", "|".join(escaped)))
    if own.grammar is not None:
        formats.append(OutputFormat("grammar", own.grammar))
    if len(formats) > 1:
        raise ApiError(400, "the request gives several formats. Keep one.", param=field)
    return next(iter(formats), None), field


def _read_call_rules(body: ChatCompletionRequest, answer: OutputFormat | None) -> CallRules | None:
    choice = body.tool_choice
    functions = [tool.function.model_dump() for tool in body.tools if choice != "none"]
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each["name"] == choice.function.name]
    is_required = choice not in ("auto", "none")
    if is_required and not functions:
        raise ApiError(
            400, "`tool_choice` asks for a tool that `tools` lacks. Add it.", param="tool_choice"
        )
    if not functions or not (is_required or answer or any(each["strict"] for each in functions)):
        return None
    is_parallel = body.parallel_tool_calls and not isinstance(choice, NamedTool)
    return CallRules(functions, is_required, is_parallel)
