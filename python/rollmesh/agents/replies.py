"""Encodes the replies that follow a turn. The sample's earlier tokens are never encoded again."""

from rollmesh.data.chat.messages import Chat, Messages
from rollmesh.data.chat.template import MARKER, PLACEHOLDER_QUESTION, PLACEHOLDER_REPLY
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError


def encode_replies(
    tokenizer: Tokenizer, chat: Chat | None, replies: Messages, last: int
) -> list[int]:
    """Returns the tokens of `replies`, with all that the template puts between two assistant turns.

    `last` is the final token id of the turn that is answered. The template renders a placeholder
    for that turn, so it cannot rewrite what was sampled. `chat` is the prompt's chat, or None if
    the prompt is plain text.
    """
    replies = [reply | {"content": tokenizer.as_plain_text(reply["content"])} for reply in replies]
    if chat is None:
        return tokenizer.encode_continuation("".join(reply["content"] for reply in replies))
    text = tokenizer.template.render_prompt(
        chat.with_messages([PLACEHOLDER_QUESTION, PLACEHOLDER_REPLY, *replies])
    )
    _, marker, rest = text.partition(MARKER)
    if not marker:
        raise InputError(
            "the model's chat template leaves the assistant's earlier turns out. Use another model."
        )
    ids = tokenizer.encode_continuation(rest)
    return ids[1:] if ids[:1] == [last] and last in tokenizer.end_ids else ids
