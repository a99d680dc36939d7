"""Pretend GPUs, on which the engine's GPU code runs on a CPU. tests/gpu/emulator implements them.

`python -m pretend_gpu serve ...` runs a `rollmesh` command on them.
"""

import contextlib
import dataclasses
import datetime
import functools
import importlib.util
import itertools
import json
import os
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from locations import REPOSITORY, SUPPORT
from rollmesh._engine import core
from rollmesh.distributed import cuda_graphs, hardware, local_launcher, worker_hooks
from rollmesh.kernels.compiler import Compiler
from rollmesh.planning import calibration

LIBRARY = REPOSITORY / "build/dev/tests/gpu/emulator/rollmesh_pretend_gpu.so"
GPUS = 8
# Worker processes inherit these variables.
CAPABILITY, _FREE_BYTES, _LOG_FOLDER = (
    f"PRETEND_GPU_{name}" for name in ("CAPABILITY", "FREE_BYTES", "LOG_FOLDER")
)
NEWER_GPU = "PRETEND_GPU_NEWER"  # the index of a GPU that claims to be of a later generation
# It ends a deadlock, and leaves a peer the time to compile its kernels.
_COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=3)
# The planner gets speeds like an H100's, since measuring them in the interpreter would take hours.
_SPEEDS = {
    **dict.fromkeys(("flops", "attention_flops"), 6e14),
    **dict.fromkeys(("narrow_flops", "decoding_flops"), 4e13),
    **dict.fromkeys(("logits", "weights", "link", "messages"), 1e11),
    **dict.fromkeys(("wide_tokens", "inputs", "outputs"), 4096),
    "narrow_tokens": 16,
    "bandwidth": 3e12,
    "host_link": 2e10,
    "sums": 5e4,
}


class Traffic(NamedTuple):
    """The bytes that a kernel moved from and to the allocation of `size` bytes at `address`."""

    address: int
    size: int
    loaded: int
    stored: int


@dataclasses.dataclass(frozen=True)
class Entry:
    """One thing that a pretend GPU did.

    | `kind`          | `name`                                            | other fields          |
    |-----------------|---------------------------------------------------|-----------------------|
    | kernel          | the Triton kernel                                 | traffic               |
    | operator        | the ATen operator, such as "add" for `add_`       | input_bytes and so on |
    | copy            | host_to_device, device_to_host, device_to_device  | bytes                 |
    | collective      | such as allreduce, send or coalesced              | bytes sent to peers   |
    | wait            | what made the host wait, such as event or nonzero |                       |
    | capture, replay |                                                   | inside                |
    """

    kind: str
    name: str
    bytes: int
    input_bytes: int  # of the largest tensor that the operator only reads
    output_bytes: int  # of the largest tensor that it writes
    is_nondeterministic: bool  # on CUDA
    traffic: list[Traffic]
    inside: "Log"


class Log(list):
    """Entries in the order in which they happened."""

    def of(self, kind, name=None):
        return Log(each for each in self if each.kind == kind and name in (None, each.name))

    def names(self):
        return [each.name for each in self]

    def bytes(self):
        return sum(each.bytes for each in self)

    def unrolled(self):
        """Returns the log with each replay's work in place of the replay."""
        parts = (each.inside if each.kind == "replay" else [each] for each in self)
        return Log(itertools.chain.from_iterable(parts))

    def launches(self):
        """Returns what ran as a kernel or as a copy within the GPU, in replays too."""
        return Log(
            each
            for each in self.unrolled()
            if each.kind in ("kernel", "operator", "collective") or each.name == "device_to_device"
        )


def _parse_entry(fields):
    traffic = [Traffic(*each) for each in fields["traffic"]]
    return Entry(**fields | {"traffic": traffic, "inside": Log(fields["inside"])})


class Counters:
    """Reads the logs of this process's pretend GPU and of its workers'. Worker i has GPU i."""

    def __init__(self):
        self.reset()

    def reset(self):
        for gpu in range(GPUS):
            _log_path(gpu).write_bytes(b"")

    def read(self, gpu=0):
        """Returns what the GPU has done since the last reset."""
        whole_lines = _log_path(gpu).read_text().split("\n")[:-1]
        return Log(json.loads(line, object_hook=_parse_entry) for line in whole_lines)


def _log_path(gpu):
    if _LOG_FOLDER not in os.environ:
        os.environ[_LOG_FOLDER] = _temporary_folder().name
    return Path(os.environ[_LOG_FOLDER], f"gpu-{gpu}.jsonl")


@functools.cache
def _temporary_folder():
    return tempfile.TemporaryDirectory(prefix="pretend-gpu-")


@functools.cache
def load():
    """Registers the device type "pretend" with torch, which must precede any backward pass."""
    if not LIBRARY.exists():
        raise FileNotFoundError(f"{LIBRARY} has not been built. Run `make emulate`.")
    torch.utils.rename_privateuse1_backend("pretend")
    module = types.ModuleType("torch.pretend")
    module.is_available = lambda: True
    module.device_count = lambda: GPUS
    module.current_device = torch.accelerator.current_device_index
    # torch.manual_seed calls these. Random operators use the CPU's generator.
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda _: None
    torch._register_device_module("pretend", module)
    spec = importlib.util.spec_from_file_location(LIBRARY.stem, LIBRARY)
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return library


