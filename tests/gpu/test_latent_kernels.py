"""The GPU's kernels for latent attention, beside the reference on the CPU."""

import pytest
import torch

from kernel_checks import BFLOAT16, FLOAT32, random
from latent_checks import check_head_linear, check_latent_attention


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_products_of_heads_are_right_and_have_the_same_bits_in_any_batch(kernels, device, dtype):
    check_head_linear(kernels, device, dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "latent", "rope"),
    [
        (BFLOAT16, 35, 24, 6),
        (FLOAT32, 3, 32, 16),
        pytest.param(BFLOAT16, 128, 512, 64, marks=pytest.mark.hardware),
    ],
    ids=str,
)
def test_latent_attention_is_right_and_has_the_same_bits_in_prefill_and_decoding(
    kernels, device, dtype, heads, latent, rope
):
    check_latent_attention(kernels, device, dtype, heads, latent, rope)


def test_a_row_that_pads_a_graphs_batch_is_not_written_to_the_cache(kernels, device):
    x, cache = random((3, 2, 48), 1), torch.zeros(2, 4, 48, device=device)
    kernels.write_kv_cache(x.to(device), torch.tensor([2, -1, 0], device=device), cache)
    expected = torch.zeros(2, 4, 48)
    expected[:, [2, 0]] = x[[0, 2]].transpose(0, 1)
    assert cache.cpu().equal(expected)
