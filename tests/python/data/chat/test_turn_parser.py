"""Splitting an assistant's turn into reasoning, text and tool calls, whole and streamed."""

import functools
import json
import random

import pytest
from transformers.utils.chat_parsing import ResponseParser

from rollmesh.data.chat.call_reader import CallReader, load_arguments
from rollmesh.data.chat.turn_formats import find_turn_format
from rollmesh.data.chat.turn_parser import Turn, TurnParser, TurnSyntax


def make_tool(name, properties, **more):
    described = {key: {"description": key} | value for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, **more}
    return {
        "type": "function",
        "function": {"name": name, "description": name, "parameters": parameters},
    }


STRING = {"type": "string"}
PROPERTIES = {
    "text": STRING,
    "zip-code": STRING,
    "empty": STRING,
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "tree": {"type": "object"},
}
TOOLS = [make_tool("write", PROPERTIES), make_tool("f", {})]
ARGUMENTS = {
    "text": '\n  café 木🌳 "quoted" \\n {a:1,b:None} <b>\n\nand a last line that is long enough\n',
    "zip-code": "12345",
    "empty": "",
    "count": 2**60 + 1,
    "ratio": -2.5e-07,
    "flag": True,
    "limit": None,
    "tree": {"a b": [1, "2", {"name": "f", "arguments": {}}], "é": None},
}
CALLS = [("write", ARGUMENTS), ("f", {}), ("write", {"text": "true", "flag": False})]
PROSE = 'Use {braces}, [lists], {"name": "Ann"} or a <b>.\n\nThat is all.'
REASONING = 'Maybe {"name": "f", "arguments": {}}\nwill do.'
CALL = '{"name": "f", "arguments": {"a": 1}}'


def list_calls(turn):
    return [(name, json.loads(arguments)) for name, arguments in turn.calls]


def parse(syntax, text, prompt="", tools=TOOLS, **options):
    parser = TurnParser(syntax, prompt, tools, **options)
    parser.feed(text, is_last=True)
    return parser.turn


def stream(syntax, text, sizes, prompt="", tools=TOOLS, **options):
    """Returns the turn that the deltas make up before the end, and the one after it."""
    parser, early, position = TurnParser(syntax, prompt, tools, **options), Turn(), 0
    while position < len(text):
        start, position = position, position + sizes()
        for delta in parser.feed(text[start:position], is_last=False):
            early.add(delta)
    whole = Turn(early.text, early.reasoning, list(early.calls))
    for delta in parser.feed("", is_last=True):
        whole.add(delta)
    return early, whole


def assert_streams_the_same(syntax, text, prompt="", **options):
    whole = parse(syntax, text, prompt, **options)
    for most in (1, 4, 40):
        sizes = functools.partial(random.Random(most).randint, 1, most)
        assert stream(syntax, text, sizes, prompt, **options)[1] == whole


@pytest.fixture
def open_syntax(read_template):
    return lambda name, own=None: TurnSyntax(read_template(name), own, {})


@pytest.mark.parametrize("kind", ["text", "calls", "both"])
def test_a_rendered_turn_is_parsed_back_whole_and_in_any_pieces(family, kind):
    calls = [] if kind == "text" else CALLS if family.has_several_calls else CALLS[:1]
    text = PROSE if kind == "text" or (kind == "both" and family.has_text_with_calls) else ""
    reasoning = REASONING * (family.needs_reasoning if kind == "calls" else family.has_reasoning)
    if family.name == "gemma4" and not calls:  # its template writes reasoning only before calls
        reasoning = ""
    prompt, written = family.render(TOOLS, text, reasoning, calls)
    turn = family.parse(prompt, family.encode(written), TOOLS)
    assert (turn.text.lstrip(" "), turn.reasoning, list_calls(turn)) == (text, reasoning, calls)
    assert_streams_the_same(family.tokenizer.turn_syntax, written, prompt)


def test_reasoning_text_and_a_long_argument_arrive_while_they_are_written(family):
    long = "{ word " * 12 + "CUT" + " word" * 12
    reasoning = f"First {long}" if family.has_reasoning else ""
    syntax = family.tokenizer.turn_syntax

    def stream_to_cut(**turn):
        prompt, written = family.render(TOOLS, **turn)
        return stream(syntax, written[: written.rindex("CUT")], lambda: 3, prompt)[0]

    assert stream_to_cut(reasoning=reasoning, text=long).text.count("{ word") == 12
    early = stream_to_cut(reasoning=reasoning, calls=[("write", {"text": long})])
    assert early.reasoning == reasoning
    assert early.calls[0].name == "write"
    assert early.calls[0].arguments.count("{ word") >= 9
    if reasoning and family.name != "gemma4":
        assert stream_to_cut(reasoning=reasoning, text="Done").reasoning.count("{ word") == 12


