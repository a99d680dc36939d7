"""Encodes the replies that follow a turn. The sample's earlier tokens are never encoded again."""

from collections.abc import Sequence
from typing import Any

from rollmesh.data.chat.messages import Chat, Messages
from rollmesh.data.chat.template import (
    MARKER,
    PLACEHOLDER_QUESTION,
    PLACEHOLDER_REPLY,
    common_prefix_length,
)
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError


def encode_replies(
    tokenizer: Tokenizer,
    chat: Chat | None,
    replies: Messages,
    last: int,
    calls: Sequence[dict[str, Any]] = (),
    limit: int | None = None,
) -> list[int]:
    """Returns the tokens of `replies`, with all that the template puts between two assistant turns.

    `last` is the final token id of the turn that is answered, and `calls` are its tool calls. The
    template renders a placeholder for that turn, so it cannot rewrite what was sampled. `chat` is
    the prompt's chat, or None if the prompt is plain text. `limit` is as for `Tokenizer.encode`.
    """
    replies = [reply | {"content": tokenizer.as_plain_text(reply["content"])} for reply in replies]
    if chat is None:
        return tokenizer.encode_continuation("".join(reply["content"] for reply in replies))
    rest = _render_after_calls(tokenizer, chat, replies, calls) if calls else None
    if rest is None:
        text = tokenizer.template.render_prompt(
            chat.with_messages([PLACEHOLDER_QUESTION, PLACEHOLDER_REPLY, *replies])
        )
        _, marker, rest = text.partition(MARKER)
        if not marker:
            raise InputError(
                "the model's chat template leaves the assistant's earlier turns out. Use another "
                "model."
            )
    ids = tokenizer.encode_continuation(rest, limit)
    return ids[1:] if ids[:1] == [last] and last in tokenizer.end_ids else ids


def _render_after_calls(
    tokenizer: Tokenizer, chat: Chat, replies: Messages, calls: Sequence[dict[str, Any]]
) -> str | None:
    """Some templates show a tool's result only after its call, or close a turn of calls in another
    way. Returns None if the template shows no calls."""
    # A template that takes one call at a time shows the same results after the last alone.
    for shown in dict.fromkeys((len(calls), 1)):
        marked = [
            call | {"function": call["function"] | {"arguments": {"x": MARKER}}}
            for call in calls[-shown:]
        ]
        before = [PLACEHOLDER_QUESTION, {"role": "assistant", "content": "", "tool_calls": marked}]
        try:
            closed = tokenizer.template.render(chat.with_messages(before), "closed")
        except InputError:
            continue
        if MARKER not in closed:
            return None
        text = tokenizer.template.render_prompt(chat.with_messages([*before, *replies]))
        rest = text.split(MARKER, closed.count(MARKER))[-1]
        footer = rest[: common_prefix_length([rest, closed.rpartition(MARKER)[2]])]
        return rest[_find_turn_end(tokenizer, footer) :]
    return None


def _find_turn_end(tokenizer: Tokenizer, footer: str) -> int:
    """Returns how much of the text after a call's last argument the model writes itself, before its
    end token."""
    ends = (tokenizer.added_tokens.get(end) for end in tokenizer.end_ids)
    if found := [footer.index(end) for end in ends if end and end in footer]:
        return min(found)
    before, closing, _ = footer.rpartition(tokenizer.turn_syntax.format.layout.closing or "}")
    return len(before + closing) or len(footer)
