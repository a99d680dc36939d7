"""Builds and checks the grammar of a completion, or of a chat's turn with reasoning and calls."""

import functools
from typing import Any, Literal, NamedTuple

from rollmesh.data.grammars.calls import CallGrammar
from rollmesh.data.grammars.calls import CallRules as CallRules
from rollmesh.data.grammars.lark import LarkWriter, any_of, write_regex
from rollmesh.data.grammars.trial import GrammarError, TrialCompiler
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

MAX_CHARACTERS = 2**17
MAX_DEPTH = 64
_CHECKED_GRAMMARS = 256


class OutputFormat(NamedTuple):
    """What an answer must match: a JSON schema, a regular expression, or a Lark or GBNF grammar."""

    kind: Literal["json_schema", "regex", "grammar"]
    source: Any


class GrammarCompiler:
    """Returns grammars as `core.SamplingParams` takes them, or raises an InputError."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compile = functools.lru_cache(_CHECKED_GRAMMARS)(self._try_grammar)

    def for_text(self, answer: OutputFormat) -> str:
        _check_size([answer.source])
        writer = LarkWriter({})
        return self._finish(writer, _write_answer(writer, answer), answer)

    def for_turn(self, prompt: str, answer: OutputFormat | None, calls: CallRules | None) -> str:
        """The turn that follows `prompt` may begin with reasoning, if the model has that."""
        functions = calls.functions if calls else ()
        sources = [each.get(key) for each in functions for key in ("name", "parameters")]
        _check_size([answer.source, *sources] if answer else sources)
        syntax = self._tokenizer.turn_syntax
        if calls and syntax.own_template:
            raise InputError(
                "calls cannot be enforced in this model's format. Set `tool_choice` to auto, and "
                "remove `strict`."
            )
        added = self._tokenizer.added_tokens
        writer = LarkWriter({added[id_]: id_ for id_ in self._trial.special_ids})
        heading = writer.literal(syntax.format.before_answer)
        choices = [f"{heading} {_write_answer(writer, answer)}"] if answer else []
        if calls:
            try:
                grammar = CallGrammar(writer, syntax.format, calls)
            except (AttributeError, RecursionError, TypeError):
                raise InputError(
                    "a tool's `parameters` is no valid JSON schema, or has too long a chain of "
                    "references. Correct it."
                ) from None
            if calls.is_required:
                choices = grammar.write_only_calls()
            else:
                choices += grammar.write_only_calls() if answer else grammar.write_free_turn()
        start = f"{self._write_reasoning(writer, prompt)} {any_of(choices)}"
        return self._finish(writer, start, answer)

    def _write_reasoning(self, writer: LarkWriter, prompt: str) -> str:
        syntax = self._tokenizer.turn_syntax
        opening, closing = syntax.format.reasoning
        after = writer.literal(syntax.format.after_reasoning) or r"/\n{0,2}/"
        if syntax.is_in_reasoning(prompt):
            return f"{writer.text_until(closing)} {after}"
        if not syntax.has_reasoning or prompt.rstrip().endswith(closing):
            return after if prompt.endswith(closing) else ""
        before = "" if syntax.format.header_pattern else r"/\n?/"
        return f"({before} {writer.literal(opening)} {writer.text_until(closing)} {after})?"

    def _finish(self, writer: LarkWriter, start: str, answer: OutputFormat | None) -> str:
        own = answer.source if answer and answer.kind == "grammar" else None
        grammar, fault = self._compile(writer.write(start), own)
        if fault:
            raise InputError(f"the output's format cannot be enforced ({fault}). Simplify it.")
        return grammar

    def _try_grammar(self, lark: str, answer: str | None) -> tuple[str, str]:
        """Returns the grammar or its fault, so that the cache also keeps a refusal."""
        try:
            return self._trial.compile(lark, answer), ""
        except GrammarError as error:
            return "", _shorten(str(error))

    @functools.cached_property
    def _trial(self) -> TrialCompiler:
        tokenizer = self._tokenizer
        if not tokenizer.end_ids:
            raise InputError("structured output needs an end token. Set `eos_token`.")
        try:
            return TrialCompiler(
                tokenizer.to_json(),
                tokenizer.vocabulary,
                tokenizer.end_ids,
                [*tokenizer.added_tokens],
            )
        except GrammarError as error:
            raise InputError(
                f"llguidance cannot read this model's tokenizer ({_shorten(str(error))}). Do "
                "without structured output."
            ) from None


def _write_answer(writer: LarkWriter, answer: OutputFormat) -> str:
    if answer.kind == "json_schema":
        return writer.json(answer.source)
    return writer.terminal(write_regex(answer.source)) if answer.kind == "regex" else "@answer"


def _shorten(fault: str) -> str:
    """Returns a fault's first line. That of a regular expression ends in a line with the reason."""
    first, *others = fault.strip().splitlines()
    reasons = [line for line in others if line.startswith("error: ")]
    return " ".join([first[:240], *reasons[:1]])[:320]


def _check_size(sources: list[Any]) -> None:
    """Counts the characters of all strings and keys, and one for any other value or item."""
    size, level = 0, sources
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