def find_capability():
    return int(os.environ.get(CAPABILITY, "90"))


def open_device(index=0, capability=None):
    """Makes a pretend GPU the one that this process uses, and the calling thread's current one."""
    load().open_device(index, capability or find_capability(), str(_log_path(index)))
    return torch.device("pretend", index)


@contextlib.contextmanager
def only_logging():
    """Meanwhile, this process's kernels do not run, and neither does ATen on large tensors.

    New memory holds zeros, and takes no RAM until it is written, so shapes may have any size.
    """
    load().set_executing(False)
    try:
        yield
    finally:
        load().set_executing(True)


class _Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    _pools = itertools.count(1)

    def __init__(self):
        self._graph = load().Graph()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode == "thread_local", "no other mode is emulated"
        self._pool = pool or next(self._pools)
        self._graph.begin_capture(self._pool)

    def capture_end(self):
        self._graph.end_capture()

    def pool(self):
        return self._pool

    def replay(self):
        self._graph.replay()


@contextlib.contextmanager
def _use_stream(stream):
    previous = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)


# The part of `torch.cuda` that captures graphs.
cuda = types.SimpleNamespace(
    CUDAGraph=_Graph,
    Stream=lambda: torch.Stream("pretend"),
    stream=_use_stream,
    mem_get_info=lambda: (0, 1),
    empty_cache=lambda: None,
)


def open_graph_recorder():
    with mock.patch.object(cuda_graphs, "torch", types.SimpleNamespace(cuda=cuda)):
        return cuda_graphs.CudaGraphRecorder()


def make_runtime(device, compiler):
    """Returns a runtime of its own for a `Compiler`, whose `image` must be "ptx"."""
    return core.GpuRuntime(
        device=device,
        capability=compiler.capability,
        driver=str(LIBRARY),
        stream_library=str(LIBRARY),
        compile=compiler.compile,
        capture=open_graph_recorder().capture,
    )


@functools.cache
def open_runtime(device):
    """Returns the runtime that the process's workers share, as `open_gpu_runtime` does."""
    compiler = Compiler(find_capability(), image="ptx")
    if str(device.index) == os.environ.get(NEWER_GPU):
        compiler = types.SimpleNamespace(capability=100, compile=compiler.compile)
    return make_runtime(device, compiler)


def make_backend(store, index, size, timeout=_COLLECTIVE_TIMEOUT):
    """Returns the stand-in for an NCCL group, which moves its bytes with Gloo on loopback."""
    gloo = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return load().make_backend(gloo(store, index, size, options))


def _list_visible_gpus():
    return [f"GPU-pretend-{gpu}" for gpu in range(GPUS)]


def install():
    """Until the result is closed, workers that this process starts get a pretend GPU each.

    That holds for `device: cuda` and `device: auto`, and for a thread as for local processes.
    """
    load()
    stack = contextlib.ExitStack()

    def replace(owner, name):
        """Replaces a function with the decorated one, which is given the original first."""
        original = getattr(owner, name)
        return lambda function: stack.enter_context(
            mock.patch.object(owner, name, lambda *rest: function(original, *rest))
        )

    @replace(hardware, "take_device")
    def _(original, name, resources):
        return original(name, resources) if name == "cpu" else open_device(resources.gpu)

    @replace(hardware, "free_bytes")
    def _(original, device, resources):
        if device.type == "cpu":
            return original(device, resources)
        return int(os.environ.get(_FREE_BYTES, 8 << 30)) // len(resources.gpu_workers)

    @replace(worker_hooks.WorkerHooks, "make_backend")
    def _(original, hooks, membership, *group):
        on_cpu = hooks._device.type == "cpu"
        return original(hooks, membership, *group) if on_cpu else make_backend(*group)

    @replace(worker_hooks, "_make_nccl_link")
    def _(_original, store, index, _device):
        return make_backend(store, index, 2)

    @replace(worker_hooks, "open_image_encoder")
    def _(original, description, _device):
        return original(description, torch.device("cpu"))  # A pretend GPU has no convolution.

    @replace(calibration, "_find_speeds")
    def _(original, pool, devices, bfloat16):
        return original(pool, devices, bfloat16) if devices.type == "cpu" else _SPEEDS

    @replace(local_launcher.LocalLauncher, "__init__")
    def _(original, launcher, all_credentials):
        preloading = [
            dataclasses.replace(each, preload=("pretend_worker", *each.preload))
            for each in all_credentials
        ]
        _log_path(0)  # The workers must inherit the folder.
        path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            original(launcher, preloading)

    stack.enter_context(mock.patch.object(hardware, "list_visible_gpus", _list_visible_gpus))
    stack.enter_context(mock.patch.object(worker_hooks, "open_gpu_runtime", open_runtime))
    return stack


if __name__ == "__main__":
    from rollmesh.cli import main

    with install():
        main()
