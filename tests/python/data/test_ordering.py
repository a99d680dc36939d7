"""The rows of each epoch's batches."""

import itertools
import random

import pytest

from loaded_rows import load
from rollmesh import InputError
from rollmesh.data.ordering import Mixture, WeightedSource


def make_rows(count):
    return [{"input_ids": [5, 6]}] * count


def list_numbers(data, epoch, size, seed=3):
    return [[row.number for row in batch] for batch in data.epoch(epoch, size, seed)]


@pytest.fixture
def sources(write):
    line = '{"input_ids": [5, 6]}\n'
    return [write("big.jsonl", line * 36), write("small.jsonl", line * 4)]


def test_the_default_order_is_that_of_stored_runs(chat_model):
    order = list(range(7))
    random.Random("3/1").shuffle(order)
    assert list_numbers(load(chat_model, make_rows(7)), 1, 4) == [order[:4], order[4:]]


def test_drop_last_needs_one_whole_batch(chat_model):
    data = load(chat_model, make_rows(7), drop_last=True, shuffle=False)
    assert list_numbers(data, 0, 3) == [[0, 1, 2], [3, 4, 5]]
    assert sum(map(len, data.batches(3))) == 7
    with pytest.raises(InputError, match=r"has 7 rows, so `data.drop_last` leaves no batch of 8"):
        load(chat_model, make_rows(7), drop_last=True, batch_rows=8)


def test_each_batch_has_each_sources_share(chat_model, sources):
    data = load(chat_model, sources, weights=[1, 3], batch_rows=4)
    batches = list_numbers(data, 2, 4)
    assert [sum(number >= 36 for number in batch) for batch in batches] == [3] * 10
    assert batches == list_numbers(data, 2, 4) != list_numbers(data, 2, 4, seed=4)
    assert data.summary == f"{sources[0]} (25%), {sources[1]} (75%): 40 rows"


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("small", [5, 11, 15, 23])
def test_sources_repeat_in_whole_passes_and_never_within_a_batch(small, seed):
    sources = [WeightedSource("a", range(small), 0.6), WeightedSource("b", range(99, 160), 0.4)]
    epochs = [Mixture(sources, 61 + small, 7).list_rows(epoch, seed) for epoch in range(20)]
    batches = [rows[at : at + 7] for rows in epochs for at in range(0, len(rows), 7)]
    assert all(len(set(batch)) == len(batch) for batch in batches)
    for _, rows, _ in sources:
        drawn = [row for row in itertools.chain(*epochs) if row in rows]
        passes = list(zip(*[iter(drawn)] * len(rows), strict=False))
        assert all(sorted(each) == list(rows) for each in passes)
    assert (len(set(passes)) > 1) == (seed is not None)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 3], r"puts 6 rows of \S+small.jsonl into one batch, but it has 4"),
        ([1, 1e-3], r"gives \S+small.jsonl none of an epoch's 40 rows"),
        ([1], "has 1 numbers, but `data.train` has 2 sources"),
        ([1, 0], "data.weights"),
    ],
)
def test_weights_that_cannot_be_met_are_refused(chat_model, sources, weights, message):
    with pytest.raises(InputError, match=message):
        load(chat_model, sources, weights=weights, batch_rows=8)
