"""How sampled tokens become the text of a stream."""

import chats
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.text.detokenizer import IncrementalDetokenizer
from rollmesh.serving.text.generation import Choice
from rollmesh.serving.text.protocol import ChatCompletionRequest
from rollmesh.serving.text.request_builder import RequestBuilder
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


def test_a_continued_message_keeps_the_space_that_a_new_turn_drops(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    theirs = chats.make_tokenizer("legacy", template)
    builder = RequestBuilder(chats.open_tokenizer(tmp_path, theirs), 100, ["m"])
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]
    for continues, expected in (True, " tree"), (False, "tree"):
        body = ChatCompletionRequest(messages=messages, continue_final_message=continues)
        detokenizer = Choice(builder, builder.for_chat(body), 0).detokenizer
        for token in theirs.encode("tree", add_special_tokens=False):
            detokenizer.add(token, 0, None, [])
        assert detokenizer.take().text == expected
