"""The tokens that follow a turn. Those of the sample so far are never encoded again."""

from rollmesh.errors import InputError
from rollmesh.tokens import Form, Messages, Tokenizer

_MARKER = "0123marker3210"


def encode_replies(
    tokenizer: Tokenizer, form: Form | None, replies: Messages, last: int
) -> list[int]:
    """From the end of the assistant's turn, whose `last` token it drew, to the start of its next.

    The template renders a stand-in for that turn, so whatever it would do to the real ones does not
    matter.
    """
    replies = [reply | {"content": tokenizer.as_plain_text(reply["content"])} for reply in replies]
    if form is None:
        return tokenizer.encode_pieces(["".join(reply["content"] for reply in replies)])[0]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}, *replies]
    _, marker, rest = tokenizer.render([chat], form, "reply")[0].partition(_MARKER)
    if not marker:
        raise InputError(
            "the model's chat template leaves the assistant's earlier turns out. Use another model."
        )
    (ids,) = tokenizer.encode_pieces([rest])
    return ids[1:] if ids[:1] == [last] and last in tokenizer.end_ids else ids
