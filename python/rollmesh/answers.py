"""Given answers as tokens: which of a conversation's are the assistant's, and their groups."""

from collections.abc import Sequence
from typing import NamedTuple

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.tokens import Form, Messages, Tokenizer


class Marked(NamedTuple):
    """A whole sequence, and which of its tokens count."""

    ids: list[int]
    mask: list[bool]

    @property
    def prompt_tokens(self) -> int:
        return self.mask.index(True) if True in self.mask else len(self.mask)

    def cut(self, limit: int) -> "Marked":
        return Marked(self.ids[:limit], self.mask[:limit])


def mark_after(ids: list[int], start: int) -> Marked:
    """Nothing predicts a sequence's first token, so that never counts."""
    return Marked(ids, [index >= max(1, start) for index in range(len(ids))])


def mark_answer(tokenizer: Tokenizer, prompt: str, answer: str) -> Marked:
    prompt_ids = tokenizer.encode([prompt])[0]
    return mark_after(prompt_ids + tokenizer.encode_answer(answer), len(prompt_ids))


def mark_turns(
    tokenizer: Tokenizer, messages: Messages, form: Form, first: int, limit: int
) -> list[Marked]:
    """The assistant's turns from message `first` on, each up to its end token.

    A turn is what the template adds to the text that asks for it, so no template needs editing.
    Turns share a sequence for as long as the template leaves the earlier ones as they were.
    """
    sequences: list[Marked] = []
    for index in range(max(1, first), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        (asking,) = tokenizer.render([messages[:index]], form, "reply")
        (answered,) = tokenizer.render([messages[: index + 1]], form, "closed")
        prompt, ids = tokenizer.encode([asking, answered])
        start = count_common([prompt, ids])
        ends = [at + 1 for at in range(start, len(ids)) if ids[at] in tokenizer.end_ids]
        turn = mark_after(ids[: max(ends, default=len(ids))], start)
        if sequences and turn.ids[: len(sequences[-1].ids)] == sequences[-1].ids:
            earlier = sequences.pop().mask
            turn.mask[: len(earlier)] = earlier
        sequences.append(turn)
        if len(prompt) >= limit:
            break
    if not sequences:
        raise InputError(
            "no message of the assistant's follows another. Add one, or remove the row."
        )
    return sequences


def count_common(sequences: Sequence[Sequence[object]]) -> int:
    """The length of the prefix that they all have."""
    columns = zip(*sequences, strict=False)
    differing = (
        at for at, column in enumerate(columns) if any(each != column[0] for each in column)
    )
    return next(differing, min(map(len, sequences)))


def mark_end(ids: list[int]) -> Marked:
    """For a scalar head, whose number for a token is the one that it gives before it. So a token
    is added, which is scored and never fed."""
    return mark_after([*ids, 0], len(ids))


def make_group(row: int, sequences: Sequence[Marked]) -> core.Group:
    """What they share before the first token that counts is their prompt."""
    size = min(
        count_common([each.ids for each in sequences]), *(each.prompt_tokens for each in sequences)
    )
    if size == 0:
        raise InputError("the answers share no prompt. Add one.")
    samples = [core.Sample(ids[size:], mask[size:]) for ids, mask in sequences]
    return core.Group(core.Prompt(row, sequences[0].ids[:size]), samples)
