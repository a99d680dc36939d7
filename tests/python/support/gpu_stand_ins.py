"""Lets the GPU's kernels run on a CPU, with stand-ins for flash attention and CUDA graphs."""

import contextlib
import itertools
from unittest import mock

import torch

from rollmesh._engine import core
from rollmesh.distributed import hardware
from rollmesh.distributed.worker_hooks import WorkerHooks


def attend(queries, keys, values, window):
    """Causal attention for the last tokens of one sequence. Tensors are [tokens, heads, size]."""
    age = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
    return torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1)[None] for each in (queries, keys, values)),
        attn_mask=(age >= 0) & (age < (window or len(keys))),
        enable_gqa=True,
    )[0].transpose(0, 1)


def capture(work):
    work()
    return work


def _flash_attention(queries, keys, values, query_ends, key_ends, *_, window_size_left=None, **__):
    window = None if window_size_left is None else window_size_left + 1
    spans = (
        itertools.starmap(slice, itertools.pairwise(ends.tolist()))
        for ends in (query_ends, key_ends)
    )
    output = torch.cat(
        [
            attend(queries[rows], keys[own], values[own], window)
            for rows, own in zip(*spans, strict=True)
        ]
    )
    return output, *(torch.empty(0) for _ in range(4))


def _open_device(hooks, _name):
    free = hardware.free_host_bytes(hardware.WorkerResources())
    return core.LocalDevice(torch.device("cpu"), free, True, capture, free)


def install():
    """Until the result is closed, this process's workers accept `kernels: cuda` on the CPU."""
    stack = contextlib.ExitStack()
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for key in ("AutogradCPU", "CPU"):
        library.impl("_flash_attention_forward", _flash_attention, key)
    stack.enter_context(mock.patch.object(WorkerHooks, "_open_device", _open_device))
    return stack
