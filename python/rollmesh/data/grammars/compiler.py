"""Builds and checks the grammar of a completion, or of a chat's turn with reasoning and calls."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rollmesh.data.grammars.arguments import ArgumentGrammar
from rollmesh.data.grammars.lark import LarkWriter, any_of, write_regex
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.distributed.worker_tokenizer import open_grammar_tokenizer
from rollmesh.errors import InputError

MAX_CHARACTERS = 2**17
MAX_DEPTH = 64
_CHECKED_GRAMMARS = 256


class OutputFormat(NamedTuple):
    """What an answer must match: a JSON schema, a regular expression, or a Lark or GBNF grammar."""

    kind: Literal["json_schema", "regex", "grammar"]
    source: Any


@dataclasses.dataclass(frozen=True)
class CallRules:
    """The calls that a turn may make."""

    functions: Sequence[dict[str, Any]]
    is_required: bool
    is_parallel: bool


class GrammarCompiler:
    """Returns grammars as `core.SamplingParams` takes them, or raises an InputError."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._check = functools.lru_cache(_CHECKED_GRAMMARS)(self._validate)

    def for_text(self, answer: OutputFormat) -> str:
        _check_size(answer.source)
        writer = LarkWriter({})
        return self._finish(writer, _write_answer(writer, answer), answer)

    def for_turn(self, prompt: str, answer: OutputFormat | None, calls: CallRules | None) -> str:
        """The turn that follows `prompt` may begin with reasoning, if the model has that."""
        _check_size([answer and answer.source, calls and calls.functions])
        syntax, writer = self._tokenizer.turn_syntax, LarkWriter(self._special_ids)
        turn_format = syntax.format
        if calls and not syntax.knows_layout:
            raise InputError(
                "calls cannot be enforced in this model's format. Set `tool_choice` to auto, and "
                "remove `strict`."
            )
        heading = writer.literal(turn_format.before_answer)
        try:
            choices = [f"{heading} {_write_answer(writer, answer)}"] if answer else []
            if calls:
                choices = self._add_calls(writer, calls, choices)
        except (AttributeError, RecursionError, TypeError):
            raise InputError("a tool's `parameters` is no valid JSON schema. Correct it.") from None
        opening, closing = turn_format.reasoning
        after = writer.literal(turn_format.after_reasoning) or r"/\n{0,2}/"
        reasoning = f"{writer.text_until(closing)} {after}"
        if not syntax.is_in_reasoning(prompt):
            may_reason = syntax.has_reasoning and not prompt.rstrip().endswith(closing)
            reasoning = rf"(/\n?/ {writer.literal(opening)} {reasoning})?" if may_reason else ""
            if turn_format.header_pattern:
                reasoning = reasoning.replace(r"/\n?/ ", "")
        return self._finish(writer, f"{reasoning} {any_of(choices)}", answer)

    def _add_calls(self, writer: LarkWriter, calls: CallRules, answers: list[str]) -> list[str]:
        """Returns the turn's alternatives, given that of its answer if that has a format."""
        turn_format = self._tokenizer.turn_syntax.format
        layout = turn_format.layout
        call = writer.rule(
            " | ".join(
                f"{writer.literal(layout.before_name + function['name'] + layout.after_name)} "
                f"{ArgumentGrammar(writer, function).write(turn_format)} "
                f"{writer.literal(layout.closing)}"
                for function in calls.functions
            )
        )
        rest = call  # all that follows the first opening
        if calls.is_parallel and layout.separator is not None:
            between = layout.separator + ("" if layout.list_closing else layout.opening)
            rest += f" ({writer.literal(between)} {call})*"
        rest = writer.rule(f"{rest} {writer.literal(layout.list_closing or '')}")
        only_calls = f"{writer.literal(layout.opening)} {rest}"
        if calls.is_required:
            return [only_calls]
        if answers:
            return [only_calls, *answers]
        prose = writer.text_without(layout.opening)
        if turn_format.before_answer:
            return [only_calls, f"{writer.literal(turn_format.before_answer)} {prose}"]
        return [f"{writer.text_until(layout.opening)} {rest}", prose]

    def _finish(self, writer: LarkWriter, start: str, answer: OutputFormat | None) -> str:
        from llguidance.gbnf_to_lark import any_to_lark

        grammars = [{"lark_grammar": writer.write(start)}]
        if answer and answer.kind == "grammar":
            try:
                grammars.append({"name": "answer", "lark_grammar": any_to_lark(answer.source)})
            except Exception as error:  # the converter raises plain exceptions
                raise _refuse(str(error)) from None
        grammar = json.dumps({"grammars": grammars})
        if fault := self._check(grammar):
            raise _refuse(fault)
        return grammar

    def _validate(self, grammar: str) -> str:
        import llguidance

        matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        return matcher.get_error()

    @functools.cached_property
    def _grammar_tokenizer(self) -> Any:
        tokenizer = self._tokenizer
        if not tokenizer.end_ids:
            raise InputError("structured output needs an end token. Set `eos_token`.")
        return open_grammar_tokenizer(tokenizer.to_json(), tokenizer.vocabulary, tokenizer.end_ids)

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens.items()
        return {text: id_ for id_, text in added if self._grammar_tokenizer.is_special_token(id_)}


def _write_answer(writer: LarkWriter, answer: OutputFormat) -> str:
    if answer.kind == "json_schema":
        return writer.json(answer.source)
    return writer.terminal(write_regex(answer.source)) if answer.kind == "regex" else "@answer"


def _refuse(fault: str) -> InputError:
    lines = " ".join(line.strip() for line in fault.strip().splitlines()[:1])
    return InputError(f"the output's format cannot be enforced ({lines[:300]}). Simplify it.")


def _check_size(source: object) -> None:
    """Counts the characters of all strings and keys, and one for any other value."""
    size, level = 0, [source]
    for _ in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            size += max(1, len(value)) if isinstance(value, str | list | dict) else 1
            if size > MAX_CHARACTERS:
                raise InputError(
                    f"the output's format has over {MAX_CHARACTERS:,} characters. Shorten it."
                )
            if isinstance(value, list | dict):
                inner += [*value, *value.values()] if isinstance(value, dict) else value
        if not (level := inner):
            return
    raise InputError(f"the output's format is nested over {MAX_DEPTH} levels deep. Flatten it.")
