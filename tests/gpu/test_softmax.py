"""The head's kernels: sampling, top-k and top-p, sampling masks, log-probabilities and entropy."""

import itertools
import math

import pytest
import torch

from rollmesh._engine import core

BLOCK = 4096
VOCABULARY = 2 * BLOCK + 811
LAST_UNIFORM = math.nextafter(1, 0)
SETTINGS = [
    {},
    {"top_k": 1},
    {"top_k": 40, "temperature": 0.6},
    {"top_k": 3000},
    {"top_k": 10**12},
    {"top_p": 1e-9},
    {"top_p": 0.6, "temperature": 1.4},
    {"top_p": 0.95},
    {"top_k": 50, "top_p": 0.8},
    {"top_k": 20, "top_p": 0.999, "temperature": 2},
    {"top_p": 0.9, "temperature": 1e-4},
]


@pytest.fixture(scope="module")
def reference():
    return core.open_kernels(torch.device("cpu"), "reference")


def make_logits(rows, vocabulary=VOCABULARY, spread=3):
    generator = torch.Generator().manual_seed(rows + vocabulary)
    return torch.randn(rows, vocabulary, generator=generator) * spread


def make_options(settings):
    return [
        core.SamplingOptions(**{"uniform": (0.3 + 0.618 * row) % 1} | each)
        for row, each in enumerate(settings)
    ]


def assert_samples_as_the_reference(kernels, device, reference, logits, settings):
    options = make_options(settings)
    masked = logits.to(device, copy=True)
    found = kernels.sample(masked, options, with_bitmaps=True)
    expected = reference.sample(logits, options, with_bitmaps=True)
    assert masked.cpu().isfinite().sum(1).tolist() == logits.isfinite().sum(1).tolist()
    assert masked.cpu().equal(logits)
    assert found.bitmaps.cpu().equal(expected.bitmaps)
    assert found.ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(found.log_probs.cpu(), expected.log_probs, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("vocabulary", [1, 47, BLOCK, VOCABULARY])
@pytest.mark.parametrize("has_ties", [False, True])
def test_each_row_is_sampled_with_its_own_settings(
    kernels, device, reference, vocabulary, has_ties
):
    logits = make_logits(len(SETTINGS), vocabulary)
    logits = logits.round() if has_ties else logits
    assert_samples_as_the_reference(kernels, device, reference, logits, SETTINGS)


def test_the_largest_vocabulary_of_a_supported_model(kernels, device, reference):
    logits = make_logits(2, 262_208)
    logits[:, -1] = logits.max()
    settings = [{"top_k": 50, "uniform": LAST_UNIFORM}, {"top_p": 0.7}]
    assert_samples_as_the_reference(kernels, device, reference, logits, settings)


def test_the_lowest_ids_of_tied_logits_are_kept(kernels, device):
    settings = [{"top_k": 1}, {"top_k": 5000}, {"top_p": 0.5}, {"top_k": 6000, "top_p": 0.25}]
    logits = torch.zeros(len(settings), VOCABULARY)
    logits[:, ::2] = -0.0
    logits = logits.to(device)
    kernels.sample(logits, make_options(settings))
    kept = [row.isfinite().nonzero().flatten().tolist() for row in logits.cpu()]
    assert kept == [list(range(count)) for count in (1, 5000, math.ceil(VOCABULARY / 2), 1500)]


def test_masked_and_far_apart_logits(kernels, device, reference):
    settings = [{"uniform": 0}, {"uniform": LAST_UNIFORM}, {"top_k": 900}, {"top_p": 0.9}]
    settings += [{"top_k": 700, "top_p": 0.5}, {"top_k": 30}, {"top_k": 600}]
    logits = make_logits(len(settings), spread=1)
    logits[:, : BLOCK + 9] = logits[:, BLOCK + 700 :] = -math.inf
    logits[-2] *= 1e30
    logits[-1, BLOCK + 200 : BLOCK + 700] = torch.finfo().min
    assert_samples_as_the_reference(kernels, device, reference, logits, settings)


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"top_k": 9, "top_p": 0.5}])
def test_a_row_that_is_not_finite_gets_a_valid_id_and_nan(kernels, device, settings):
    logits = make_logits(6)
    logits[0, -1], logits[1], logits[2, 5000], logits[3] = math.nan, math.nan, math.inf, -math.inf
    logits[4, :BLOCK] = math.nan
    sampled = kernels.sample(logits.to(device), make_options([settings] * 6))
    assert all(0 <= each < VOCABULARY for each in sampled.ids.tolist())
    assert sampled.log_probs.cpu().isnan().tolist() == [True] * 5 + [False]


def test_evenly_spaced_uniforms_sample_each_id_in_proportion(kernels, device):
    shares = {0: 8, 77: 1, BLOCK - 1: 3, BLOCK: 2, VOCABULARY - 1: 6}
    logits = torch.full((20, VOCABULARY), -math.inf)
    logits[:, list(shares)] = torch.tensor(list(shares.values())).log()
    options = make_options({"uniform": (row + 0.5) / 20} for row in range(20))
    expected = [each for each, share in shares.items() for _ in range(share)]
    assert kernels.sample(logits.to(device), options).ids.tolist() == expected


