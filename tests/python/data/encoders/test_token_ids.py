"""Rows that are already tokenized."""

import pytest

from loaded_rows import list_sequences, load
from rollmesh import InputError

IDS = [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("columns", "train_on", "expected"),
    [
        ({}, "answers", (IDS, [1, 2, 3])),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, "answers", (IDS, [2])),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, "all", (IDS, [1, 2])),
        ({"labels": [5, 6, -100, 8], "completion_mask": [0, 0, 1, 1]}, "all", (IDS, [1, 3])),
        ({"attention_mask": [0, 1, 1, 0]}, "answers", ([6, 7], [1])),
    ],
)
def test_masks_and_labels_choose_the_trained_tokens(chat_model, columns, train_on, expected):
    data = load(chat_model, [{"input_ids": IDS} | columns], train_on=train_on)
    assert list_sequences(data.rows) == [expected]
    assert not data.unread_columns


def test_a_pairs_prompt_is_given_or_shared(chat_model):
    pair = {"chosen_ids": [5, 6, 7], "rejected_ids": [5, 6, 8]}
    assert list_sequences(load(chat_model, [pair, pair | {"prompt_ids": [4]}], "dpo").rows) == [
        ([5, 6, 7], [2]),
        ([5, 6, 8], [2]),
        ([4, 5, 6, 7], [1, 2, 3]),
        ([4, 5, 6, 8], [1, 2, 3]),
    ]


def test_text_comes_before_ids_by_default(chat_model):
    data = load(chat_model, [{"text": "Oak", "input_ids": IDS}])
    assert data.fingerprint == load(chat_model, [{"text": "Oak"}]).fingerprint
    assert data.unread_columns == ["input_ids"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [IDS]}, "`input_ids` is no list of token ids"),
        ({"input_ids": [5, -1]}, "`input_ids` is no list of token ids"),
        ({"input_ids": [5, 2**40]}, "but the model has"),
        ({"input_ids": IDS, "labels": [6, 7, 8, -100]}, "`labels` has 6 at index 0"),
        ({"input_ids": IDS, "completion_mask": [1]}, "`completion_mask` does not fit"),
        ({"input_ids": IDS, "assistant_masks": IDS}, "values other than 0 and 1"),
        ({"input_ids": IDS, "loss_mask": [0, 0, 1, 1]}, "it has `loss_mask`"),
    ],
)
def test_bad_ids_are_refused(chat_model, row, message):
    with pytest.raises(InputError, match=f"train_data, index 0: .*{message}"):
        load(chat_model, [row])