def test_a_call_that_is_cut_off_stays_text(family):
    arguments = {"count": 123, "text": "some words"}
    reasoning = "Hm." * family.has_reasoning
    prompt, written = family.render(TOOLS, reasoning=reasoning, calls=[("write", arguments)])
    for end in range(written.index("write"), len(written)):
        turn = parse(family.tokenizer.turn_syntax, written[:end], prompt)
        if turn.calls:  # only the closing marker may be missing
            assert list_calls(turn) == [("write", arguments)]
        else:
            assert written[written.index("write") : end].rstrip() in turn.text


def test_a_call_of_an_unknown_tool_stays_text_unless_it_is_asked_for(family):
    reasoning = "Hm." * family.has_reasoning
    prompt, written = family.render(TOOLS, reasoning=reasoning, calls=[("other", {"a": [1]})])
    syntax = family.tokenizer.turn_syntax
    turn = parse(syntax, written, prompt)
    assert not turn.calls
    assert "other" in turn.text
    assert_streams_the_same(syntax, written, prompt)
    turn = parse(syntax, written, prompt, takes_unknown_tools=True)
    assert list_calls(turn) == [("other", {"a": [1]})]


@pytest.mark.parametrize(
    ("name", "written", "text", "reasoning", "calls"),
    [
        ("qwen3", "Use {braces}. ", "Use {braces}. ", "", 0),
        ("qwen3", "So:\n<tool_call>\n@\n</tool_call>\n<tool_call>\n@\n</tool_call>", "So:", "", 2),
        ("qwen3", "One\n<tool_call>@</tool_call>\nTwo", "One\nTwo", "", 1),
        ("qwen3", "<think>\nhm\n</think>\n\n<tool_call>\n@\n</tool_call>", "", "hm", 1),
        ("qwen3", "<think>\nhm", "", "hm", 0),
        ("qwen3", "Write <think>hm</think>.", "Write <think>hm</think>.", "", 0),
        ("qwen3", "<tool_call>\n@", "", "", 1),
        ("qwen2_5", "@", "", "", 1),
        ("qwen2_5", "A { and [ before @ after", "A { and [ before after", "", 1),
        ("qwen2_5", "[@, @]", "", "", 2),
        ("qwen2_5", '{"name": 1 @', '{"name": 1', "", 1),
        ("qwen2_5", '{"name": "f"}', '{"name": "f"}', "", 0),
        ("qwen2_5", '{"arguments": {"a": 1}, "name": "f"}', "", "", 1),
        ("llama3_1", '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", "", 1),
        ("mistral_7b_v0_3", "[TOOL_CALLS] [@, @]", "", "", 2),
        ("mistral_7b_v0_3", "[ @]", "", "", 1),
        ("mistral_medium_3_5", "@", CALL, "", 0),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"a": 1}', "", "", 1),
        ("gptoss", "<|channel|>final<|message|>Set to=functions.f", "Set to=functions.f", "", 0),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.f <|constrain|>json<|message|>{"a": 1}',
            "Wait.",
            "",
            1,
        ),
    ],
)
def test_what_models_write_beside_their_template_is_split(
    open_syntax, name, written, text, reasoning, calls
):
    syntax, written = open_syntax(name), written.replace("@", CALL)
    message = parse(syntax, written).as_message()
    assert (message["content"], message.get("reasoning_content", "")) == (text, reasoning)
    call = {"type": "function", "function": json.loads(CALL)}
    assert message.get("tool_calls", []) == [call] * calls
    assert_streams_the_same(syntax, written)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>{"name": </tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen3", "<tool_call>[]</tool_call>"),
        ("llama3_1", f'{{"name": "f", "parameters": {{"inner": {CALL} oops}}}}'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 5000 + "</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>"),
        ("glm4_7", "<tool_call>f<arg_key>a</arg_key>1</tool_call>"),
        ("glm4_7", "The tag <tool_call> f"),
        ("gemma4", "<|tool_call>call:f{a:word}<tool_call|>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]f[ARGS]7"),
        ("gptoss", "<|channel|>commentary to=functions.f<|message|>{"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_stays_text(open_syntax, name, written):
    assert parse(open_syntax(name), written) == Turn(written)


def test_a_marked_call_may_lack_arguments(open_syntax):
    turn = parse(open_syntax("qwen3"), '{"name": "f"} <tool_call>{"name": "f"}</tool_call>')
    assert (turn.text, list_calls(turn)) == ('{"name": "f"}', [("f", {})])


def test_a_prompt_may_open_the_reasoning(open_syntax):
    assert parse(open_syntax("qwen3"), "hm</think>7", "assistant\n<think>\n") == Turn("7", "hm")


def test_calls_are_text_without_tools_and_dropped_past_the_limit(open_syntax):
    syntax, written = open_syntax("qwen3"), f"<tool_call>{CALL}</tool_call>" * 3
    assert parse(syntax, written, tools=[]) == Turn(written)
    assert list_calls(parse(syntax, written, max_calls=1)) == [("f", {"a": 1})]
    assert_streams_the_same(syntax, written, max_calls=1)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_json_that_a_grammar_takes_for_prose_is_no_call(open_syntax, name):
    written = '{ "name": "f", "parameters": {}}'
    assert parse(open_syntax(name), written, takes_bare_calls=False) == Turn(written)


def test_prose_that_only_begins_like_a_call_goes_on_streaming(open_syntax):
    written = 'An object such as {"name": ...} has a name, and more follows'
    assert stream(open_syntax("qwen2_5"), written, lambda: 2)[0] == Turn(written)


def test_a_streamed_call_that_is_cut_off_is_not_repeated_as_text(open_syntax):
    _, turn = stream(open_syntax("llama3_1"), '{"name": "f", "parameters": {"a": "b', lambda: 2)
    assert turn == Turn(calls=[("f", '{"a": "b')])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "7", "7"),
        ({"type": ["boolean", "integer"]}, "1", 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({}, "[1]", [1]),
        ({}, "word", "word"),
    ],
)
def test_an_unquoted_argument_gets_its_schemas_type(open_syntax, schema, written, value):
    definitions = {"point": {"type": "object"}, "code": STRING}
    tools = [make_tool("f", {"a": schema}, **{"$defs": definitions})]
    call = f"<tool_call>f<arg_key>a</arg_key><arg_value>{written}</arg_value></tool_call>"
    turn = parse(open_syntax("glm4_7"), call, tools=tools)
    assert turn.calls == [("f", json.dumps({"a": value}))]
    assert_streams_the_same(open_syntax("glm4_7"), call, tools=tools)


