"""Finds the text that a model must generate in order to produce a given assistant turn.

Many chat templates render a finished turn differently from how it was sampled: they move the system
message, or remove the reasoning. So a turn's context is always the generation prompt for that turn,
and only the turn's own text is taken from the rendered, finished conversation.
"""

import re
import unicodedata
from collections.abc import Iterator

from rollmesh.data.chat.messages import Chat, Message
from rollmesh.data.chat.template import (
    MARKER,
    PLACEHOLDER_REPLY,
    ChatTemplate,
    common_prefix_length,
)
from rollmesh.errors import InputError

_OPEN, _CLOSE = "<think>", "</think>"
_REASONING = re.compile(rf".*{_CLOSE}\s*|\s*{_OPEN}.*", re.DOTALL)
_HISTORY_END_MARKER = "0123before3210"


def render_turn(template: ChatTemplate, history: Chat, prompt_text: str, turn: Message) -> str:
    """Returns the turn's text as it follows `prompt_text`, including the template's closing.

    `prompt_text` is `history` rendered with the generation prompt.
    """
    for call in turn.get("tool_calls", ()):
        if not isinstance(call["function"]["arguments"], dict):
            raise InputError(
                f"the arguments of its call of `{call['function']['name']}` are no JSON object. "
                "Correct them, or give the turn `weight: 0`."
            )
    closed = template.render(history.with_messages([*history.messages, turn]), "closed")
    if closed.startswith(prompt_text):
        turn_text = closed[len(prompt_text) :]
        is_left_open = prompt_text.rstrip().endswith(_OPEN) and _CLOSE not in turn_text
        if not is_left_open and not _find_missing(turn, turn_text):
            return turn_text
    turn_text = _assemble_turn(template, history, prompt_text, turn)
    if missing := _find_missing(turn, turn_text):
        raise InputError(
            f"the chat template leaves out {missing}, so it cannot be trained on. Remove that, or "
            "name another template in `chat_template`."
        )
    return turn_text


def normalize_text(text: str) -> str:
    """Removes differences that templates and tokenizers may add: whitespace and Unicode forms."""
    return "".join(unicodedata.normalize("NFKD", text).split())


def _assemble_turn(template: ChatTemplate, history: Chat, prompt_text: str, turn: Message) -> str:
    """Builds the turn's text in pieces, when it is not simply the text after `prompt_text`.

    That happens if the template rewrites the history, or drops or leaves open the turn's reasoning.
    """
    *earlier, last = history.messages
    # The marker shows where the history ends, however the template has rewritten it.
    marked = [*earlier, last | {"content": last["content"] + _HISTORY_END_MARKER}]

    def render_after_history(*turns: Message) -> str:
        chat = history.with_messages([*marked, *turns])
        return template.render(chat, "closed" if turns else "reply").rpartition(
            _HISTORY_END_MARKER
        )[2]

    generation_prompt, whole = render_after_history(), render_after_history(turn)
    opens_reasoning = prompt_text.rstrip().endswith(_OPEN)
    turn_text = whole.removeprefix(generation_prompt)
    if (
        whole.startswith(generation_prompt)
        and not _find_missing(turn, turn_text)
        and (_CLOSE in turn_text or not opens_reasoning)
    ):
        return turn_text

    reasoning, answer = _split_reasoning(template, turn)
    header, marker, _ = render_after_history(PLACEHOLDER_REPLY).partition(MARKER)
    bare = render_after_history(answer)
    # The template may write a space before a turn's text, but omit it before a tool call.
    start = common_prefix_length([header, bare])
    if not marker or header[start:].strip():
        raise InputError(
            "the chat template writes this turn in a way that cannot follow the text that asks "
            "for it. Name another template in `chat_template`."
        )
    if opens_reasoning:
        thoughts = reasoning.lstrip().removeprefix(_OPEN) if reasoning else f"\n{_CLOSE}\n\n"
        if reasoning:
            thoughts = thoughts.removeprefix(prompt_text[len(prompt_text.rstrip()) :])
        return thoughts + bare[start:]
    if prompt_text.rstrip().endswith(_CLOSE):
        if normalize_text(reasoning).replace(_OPEN, "").replace(_CLOSE, ""):
            raise InputError(
                "it has reasoning, but the chat template asks for a turn with none. Remove the "
                "reasoning, or switch thinking on in `chat_template_kwargs`."
            )
        return bare[start:]
    lead = header[len(generation_prompt) : start] if header.startswith(generation_prompt) else ""
    return lead + reasoning + bare[start:]


def _split_reasoning(template: ChatTemplate, turn: Message) -> tuple[str, Message]:
    """Returns the turn's reasoning with its <think> tags, and the turn without the reasoning."""
    answer = {key: value for key, value in turn.items() if key != "reasoning_content"}
    if (thoughts := turn.get("reasoning_content")) and _CLOSE in template.source:
        return f"{_OPEN}\n{thoughts.strip()}\n{_CLOSE}\n\n", answer
    if inline := _REASONING.match(turn["content"]):
        return inline[0], answer | {"content": turn["content"][inline.end() :]}
    return "", answer


def _find_missing(turn: Message, turn_text: str) -> str | None:
    """Describes the first part of the turn that `turn_text` lacks, or returns None."""
    if not turn.keys() & {"reasoning_content", "tool_calls"} and turn["content"] in turn_text:
        return None
    text = normalize_text(turn_text)
    parts = re.split(f"{_OPEN}|{_CLOSE}", turn["content"])
    for description, pieces in (
        ("the turn's `reasoning_content`", [turn.get("reasoning_content", "")]),
        ("the turn's text" if "tool_calls" not in turn else "the text beside its call", parts),
        *_list_calls(turn),
    ):
        # Remove each piece once it is found, so that a short piece cannot match inside another.
        for piece in map(normalize_text, pieces):
            if piece not in text:
                return description
            text = text.replace(piece, "\0", 1) if piece else text
    return None


def _list_calls(turn: Message) -> Iterator[tuple[str, list[str]]]:
    """Yields a description of each tool call, and the words that its rendering must contain.

    Templates quote and escape values differently, so only the tool's and arguments' names count.
    """
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        words = [key for key in arguments if key.isascii() and key.isidentifier()]
        yield f"the call of `{name}`", [name, *sorted(words, key=len, reverse=True)]
