"""Supplies the Python callbacks that a worker's C++ engine needs, such as opening a device."""

import datetime
import os
import threading
from typing import Any

import torch

from rollmesh._engine import core
from rollmesh.distributed import hardware
from rollmesh.distributed.classifier import open_classifier
from rollmesh.distributed.gpu_runtime import open_gpu_runtime
from rollmesh.distributed.image_encoder import open_image_encoder
from rollmesh.distributed.worker_tokenizer import open_worker_tokenizer
from rollmesh.stages.runtime import open_stage
from rollmesh.system import files

# Heartbeats detect dead and frozen workers much sooner. This timeout only covers a worker that is
# alive but never enters the collective.
_COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=30)
# The most thread blocks that a transfer between two workers may use. Each takes one of the GPU's
# multiprocessors while it runs, and about 10 MiB of buffers for as long as the link is open.
_LINK_BLOCKS = 4
# torch reads this variable when it creates an NCCL group. With 2 it aborts a failed group, and with
# its default of 3 it ends the process.
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# Clusters often set these variables for their network. They can break a job that runs on one host,
# so such a job unsets them.
_NETWORK_VARIABLES = (
    "GLOO_DEVICE_TRANSPORT",
    "NCCL_COMM_ID",
    "NCCL_NET",
    "NCCL_OOB_NET_ENABLE",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SOCKET_IFNAME",
)


def set_nccl_defaults() -> None:
    """Call it before the worker's threads start, since adding a variable can crash their reads."""
    # With this on, a failure of any one group or link makes torch end every worker of the job.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    os.environ.setdefault(_ERROR_HANDLING, "3")


class WorkerHooks:
    def __init__(self, resources: hardware.WorkerResources) -> None:
        self._resources = resources
        self._device = torch.device("cpu")
        # Links are opened on another thread than groups, and both change the environment.
        self._environment_lock = threading.Lock()

    def serve(self, worker: core.Worker) -> None:
        core.run_worker(
            worker,
            self._open_device,
            open_worker_tokenizer,
            lambda name: open_classifier(name, self._device),
            files.checksum_open_file,
            lambda description: open_stage(description, self._device),
            lambda description: open_image_encoder(description, self._device),
            _open_module,
        )

    def make_backend(self, membership: core.Membership, store: Any, index: int, size: int) -> Any:
        """Creates a Gloo or NCCL process group that uses the job's own network interface.

        By default, both would use whichever address the host's name resolves to.
        """
        c10d: Any = torch.distributed
        with self._environment_lock:
            self._choose_network(membership)
            if self._device.type == "cuda":
                return _make_nccl_backend(store, index, size, self._device)
        options = c10d.ProcessGroupGloo._Options()
        options._timeout = _COLLECTIVE_TIMEOUT
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname=membership.address)]
        return c10d.ProcessGroupGloo(store, index, size, options)

    def make_link(self, membership: core.Membership, store: Any, peer: int) -> Any:
        """Creates the NCCL group that carries tensors between this worker's GPU and `peer`'s.

        Returns None if both have the same GPU, which NCCL refuses.
        """
        # A replacement worker's rank is its slot plus a multiple of the number of workers.
        if peer % (len(membership.members) - 1) in self._resources.gpu_workers:
            return None
        with self._environment_lock:
            self._choose_network(membership)
            return _make_nccl_link(store, int(membership.rank > peer), self._device)

    def _choose_network(self, membership: core.Membership) -> None:
        """Sets the network variables. It never unsets its own, which a link may be reading."""
        interface = f"={membership.interface}"
        if len({member.address for member in membership.members.values()}) == 1:
            for name in _NETWORK_VARIABLES:
                if os.environ.get(name) != interface:
                    os.environ.pop(name, None)
        if self._device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def _open_device(self, name: str) -> core.LocalDevice:
        self._device = device = hardware.take_device(name, self._resources)
        return core.LocalDevice(
            device,
            hardware.free_bytes(device, self._resources),
            hardware.has_bfloat16(device),
            None if device.type == "cpu" else open_gpu_runtime(device),
            hardware.free_host_bytes(self._resources),
        )


def _make_nccl_backend(
    store: Any, index: int, size: int, device: torch.device, options: Any = None
) -> Any:
    """Creates an NCCL group bound to `device`. By default, torch picks the GPU from the rank."""
    c10d: Any = torch.distributed
    options = options or c10d.ProcessGroupNCCL.Options()
    options._timeout = _COLLECTIVE_TIMEOUT
    try:
        return c10d.ProcessGroupNCCL(store, index, size, options, device_id=device)
    # torch 2.11 has no `device_id` argument. It connects only at the first collective, so the
    # device can still be bound afterwards.
    except TypeError:
        backend = c10d.ProcessGroupNCCL(store, index, size, options)
        backend.bound_device_id = device
        return backend


def _make_nccl_link(store: Any, index: int, device: torch.device) -> Any:
    """Creates an NCCL group of two that connects at its first transfer, so this never waits."""
    c10d: Any = torch.distributed
    options = c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = _LINK_BLOCKS
    if hasattr(options, "lazy_init"):  # torch 2.11 is always lazy
        options.lazy_init = True
    # A server's worker must outlive the peers of its links.
    for_groups = os.environ[_ERROR_HANDLING]
    os.environ[_ERROR_HANDLING] = "2"
    try:
        return _make_nccl_backend(store, index, 2, device, options)
    finally:
        os.environ[_ERROR_HANDLING] = for_groups


def _open_module(description: str, context: core.ModuleContext) -> core.TransformersModule:
    from rollmesh.transformers_model.runner import open_module

    return open_module(description, context)
