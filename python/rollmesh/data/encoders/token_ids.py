"""Reads rows that are already tokenized, in the columns that TRL and transformers use."""

from typing import Any

from rollmesh.data.loss_masks import MaskedSequence, mask_after_shared_prefix, mask_from
from rollmesh.data.row_formats import RowReader
from rollmesh.errors import InputError

_IGNORED_LABEL = -100


def has_token_ids(row: RowReader, *, is_pair: bool) -> bool:
    return any(map(row.has_value, ("chosen_ids", "rejected_ids") if is_pair else ("input_ids",)))


def read_demonstration(row: RowReader, *, trains_on_prompt: bool) -> list[MaskedSequence]:
    """Returns the row's sequence, or none if no token of it is in the loss.

    `labels` decides alone. Without it, a token counts if each of the row's masks includes it.
    """
    row.refuse_images("its tokens are given as ids")
    ids = _read_ids(row, "input_ids")
    masks = [mask_from(ids, 1).mask]
    attended, completion, assistant = (
        _read_mask(row, column, len(ids))
        for column in ("attention_mask", "completion_mask", "assistant_masks")
    )
    if labelled := _read_labels(row, ids):
        masks.append(labelled)
    else:
        masks += filter(None, (None if trains_on_prompt else completion, assistant))
    mask = list(map(all, zip(*masks, strict=True)))
    if attended:  # the engine never pads, so padding is removed
        kept = [at for at, is_attended in enumerate(attended) if is_attended]
        ids, mask = [ids[at] for at in kept], [mask[at] and at != kept[0] for at in kept]
    return [MaskedSequence(ids, mask)] if any(mask) else []


def read_pair(row: RowReader) -> list[MaskedSequence]:
    """Without `prompt_ids`, the prompt is the prefix that the two sequences share."""
    row.refuse_images("its tokens are given as ids")
    answers = [_read_ids(row, column) for column in ("chosen_ids", "rejected_ids")]
    if not row.has_value("prompt_ids"):
        return mask_after_shared_prefix(answers)
    prompt = _read_ids(row, "prompt_ids")
    return [mask_from(prompt + answer, len(prompt)) for answer in answers]


def _is_integers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, int) for each in value)


def _read_ids(row: RowReader, column: str) -> list[int]:
    ids: list[int] = row.read_value(column)
    if not ids or not _is_integers(ids) or min(ids) < 0:
        raise InputError(
            f"`{column}` is no list of token ids. Write one flat list of integers, none negative."
        )
    return ids


def _read_per_token(row: RowReader, column: str, length: int) -> list[int] | None:
    values: list[int] | None = row.read_value(column)
    if values is not None and not (_is_integers(values) and len(values) == length):
        raise InputError(
            f"`{column}` does not fit `input_ids`. Write a list of {length} integers, one for each "
            "token."
        )
    return values


def _read_mask(row: RowReader, column: str, length: int) -> list[bool] | None:
    values = _read_per_token(row, column, length)
    if values and not set(values) <= {0, 1}:
        raise InputError(f"`{column}` has values other than 0 and 1. Write only those.")
    return list(map(bool, values)) if values else None


def _read_labels(row: RowReader, ids: list[int]) -> list[bool] | None:
    if not (labels := _read_per_token(row, "labels", len(ids))):
        return None
    for at, (label, token) in enumerate(zip(labels, ids, strict=True)):
        if label not in (token, _IGNORED_LABEL):
            raise InputError(
                f"`labels` has {label} at index {at}, where `input_ids` has {token}. Do not shift "
                f"the labels: each is its own token's id, or {_IGNORED_LABEL} to leave that out."
            )
    return [label != _IGNORED_LABEL for label in labels]
