"""Runs a model folder on one worker in this process."""

import tiny
from rollmesh._engine import core
from rollmesh.distributed.launch import open_thread_worker
from rollmesh.models.adapters import LoraAdapter
from rollmesh.models.pretrained import Pretrained


def our_logits(
    folder,
    adapter=None,
    *,
    ids=None,
    device="cpu",
    kernels="auto",
    bfloat16=False,
    sequence_limit=None,
):
    """Returns the logits of `ids`, or else of the alphabet, as the native model computes them."""
    base = Pretrained(str(folder))
    if sequence_limit:
        base.limit_sequences(sequence_limit)
    sources = [base, LoraAdapter(str(adapter), base)] if adapter else [base]
    with open_thread_worker() as workers:
        core.open_devices(core.WorkerGroup(workers.pool), device, kernels)
        hosted = None
        for index, source in enumerate(sources):
            hosted = core.DistributedModel(
                workers.pool, str(index), source.model, core.Placement(), bfloat16, False, hosted
            )
            with source.open_weights() as weights:
                hosted.load(weights, 0)
        return hosted.logits(ids or tiny.encode(tiny.ALPHABET)).float().cpu()
