"""The grammar of a turn allows what chat templates write, and only calls that parse as valid."""

import functools
import gc
import json
import random
import re

import jsonschema
import llguidance
import numpy as np
import pytest

from rollmesh.data.grammars.compiler import CallRules, GrammarCompiler, OutputFormat
from rollmesh.distributed.worker_tokenizer import open_grammar_tokenizer
from rollmesh.errors import InputError


def describe_object(required, **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def make_function(name, parameters, *, strict=True):
    return {"name": name, "description": name, "parameters": parameters, "strict": strict}


STRING = {"type": "string"}
NODE = describe_object(
    ["id"],
    id={"type": "integer", "minimum": 0},
    kids={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
)
PLAN = describe_object(
    ["code", "flag", "text", "tree"],
    code={"type": "string", "pattern": r"^\d{2,4}\$"},
    flag={"type": "boolean"},
    level={"enum": [1, 12, "top", None, {"k": ["v"]}]},
    limit={"anyOf": [{"type": "number"}, {"type": "null"}]},
    Note={"type": "string", "minLength": 1, "maxLength": 5},
    tags={"type": "array", "items": STRING, "minItems": 1, "maxItems": 3},
    text=STRING,
    tree={"$ref": "#/$defs/node"},
    twin={"$ref": "#/properties/tags"},
    **{"with-any": {"type": "object"}},
) | {"$defs": {"node": NODE}}
FUNCTIONS = [make_function("plan", PLAN), make_function("plan_b", describe_object([]))]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
# The prompt shows a simpler tool, since some templates cannot write every schema.
SHOWN = TOOLS[1:]
ARGUMENTS = {
    "code": "007$ each",
    "flag": False,
    "level": {"k": ["v"]},
    "limit": None,
    "Note": "é🌳",
    "tags": ["", "12"],
    "text": 'a "b" {c}\n<d>\n',
    "tree": {"id": 1, "kids": [{"id": 2, "kids": [{"id": 3}]}]},
    "twin": ["x"],
    "with-any": {"a": [1.5, {"b": None}]},
}
CALLS = [("plan", ARGUMENTS), ("plan_b", {})]
FEWEST = [("plan", {"code": "12$", "flag": True, "text": "", "tree": {"id": 0}})]
PERSON = describe_object(["name", "nation"], name=STRING, nation={"enum": ["a", "b"]})
ANSWER = OutputFormat("json_schema", PERSON)
# A walk by chance alone would never spell these.
TAGS = ["\n</parameter>\n", "</think>", "</arg_value>", '{"name":', "<tool_call>"]


@functools.cache
def open_compiler(family):
    tokenizer = family.tokenizer
    theirs = open_grammar_tokenizer(tokenizer.to_json(), tokenizer.vocabulary, tokenizer.end_ids)
    return GrammarCompiler(tokenizer), theirs


@pytest.fixture(scope="module", autouse=True)
def _end_the_compilers_processes():
    yield
    open_compiler.cache_clear()
    gc.collect()


def open_matcher(family, prompt, answer, calls):
    compiler, tokenizer = open_compiler(family)
    return llguidance.LLMatcher(tokenizer, compiler.for_turn(prompt, answer, calls), log_level=0)


def allows(family, rules, answer=None, *, reasons=True, **turn):
    reasoning = "I {think} so.\nYes." * (reasons and family.has_reasoning)
    prompt, written = family.render(SHOWN, reasoning=reasoning, **turn)
    if family.name == "mistral_7b_v0_3" and answer:
        written = written.removeprefix(" ")  # an answer has nothing beside its format
    matcher = open_matcher(family, prompt, answer, rules)
    return matcher.consume_tokens(family.encode(written)) and matcher.is_accepting()


@functools.cache
def weigh_tokens(tokenizer):
    """Makes the tokens that close something likelier, so that a walk ends."""
    texts = [tokenizer.decode([each], with_special=True) for each in range(tokenizer.vocabulary)]
    weights = np.array([20.0 if text in tuple('"]},:$') else 1.0 for text in texts])
    weights[list(tokenizer.special_tokens)] = 40
    weights[tokenizer.end_ids] = 10
    return weights


def walk(family, matcher, seed):
    """Samples a turn from the grammar's masks."""
    tokenizer, draw = family.tokenizer, random.Random(seed)
    weights, tags = weigh_tokens(tokenizer), list(map(family.encode, TAGS))
    matcher, ids = matcher.deep_copy(), []
    while len(ids) < 5000:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
        chosen = draw.choices(allowed.tolist(), weights[allowed].tolist())
        if chosen[0] in tokenizer.end_ids:
            assert not matcher.is_error(), matcher.get_error()
            return ids
        if draw.random() < 0.2 and matcher.validate_tokens(tag := draw.choice(tags)) == len(tag):
            chosen = tag
        assert matcher.consume_tokens(chosen), matcher.get_error()
        ids += chosen
    raise AssertionError(f"the walk has not ended: {tokenizer.decode_turn(ids)!r}")


def check_allowed_turns(family):
    calls = CALLS if family.has_several_calls else CALLS[:1]
    required, auto = CallRules(FUNCTIONS, True, True), CallRules(FUNCTIONS, False, True)
    person = json.dumps({"name": "Ann", "nation": "a"})
    for rules, answer in ((required, None), (auto, None), (auto, ANSWER)):
        assert allows(family, rules, answer, calls=calls)
        assert allows(family, rules, answer, calls=FEWEST)
        assert not allows(family, rules, answer, calls=[("other", {})])
        for key, value in (("code", "7$"), ("Note", "too long"), ("tags", []), ("extra", 1)):
            assert not allows(family, rules, answer, calls=[("plan", ARGUMENTS | {key: value})])
    assert allows(family, auto, text="Any {text} <b>")
    assert not allows(family, required, text="Any text")
    for rules in (auto, None):
        assert allows(family, rules, ANSWER, text=person)
        assert not allows(family, rules, ANSWER, text=person.replace('"a"', '"c"'))
    named = CallRules(FUNCTIONS[1:], True, False)
    assert allows(family, named, calls=CALLS[1:])
    assert not allows(family, named, calls=CALLS[:1])
    if family.has_several_calls:
        assert not allows(family, named, calls=CALLS[1:] * 2)
    # Gemma's template writes a turn's text after the tools' replies.
    if family.has_text_with_calls and "gemma" not in family.name:
        assert allows(family, auto, text="So {far}", calls=calls)
    if not family.needs_reasoning:
        assert allows(family, required, reasons=False, calls=calls)


def check_walks(family, seeds=6):
    prompt, _ = family.render(SHOWN, "Hi", "Hm." * family.has_reasoning)
    schemas = {each["name"]: each["parameters"] for each in FUNCTIONS}
    for functions, is_required, is_parallel, answer in (
        (FUNCTIONS, True, True, None),
        (FUNCTIONS[:1], True, False, None),
        (FUNCTIONS, False, True, None),
        (FUNCTIONS, False, False, ANSWER),
    ):
        rules = CallRules(functions, is_required, is_parallel)
        matcher = open_matcher(family, prompt, answer, rules)
        for seed in range(seeds):
            turn = family.parse(prompt, walk(family, matcher, seed), TOOLS, takes_bare_calls=False)
            for name, arguments in turn.calls:
                jsonschema.validate(json.loads(arguments), schemas[name])
            assert is_parallel or len(turn.calls) <= 1
            assert "plan" not in turn.text
            if is_required or (answer and turn.calls):
                assert turn.calls
                assert not turn.text
            elif answer:
                jsonschema.validate(json.loads(turn.text), PERSON)


def test_the_turns_that_a_template_writes_are_allowed_if_they_are_valid(family):
    check_allowed_turns(family)


def test_any_turn_that_the_grammar_allows_has_valid_calls(family):
    check_walks(family)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_markers_may_be_ordinary_text(open_family, name):
    family = open_family(name, has_special_markers=False)
    check_allowed_turns(family)
    check_walks(family)


@pytest.mark.parametrize(
    "answer",
    [
        OutputFormat("regex", r"(\d+/)?"),
        OutputFormat("grammar", 'start: (NUMBER "/")?\nNUMBER: /[0-9]+/'),
        OutputFormat("grammar", 'root ::= ([0-9]+ "/")?'),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_an_answer_that_may_be_empty_follows_the_reasoning(open_family, name, answer):
    family = open_family(name)
    assert allows(family, None, answer, text="12/")
    assert allows(family, None, answer, text="")
    assert not allows(family, None, answer, text="12")


def test_gpt_oss_may_name_the_tool_after_the_channel(open_family):
    family = open_family("gptoss")
    matcher = open_matcher(family, "", None, CallRules(FUNCTIONS, True, False))
    written = "<|channel|>commentary to=functions.plan_b <|constrain|>json<|message|>{}"
    assert matcher.consume_tokens(family.encode(written))
    assert matcher.is_accepting()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4"])
def test_parameters_may_be_a_reference_or_missing(open_family, name):
    referring = make_function("plan", {"$ref": "#/$defs/node", "$defs": {"node": NODE}})
    rules = CallRules([referring, make_function("plan_b", None)], True, True)
    assert allows(open_family(name), rules, calls=[("plan", {"id": 1}), ("plan_b", {})])
    assert not allows(open_family(name), rules, calls=[("plan", {})])
    assert not allows(open_family(name), rules, calls=[("plan_b", {"id": 1})])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qwen3", {"type": "array", "uniqueItems": True}),
        ("gemma4", {"type": "array", "uniqueItems": True}),
        ("glm4_7", {"type": "string", "format": "date"}),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_is_not_enforced(open_family, name, value):
    family, parameters = open_family(name), describe_object([], a=value)
    lenient = CallRules([make_function("f", parameters, strict=False)], True, True)
    assert allows(family, lenient, calls=[("f", {})])
    with pytest.raises(InputError, match=r"uniqueItems|`format`"):
        open_matcher(family, "", None, CallRules([make_function("f", parameters)], True, True))


def double(reference):
    return {"anyOf": [{"$ref": reference}, {"$ref": reference}]}


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_unions_of_references_do_not_multiply(open_family, name):
    definitions = {str(at): double(f"#/$defs/{at + 1}") for at in range(60)} | {"60": STRING}
    parameters = describe_object(["a"], a=double("#/$defs/0")) | {"$defs": definitions}
    rules = CallRules([make_function("f", parameters)], True, True)
    assert allows(open_family(name), rules, calls=[("f", {"a": "b"})])


WIDE = {str(at): {"$ref": "#/$defs/wide"} for at in range(1000)}


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ('a"b', {}, "Give it a name of letters"),
        ("f", describe_object([], **{"a>b": STRING}), "has the key 'a>b'"),
        ("f", describe_object([], a={"$ref": "#/$defs/lost"}), "`$ref` that cannot be followed"),
        ("f", describe_object([], a={"enum": []}), "a value that nothing matches"),
        ("f", {"properties": ["a"]}, "no valid JSON schema"),
        ("f", {"properties": WIDE, "$defs": {"wide": {"enum": [*range(9000)]}}}, "expands to over"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_refused(open_family, name, parameters, message):
    rules = CallRules([make_function(name, parameters)], True, True)
    with pytest.raises(InputError, match=re.escape(message)):
        open_matcher(open_family("qwen3_coder"), "", None, rules)
