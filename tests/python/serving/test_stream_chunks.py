"""How sampled tokens become the text of a stream."""

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.text.detokenizer import IncrementalDetokenizer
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
