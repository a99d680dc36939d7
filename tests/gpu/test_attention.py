"""The GPU's paged attention, beside the reference on the CPU."""

import random

import pytest
import torch

from kernel_checks import (
    BFLOAT16,
    FLOAT32,
    REFERENCE,
    Cache,
    assert_close,
    check_bidirectional_attention,
    check_prefill_against_decoding,
    cut,
)
from rollmesh._engine import core


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "window"),
    [
        (BFLOAT16, 6, 2, 16, 0),
        (BFLOAT16, 2, 1, 128, 20),
        (BFLOAT16, 1, 1, 256, 0),
        (BFLOAT16, 1, 1, 512, 20),
        (FLOAT32, 6, 2, 16, 0),
        (FLOAT32, 9, 1, 10, 20),
    ],
    ids=str,
)
def test_attention_and_its_gradients_are_right(
    kernels, device, dtype, heads, kv_heads, size, window
):
    cache = Cache(device, dtype, heads, kv_heads, size, pages=10)
    prompt = cache.add(70)
    batch = [(70, prompt), (19, prompt + cache.add(19)), (1, prompt + cache.add(1))]
    batch.append((2, cut(prompt, 32) + cache.add(5)))
    queries = cache.queries(92)
    expected = cache.attend(REFERENCE, queries, batch, window)
    assert_close(cache.attend(kernels, queries, batch, window), expected, dtype)
    grads = [cache.differentiate(each, queries, batch, window) for each in (kernels, REFERENCE)]
    for found, expected in zip(*grads, strict=True):
        assert_close(found, expected, dtype)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("window", [0, 5, 300, 600])
def test_a_token_has_the_same_bits_in_prefill_and_in_any_decoding_batch(
    kernels, device, dtype, window
):
    check_prefill_against_decoding(kernels, device, dtype, window)


@pytest.mark.parametrize("window", [0, 20])
def test_an_image_attends_to_itself_in_both_directions(kernels, device, window):
    check_bidirectional_attention(kernels, device, BFLOAT16, window)


def test_sinks_and_their_gradient_are_right_and_keep_prefill_and_decoding_alike(kernels, device):
    cache = Cache(device, BFLOAT16, heads=6, kv_heads=2, size=16, pages=10)
    cache.sinks = torch.tensor([3.0, -1, 0, 200, 5, 2])
    prompt = cache.add(40)
    batch, queries = [(40, prompt), (1, prompt + cache.add(1))], cache.queries(41)
    found, expected = (
        [cache.attend(each, queries, batch, 20), *cache.differentiate(each, queries, batch, 20)]
        for each in (kernels, REFERENCE)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, BFLOAT16)
    check_prefill_against_decoding(kernels, device, BFLOAT16, 0, sinks=torch.tensor([9.0, 6]))


@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_branch_anywhere_decode_as_they_do_alone(kernels, device, seed):
    generator = random.Random(seed)
    cache = Cache(device, BFLOAT16, heads=5, kv_heads=1, pages=512)
    sequences = [cache.add(1150)]
    for _ in range(19):
        kept = generator.choice([0, 70, 512, 600, 600, 1100, 1100, 1100, 1100, 2000])
        sequences.append(
            cut(sequences[-1], kept if seed else 1100) + cache.add(generator.randint(1, 99))
        )
    queries = cache.queries(20)
    together = cache.attend(kernels, queries, [(1, runs) for runs in sequences])
    for row, runs in enumerate(sequences):
        assert cache.attend(kernels, queries[row : row + 1], [(1, runs)])[0].equal(together[row])


def test_a_group_reads_its_prompt_once(kernels, device, counters):
    cache = Cache(device, BFLOAT16)
    prompt = cache.add(650)
    batch = [(1, prompt + cache.add(6)) for _ in range(8)]
    counters.reset()
    cache.attend(kernels, cache.queries(8), batch)
    traffic = [each for launch in counters.read().of("kernel") for each in launch.traffic]
    loaded = sum(each.loaded for each in traffic if each.size == cache.tensor.nbytes)
    # Keys are shared in whole blocks of 64, so each sample reads the prompt's last 10 by itself.
    # It fills the rest of that block with its last key.
    assert 640 + 8 * (10 + 6) <= loaded / cache.tensor[:, :, 0].nbytes <= 640 + 8 * 64


def test_decoding_batches_of_many_sizes_share_a_graph(kernels):
    def plan(*queries):
        segments = [core.Segment(row, count, [(0, 9)]) for row, count in enumerate(queries)]
        return kernels.plan_attention(segments).graph_rows

    assert [plan(*[1] * rows) for rows in (1, 16, 17, 200, 1000)] == [16, 16, 64, 256, 1024]
    assert plan(1, 2) == 0
