"""What a model must write, after the text that asks it, to have said one given turn.

Templates are made to ask for the next turn, and many show a finished turn otherwise than it was
sampled: they move the system message, or cut the reasoning out. So a turn's context is always the
text that asks for it, and only the turn's own words are taken from the finished conversation.
"""

import re
import unicodedata
from collections.abc import Iterator

from rollmesh.data.chat.messages import Chat, Message
from rollmesh.data.chat.template import MARKER, STAND_IN, ChatTemplate, count_common
from rollmesh.errors import InputError

_OPEN, _CLOSE = "<think>", "</think>"
_REASONING = re.compile(rf".*{_CLOSE}\s*|\s*{_OPEN}.*", re.DOTALL)
_BEFORE = "0123before3210"


def write_turn(template: ChatTemplate, history: Chat, asking: str, turn: Message) -> str:
    """The text that follows `asking`, up to and with whatever the template closes the turn with."""
    for call in turn.get("tool_calls", ()):
        if not isinstance(call["function"]["arguments"], dict):
            raise InputError(
                f"the arguments of its call of `{call['function']['name']}` are no JSON object. "
                "Correct them, or give the turn `weight: 0`."
            )
    closed = template.render(history.with_messages([*history.messages, turn]), "closed")
    if closed.startswith(asking):
        said = closed[len(asking) :]
        is_left_open = asking.rstrip().endswith(_OPEN) and _CLOSE not in said
        if not is_left_open and not _find_missing(turn, said):
            return said
    said = _assemble_turn(template, history, asking, turn)
    if missing := _find_missing(turn, said):
        raise InputError(
            f"the chat template leaves out {missing}, so it cannot be trained on. Remove that, or "
            "name another template in `chat_template`."
        )
    return said


def squeeze(text: str) -> str:
    """Without what templates and tokenizers may change freely: spacing, and Unicode's forms."""
    return "".join(unicodedata.normalize("NFKD", text).split())


def _assemble_turn(template: ChatTemplate, history: Chat, asking: str, turn: Message) -> str:
    """For a template under which the finished conversation does not simply continue `asking`."""
    *earlier, last = history.messages
    # The mark shows where the history ends, however the template has rewritten it.
    marked = [*earlier, last | {"content": last["content"] + _BEFORE}]

    def render_after_history(*turns: Message) -> str:
        chat = history.with_messages([*marked, *turns])
        return template.render(chat, "closed" if turns else "reply").rpartition(_BEFORE)[2]

    request, whole = render_after_history(), render_after_history(turn)
    opens = asking.rstrip().endswith(_OPEN)
    said = whole.removeprefix(request)
    if (
        whole.startswith(request)
        and not _find_missing(turn, said)
        and (_CLOSE in said or not opens)
    ):
        return said

    reasoning, answer = _split_reasoning(template, turn)
    header, marker, _ = render_after_history(STAND_IN).partition(MARKER)
    bare = render_after_history(answer)
    # What leads to a turn's text, such as a space, may be absent before a call.
    start = count_common([header, bare])
    if not marker or header[start:].strip():
        raise InputError(
            "the chat template writes this turn in a way that cannot follow the text that asks "
            "for it. Name another template in `chat_template`."
        )
    if opens:
        thoughts = reasoning.lstrip().removeprefix(_OPEN) if reasoning else f"\n{_CLOSE}\n\n"
        if reasoning:
            thoughts = thoughts.removeprefix(asking[len(asking.rstrip()) :])
        return thoughts + bare[start:]
    if asking.rstrip().endswith(_CLOSE):
        if squeeze(reasoning).replace(_OPEN, "").replace(_CLOSE, ""):
            raise InputError(
                "it has reasoning, but the chat template asks for a turn with none. Remove the "
                "reasoning, or switch thinking on in `chat_template_kwargs`."
            )
        return bare[start:]
    lead = header[len(request) : start] if header.startswith(request) else ""
    return lead + reasoning + bare[start:]


def _split_reasoning(template: ChatTemplate, turn: Message) -> tuple[str, Message]:
    """The turn's reasoning as the model writes it, with its tags, and the turn without it."""
    answer = {key: value for key, value in turn.items() if key != "reasoning_content"}
    if (thoughts := turn.get("reasoning_content")) and _CLOSE in template.source:
        return f"{_OPEN}\n{thoughts.strip()}\n{_CLOSE}\n\n", answer
    if inline := _REASONING.match(turn["content"]):
        return inline[0], answer | {"content": turn["content"][inline.end() :]}
    return "", answer


def _find_missing(turn: Message, said: str) -> str | None:
    """A description of the first part of the turn that `said` lacks."""
    if not turn.keys() & {"reasoning_content", "tool_calls"} and turn["content"] in said:
        return None
    text = squeeze(said)
    parts = re.split(f"{_OPEN}|{_CLOSE}", turn["content"])
    for description, pieces in (
        ("the turn's `reasoning_content`", [turn.get("reasoning_content", "")]),
        ("the turn's text" if "tool_calls" not in turn else "the text beside its call", parts),
        *_list_calls(turn),
    ):
        # Each piece is used up, so that a short one is not found inside another.
        for piece in map(squeeze, pieces):
            if piece not in text:
                return description
            text = text.replace(piece, "\0", 1) if piece else text
    return None


def _list_calls(turn: Message) -> Iterator[tuple[str, list[str]]]:
    """Templates quote and escape values in their own ways, so only plain words are looked for."""
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        words = [key for key in arguments if key.isascii() and key.isidentifier()]
        yield f"the call of `{name}`", [name, *sorted(words, key=len, reverse=True)]