@pytest.mark.parametrize(
    ("bfloat16", "with_entropy", "cap"), [(False, True, 0), (True, False, 0), (False, True, 3)]
)
def test_scores_and_their_gradient_are_those_of_autograd(
    kernels, device, bfloat16, with_entropy, cap
):
    logits = make_logits(4)
    mask = torch.zeros_like(logits)
    mask[1, 100 : 2 * BLOCK] = mask[2, 8:] = -math.inf
    ids = torch.tensor([BLOCK, VOCABULARY - 1, 7, 0])
    dy = make_logits(2, 4)[: 1 + with_entropy]
    exact = logits.double().requires_grad_()
    capped = cap * (exact / cap).tanh() if cap else exact
    log_probs = ((capped + mask.clamp_min(-1e4)) / 0.75).log_softmax(1)
    outputs = torch.stack([log_probs[range(4), ids], -(log_probs.exp() * log_probs).sum(1)])
    (outputs[: len(dy)] * dy).sum().backward()

    logits, ids = logits.to(device), ids.to(device)
    if cap:
        kernels.cap_logits(logits, cap)
    logits += mask.to(device)
    scores = kernels.log_probs(logits, 0.75, ids, with_entropy)
    for found, expected in zip(
        [scores.log_probs, scores.entropies][: len(dy)], outputs, strict=False
    ):
        torch.testing.assert_close(found.cpu(), expected.float(), rtol=1e-6, atol=2e-6)
    grads = core.TokenScores(*(each.to(device) for each in dy))
    found = kernels.log_probs_backward(grads, logits, 0.75, ids, scores, bfloat16, cap).cpu()
    assert found.dtype == (torch.bfloat16 if bfloat16 else torch.float32)
    tolerance = 2**-8 if bfloat16 else 1e-4
    torch.testing.assert_close(found.double(), exact.grad, rtol=tolerance, atol=1e-6)


def test_a_row_has_the_same_bits_in_any_batch_in_sampler_and_trainer(kernels, device):
    settings = [{"temperature": 0.7} | each for each in ({}, {"top_p": 0.9}, {"top_k": 500}, {})]
    logits, options = make_logits(4), make_options(settings)
    masked = logits.to(device, copy=True)
    together = kernels.sample(masked, options)
    scores = kernels.log_probs(masked, 0.7, together.ids, with_entropy=True)
    assert scores.log_probs.tolist() == together.log_probs.tolist()

    for row in range(4):
        alone = kernels.sample(logits[row : row + 1].to(device, copy=True), options[row : row + 1])
        assert alone.ids.item() == together.ids[row].item()
        assert alone.log_probs.item() == together.log_probs[row].item()
    # These rows have another stride, and start at an address that is no multiple of 16.
    shifted = torch.nn.functional.pad(masked.cpu(), (1, 4), value=math.nan).to(device)[:, 1:-4]
    again = kernels.log_probs(shifted, 0.7, together.ids, with_entropy=True)
    assert again.log_probs.tolist() == scores.log_probs.tolist()
    assert again.entropies.tolist() == scores.entropies.tolist()


@pytest.mark.parametrize("vocabulary", [47, 40_003])
def test_packed_masks_mask_the_same_ids_in_other_logits(kernels, device, reference, vocabulary):
    width = math.ceil(vocabulary / 32)
    counts = [1, width, width - 1, vocabulary, 33, width - 1]
    logits = make_logits(len(counts), vocabulary)
    logits[-1] = torch.arange(vocabulary)  # this list fills whole words
    options = make_options({"top_k": count} for count in counts)
    bitmaps = reference.sample(logits, options, with_bitmaps=True).bitmaps
    expected_words, expected_sizes = reference.pack_masks(bitmaps)
    words, sizes = kernels.pack_masks(bitmaps.to(device))
    sizes = sizes.tolist()
    assert sizes == expected_sizes.tolist() == [min(count, width) for count in counts]
    assert words.cpu()[: sum(sizes)].equal(expected_words[: sum(sizes)])

    masks = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    others = make_logits(len(counts) + 1, vocabulary)
    masked = others.to(device, copy=True)
    kernels.apply_masks(masked, words, [(0, 0), *masks])
    others[1:].masked_fill_(logits.isinf(), -math.inf)
    assert masked.cpu().equal(others)


def test_a_tp_rank_may_have_no_rows(kernels, device):
    logits = torch.empty(0, VOCABULARY, device=device)
    sampled = kernels.sample(logits, [], with_bitmaps=True)
    assert sampled.bitmaps.shape == (0, math.ceil(VOCABULARY / 32))
    scores = kernels.log_probs(logits, 1, sampled.ids, with_entropy=True)
    assert kernels.log_probs_backward(scores, logits, 1, sampled.ids, scores).shape == logits.shape


@pytest.mark.parametrize(
    ("settings", "launches", "reads"),
    [({}, 2, 1.05), ({"top_k": 50, "top_p": 0.95}, 5, 3.2), ({"top_p": 0.5}, 5, 3.5)],
)
def test_sampling_reads_the_logits_few_times_and_never_waits(
    kernels, device, counters, settings, launches, reads
):
    logits = make_logits(1, 151_936).to(device)
    counters.reset()
    kernels.sample(logits, make_options([settings]))
    log = counters.read()
    assert not log.of("wait")
    assert len(log.launches()) == launches
    traffic = [each for kernel in log.of("kernel") for each in kernel.traffic]
    loaded = sum(each.loaded for each in traffic if each.address == logits.data_ptr())
    assert logits.nbytes <= loaded <= reads * logits.nbytes


@pytest.mark.hardware
def test_rows_beyond_2_to_the_31_logits(kernels, device):
    logits = torch.zeros(8200, 262_208, device=device)
    logits[0] = logits[-1] = make_logits(1, 262_208)[0].to(device)
    sampled = kernels.sample(logits, [core.SamplingOptions(top_k=50, uniform=0.5)] * len(logits))
    scores = kernels.log_probs(logits, 1, sampled.ids)
    grads = kernels.log_probs_backward(scores, logits, 1, sampled.ids, scores)
    assert grads[0].count_nonzero() == 50
    assert grads[0].equal(grads[-1])