def test_a_number_beyond_the_range_of_floats_stays_finite():
    assert 1e308 < load_arguments('{"a": 1e999}')["a"] < float("inf")


@pytest.mark.parametrize(
    ("name", "space"), [("glm4moe", "\n"), ("laguna", "\n"), ("glm4_7", ""), ("glm5", "")]
)
def test_the_spacing_of_glms_tags_is_found(read_template, name, space):
    tags = find_turn_format(read_template(name)).arguments
    assert tags.before_value == f"</arg_key>{space}<arg_value>"


def test_only_the_special_tokens_of_the_format_are_kept(read_template):
    special = dict(enumerate(["<|start_header_id|>", "<|python_tag|>", "<think>"]))
    assert TurnSyntax(read_template("llama3_1"), None, special).markers == {2}


def test_a_tokenizers_own_response_template_reads_an_unknown_format(open_family, open_syntax):
    from trl.chat_template_utils import lfm2_2_5_template as own

    calls = [("write", {"text": "a, b", "count": 3}), ("f", {})]
    prompt, written = open_family("lfm2_2_5_v2").render(TOOLS, "So.", calls=calls)
    syntax, written = open_syntax("lfm2_2_5_v2", own), f"<think>Hm.</think>{written}"
    turn = parse(syntax, written, prompt)
    assert (turn.reasoning, turn.text, list_calls(turn)) == ("Hm.", "So.", calls)
    assert_streams_the_same(syntax, written, prompt)
    assert open_syntax("qwen2_5", own).own_template is None


def test_a_turn_that_the_own_response_template_fails_on_keeps_its_text():
    call = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    own = {"start_anchor": "<bot>", "fields": {"content": {}, "tool_calls": call}}
    syntax = TurnSyntax("", own, {})
    turn = parse(syntax, f"So <call>{CALL}</call><call>oops</call> and on", "<bot>")
    assert (turn.text, list_calls(turn)) == ("So oops</call> and on", [("f", {"a": 1})])
    assert parse(syntax, "Hi", "<bot><call>oops</call>") == Turn("Hi")


@pytest.mark.parametrize("piece", [5, 10**6])
@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("qwen3", "", "<tool_call></tool_call>"),
        ("qwen3", "", '{"name": "Ann"} '),
        ("qwen3", "", '{"name": oops '),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "', "word "),
        ("gemma4", "<|tool_call>call:f{a:[", '<|"|>b<|"|>,'),
        ("glm4_7", "<tool_call>f", "<arg_key>a</arg_key><arg_value>1</arg_value>"),
    ],
)
def test_the_text_that_is_searched_grows_linearly(
    open_syntax, monkeypatch, name, start, unit, piece
):
    searched = []

    def count(owner, method, measure):
        original = getattr(owner, method)

        def counted(self, text, *more, **options):
            searched.append(measure(self, text))
            return original(self, text, *more, **options)

        monkeypatch.setattr(owner, method, counted)

    count(CallReader, "read_beginning", lambda _, body: len(body))
    count(ResponseParser, "_scan", lambda parser, _: len(parser._buffer) - parser._pos)
    totals = []
    for length in (4_000, 16_000):
        searched.clear()
        stream(open_syntax(name), start + unit * (length // len(unit)), lambda: piece)
        totals.append(sum(searched))
    assert 0 < totals[1] < 6 * totals[0]
