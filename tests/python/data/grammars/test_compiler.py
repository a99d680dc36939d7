"""Compiling the format of a completion, and refusing one that is too large or too hard."""

import gc
import json

import llguidance
import psutil
import pytest

import chats
from rollmesh.data.grammars.compiler import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    GrammarCompiler,
    OutputFormat,
)
from rollmesh.distributed.worker_tokenizer import open_grammar_tokenizer
from rollmesh.errors import InputError

TREE = {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    theirs = chats.make_tokenizer("byte-level", chats.FAMILIES["qwen2.5"].template)
    return chats.open_tokenizer(tmp_path_factory.mktemp("model"), theirs)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


def matches(tokenizer, grammar, text):
    theirs = open_grammar_tokenizer(tokenizer.to_json(), tokenizer.vocabulary, tokenizer.end_ids)
    matcher = llguidance.LLMatcher(theirs, grammar, log_level=0)
    return matcher.consume_tokens(tokenizer.encode_continuation(text)) and matcher.is_accepting()


def nest(depth):
    return {"items": nest(depth - 1)} if depth > 1 else {"type": "array"}


@pytest.mark.parametrize(
    ("kind", "source", "valid", "invalid"),
    [
        ("json_schema", TREE, ["[1, [2,[]]]"], ["[1,\n2]", "[ 1]", "[1", '["a"]']),
        ("json_schema", {"type": "object"}, ['{"é": null}', '{"a":1}'], ["[]", "{} "]),
        ("json_schema", {"type": "array", "maxItems": 10**9}, ["[1, 2]"], ["1"]),
        ("regex", r"\d{2}/\w+", ["12/a_b"], ["12/", "x12/a", "12/é"]),
        ("regex", "^yes$|^no$", ["yes", "no"], ["yesno", ""]),
        ("regex", "a\n(木🌳)?", ["a\n", "a\n木🌳"], ["a"]),
        ("regex", "a*", ["", "aa"], ["b"]),
        ("regex", "(?s:.*)", ["<b>\n"], ["<open>"]),
        ("grammar", 'start: "(" start* ")"', ["(()())"], ["(()"]),
        ("grammar", 'root ::= "(" root* ")"', ["(()())"], ["(()"]),
        ("grammar", 'start: head "7"\nhead[lazy]: /.*;/', ["a;7"], ["a;b;7"]),
    ],
)
def test_a_format_allows_exactly_its_texts(tokenizer, compiler, kind, source, valid, invalid):
    grammar = compiler.for_text(OutputFormat(kind, source))
    assert [text for text in valid + invalid if matches(tokenizer, grammar, text)] == valid


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "a" * (MAX_CHARACTERS + 1), "over 131,072 characters"),
        ("json_schema", {"enum": [0] * MAX_CHARACTERS}, "over 131,072 characters"),
        ("json_schema", nest(MAX_DEPTH + 1), "over 64 levels"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"$ref": "other.json"}, "other.json"),
        ("json_schema", {"$ref": "#"}, "no text matches it"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", "\ud800", "escape pair"),
        ("regex", "(" * 60_000 + ")" * 60_000, "nested"),
        ("grammar", "start: " + "(" * 60_000 + '"a"' + ")" * 60_000, "nested"),
        ("grammar", "root ::= " + "(" * 60_000 + '"a"' + ")" * 60_000, "recursion"),
        ("grammar", "start: lost", "lost"),
        ("grammar", "", "cannot be enforced"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_format_that_cannot_be_enforced_is_refused(compiler, kind, source, message):
    with pytest.raises(InputError, match=message):
        compiler.for_text(OutputFormat(kind, source))


def test_the_deepest_schema_is_allowed_for_a_text_and_for_a_turn(tokenizer, compiler):
    answer = OutputFormat("json_schema", nest(MAX_DEPTH))
    for grammar in (compiler.for_text(answer), compiler.for_turn("", answer, None)):
        assert matches(tokenizer, grammar, json.dumps([[[]]]))


CHAINED_RULES = "".join(f"r{at}: r{at + 1}\n" for at in range(9000))
CHAINED_SCHEMAS = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(4000)}


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("grammar", f'start: r0\n{CHAINED_RULES}r9000: "a"', "too long a chain"),
        ("json_schema", {"$ref": "#/$defs/0", "$defs": CHAINED_SCHEMAS | {"4000": {}}}, "chain"),
        ("json_schema", {"patternProperties": {f"^a{at}$": {} for at in range(9000)}}, "over 2 s"),
    ],
    ids=["rules", "references", "patterns"],
)
def test_a_format_that_crashes_or_stalls_llguidance_is_refused(
    tokenizer, compiler, kind, source, message
):
    with pytest.raises(InputError, match=message):
        compiler.for_text(OutputFormat(kind, source))
    assert matches(tokenizer, compiler.for_text(OutputFormat("regex", message)), message)


def test_a_compiler_has_one_process_which_ends_with_it(tokenizer):
    before = set(psutil.Process().children())
    compiler = GrammarCompiler(tokenizer)
    for pattern in "ab":
        compiler.for_text(OutputFormat("regex", pattern))
    (child,) = set(psutil.Process().children()) - before
    del compiler
    gc.collect()
    assert not child.is_running()
