"""How sampled tokens become the text and the tool calls of a stream."""

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.text.detokenizer import ChoiceDelta, IncrementalDetokenizer
from rollmesh.serving.text.formatters import ChatFormatter
from rollmesh.serving.text.protocol import ChatCompletionRequest
from served_llm import REAL


def test_a_stream_never_shows_half_a_character_or_the_start_of_a_stop():
    tokenizer = Tokenizer(Pretrained(REAL))
    ids = tokenizer.encode(["naïve 🦊 END or ENDING 漢"])[0]
    choice, pieces = IncrementalDetokenizer(tokenizer, ["ENDING"], ()), []
    for token in ids:
        choice.add(token, 0, None, [])
        pieces.append(choice.take().text)
    assert ("".join(pieces), choice.finish) == ("naïve 🦊 END or ", "stop")
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == tokenizer.decode(ids)


def test_a_tool_call_is_held_back_from_the_text_and_given_whole():
    tool = {"type": "function", "function": {"name": "add"}}
    form = ChatCompletionRequest(
        messages=[{"role": "user", "content": "?"}], tools=[tool], stream=True
    )
    for name, content in [("add", "Well. "), ("other", None)]:
        text = f'Well. <tool_call>{{"name": "{name}", "arguments": {{"a": 1}}}}</tool_call>'
        shape = ChatFormatter(form, None)
        chunks = [
            shape.format_choice(0, piece)
            for piece in [*map(ChoiceDelta, text), ChoiceDelta(finish="stop")]
        ]
        assert "".join(chunk["delta"]["content"] for chunk in chunks) == (content or text)
        calls = [call["function"] for call in chunks[-1]["delta"].get("tool_calls", [])]
        expected = (
            ([{"name": "add", "arguments": '{"a": 1}'}], "tool_calls") if content else ([], "stop")
        )
        assert (calls, chunks[-1]["finish_reason"]) == expected
