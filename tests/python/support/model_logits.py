"""The engine's logits for a model folder, on one worker."""

from rollmesh._engine import core
from rollmesh.distributed.launch import open_thread_worker
from rollmesh.models.adapters import LoraAdapter
from rollmesh.models.pretrained import Pretrained


def our_logits(folder, ids, adapter=None):
    base = Pretrained(str(folder))
    sources = [base, LoraAdapter(str(adapter), base)] if adapter else [base]
    with open_thread_worker() as workers:
        core.open_devices(core.WorkerGroup(workers.pool), "cpu", "auto")
        hosted = None
        for index, source in enumerate(sources):
            hosted = core.DistributedModel(
                workers.pool, str(index), source.model, core.Placement(), False, False, hosted
            )
            with source.open_weights() as weights:
                hosted.load(weights, 0)
        return hosted.logits(ids)
