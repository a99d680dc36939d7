"""Writes a grammar in llguidance's dialect of Lark, for one tokenizer."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rollmesh.errors import InputError

ANY_TEXT = "/(?s:.*)/"
# JSON is written on one line. A weak model that may add white space fills its answer with it.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# References and unions let a short schema stand for a much longer grammar.
_MAX_WRITTEN_CHARACTERS = 2**21
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.')


class LarkWriter:
    def __init__(self, special_ids: dict[str, int]) -> None:
        """`special_ids` has the tokens that llguidance matches by id, and never as text."""
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._characters = 0

    def write(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """Returns the name of a new rule, which `define` must then be given."""
        self._lines.append("")
        return f"rule_{len(self._lines) - 1}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._characters += len(name) + len(body)
        if self._characters > _MAX_WRITTEN_CHARACTERS:
            raise InputError(
                f"the output's format expands to over {_MAX_WRITTEN_CHARACTERS:,} characters. "
                "Simplify it."
            )
        self._lines[int(name.rpartition("_")[2])] = f"{name}{options}: {body}"
        return name

    def rule(self, body: str, options: str = "") -> str:
        return self.define(self.reserve(), body, options)

    def terminal(self, body: str) -> str:
        return self.define(self.reserve().upper(), body)

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if at % 2 else quote(piece)
            for at, piece in enumerate(self._special.split(text))
            if piece
        )

    def json_literal(self, text: str) -> str:
        """Matches JSON's text in the lexemes that a schema's grammar has. A longer lexeme would,
        once begun, rule out any schema that is its alternative."""
        return " ".join(map(quote, _JSON_LEXEME.findall(text)))

    def json(self, schema: dict[str, Any], *, is_lenient: bool = False) -> str:
        """With `is_lenient`, a keyword that llguidance cannot enforce is ignored."""
        given = schema.get("x-guidance")
        options = (
            JSON_OPTIONS | {"lenient": is_lenient} | (given if isinstance(given, dict) else {})
        )
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def text_without(self, marker: str, conditions: Iterable[str] = ()) -> str:
        """Returns a terminal for any text that matches all `conditions` and lacks `marker`."""
        holding = self.terminal(f"{ANY_TEXT} {quote(marker)} {ANY_TEXT}")
        return self.terminal(" & ".join([ANY_TEXT, *conditions, f"~{holding}"]))

    def text_until(self, ending: str, conditions: Iterable[str] = ()) -> str:
        """Matches any text that matches all `conditions`, and then the first `ending`."""
        text = self.text_without(ending.strip(), conditions)
        plain = self._special.split(ending)[0]
        if not plain:
            return f"{text} {self.literal(ending)}"
        # llguidance's lexer never backtracks, so the text and its ending must be one lexeme.
        lexeme = self.rule(f"{text} {quote(plain)}", "[lazy]")
        return f"{lexeme} {self.literal(ending[len(plain) :])}"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def write_regex(pattern: str) -> str:
    import llguidance

    try:
        return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"
    except UnicodeEncodeError:
        raise InputError("a pattern holds half of a \\u escape pair. Remove it.") from None
