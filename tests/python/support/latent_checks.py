"""What the tests of the kernels of latent attention share."""

import itertools

import torch

from kernel_checks import FLOAT32, OTHER_BITS, REFERENCE, Cache, assert_close, cut, random
from rollmesh._engine import core

SCALE = 0.21


def check_head_linear(kernels, device, dtype):
    """Multiplies strided heads by each half of a weight, as the block does."""
    weight = random((3, 70 + 9, 83), 1, dtype)
    on_device = weight.to(device)
    for view in (lambda whole: whole[:, :70].mT, lambda whole: whole[:, 70:]):
        inputs = view(weight).shape[2]
        x = random((75, 3, inputs + 4), 2, dtype).float()
        expected = torch.einsum("thi,hoi->tho", x[..., :inputs], view(weight).float())
        x = x.to(device)[..., :inputs]
        whole = kernels.head_linear(x, view(on_device)).cpu()
        assert_close(whole, expected, dtype)
        for rows in (slice(74, 75), slice(3, 20)):
            assert kernels.head_linear(x[rows], view(on_device)).cpu().equal(whole[rows]), (
                OTHER_BITS
            )


class LatentCache(Cache):
    def __init__(self, device, dtype, heads, latent, rope):
        super().__init__(device, dtype, heads, 1, latent + rope, pages=12)
        self.latent = latent

    def _operands(self, kernels, batch, queries):
        device, dtype = ("cpu", FLOAT32) if kernels is REFERENCE else (self.device, self.dtype)
        firsts = itertools.accumulate((count for count, _ in batch), initial=0)
        segments = [core.Segment(first, *each) for first, each in zip(firsts, batch, strict=False)]
        parts = queries.float().to(device).tensor_split([self.latent], 2)
        cache = self.tensor[0].to(device, dtype)
        return core.LatentQueries(*parts, SCALE), cache, kernels.plan_attention(segments)

    def attend(self, kernels, queries, batch):
        return kernels.latent_attention(*self._operands(kernels, batch, queries))

    def differentiate(self, kernels, queries, batch):
        output = self.attend(kernels, queries, batch)
        dy = random(output.shape, 2, self.dtype).float().to(output.device)
        operands = self._operands(kernels, batch, queries)
        grads = kernels.latent_attention_backward(dy, output, *operands)
        return output, grads.latent, grads.rope, grads.cache


def check_latent_attention(kernels, device, dtype, heads, latent, rope):
    cache = LatentCache(device, dtype, heads, latent, rope)
    prompt = cache.add(67)
    sample = prompt + cache.add(5)
    batch = [(67, prompt), (5, sample), (1, prompt + cache.add(1))]
    batch.append((2, cut(prompt, 32) + cache.add(5)))
    queries = cache.queries(75)
    found, expected = (cache.differentiate(each, queries, batch) for each in (kernels, REFERENCE))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, dtype)
    # Three of those tokens are decoded together.
    step = [(1, cut(prompt, 33)), (1, cut(sample, 70)), (1, sample)]
    decoded = cache.attend(kernels, queries[[32, 69, 71]], step)
    assert decoded.cpu().equal(found[0].cpu()[[32, 69, 71]]), OTHER_BITS
