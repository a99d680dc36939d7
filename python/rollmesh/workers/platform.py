"""What a worker's engine asks of Python."""

import datetime
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from rollmesh.engine import core
from rollmesh.workers import hardware
from rollmesh.workers.classifier import open_classifier
from rollmesh.workers.graphs import Recorder
from rollmesh.workers.station import open_stage

# Heartbeats find dead and frozen workers. This only ends a wait for one that is alive but astray.
_COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=30)


class Platform:
    def __init__(self, share: hardware.Share) -> None:
        self._share = share
        self._device = torch.device("cpu")

    def serve(self, worker: core.Worker) -> None:
        core.serve(
            worker,
            self._open_device,
            _open_tokenizer,
            lambda name: open_classifier(name, self._device),
            lambda description: open_stage(description, self._device),
        )

    def make_backend(self, membership: core.Membership, store: Any, index: int, size: int) -> Any:
        """On the job's own address: left alone, both would use what the host's name resolves to."""
        c10d: Any = torch.distributed
        if self._device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={membership.interface}")
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _COLLECTIVE_TIMEOUT
            return c10d.ProcessGroupNCCL(store, index, size, options)
        address = membership.members[membership.seat].address
        options = c10d.ProcessGroupGloo._Options()
        options._timeout = _COLLECTIVE_TIMEOUT
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname=address)]
        return c10d.ProcessGroupGloo(store, index, size, options)

    def _open_device(self, name: str) -> core.Hardware:
        self._device = device = hardware.take_device(name, self._share)
        return core.Hardware(
            device,
            hardware.free_bytes(device, self._share),
            hardware.has_bfloat16(device),
            Recorder().capture if device.type == "cuda" else None,
        )


def _open_tokenizer(text: str) -> Callable[[list[list[int]]], list[str]]:
    import tokenizers

    decode = functools.partial(
        tokenizers.Tokenizer.from_str(text).decode, skip_special_tokens=False
    )
    return lambda tails: [decode(tail) for tail in tails]
