"""The pretend GPU refuses what CUDA refuses, and counts what it does."""

import ctypes
import datetime
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as functional

import pretend_gpu
from locations import SUPPORT

pytestmark = pytest.mark.pretend

# Each thread doubles one float32 value in place.
DOUBLE = b"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry double_values(.param .u64 values)
{
  .reg .b32 %r<3>;
  .reg .b64 %rd<4>;
  ld.param.u64 %rd1, [values];
  mov.u32 %r1, %tid.x;
  mul.wide.u32 %rd2, %r1, 4;
  add.s64 %rd3, %rd1, %rd2;
  ld.global.b32 %r2, [%rd3];
  add.f32 %r2, %r2, %r2;
  st.global.b32 [%rd3], %r2;
  ret;
}
"""


class Doubler:
    """Launches `DOUBLE` through the stand-in for the driver."""

    def __init__(self):
        self.driver = ctypes.CDLL(str(pretend_gpu.LIBRARY))
        module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), DOUBLE)
        self.call("cuModuleGetFunction", ctypes.byref(self.function), module, b"double_values")

    def call(self, name, *arguments):
        if status := getattr(self.driver, name)(*arguments):
            text = ctypes.c_char_p()
            self.driver.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(text.value.decode())

    def __call__(self, values, threads=32, grid=(1, 1, 1), shared=0, overlaps=False):
        stream, address = ctypes.c_void_p(), ctypes.c_void_p(values.data_ptr())
        self.call("aoti_torch_get_current_cuda_stream", 0, ctypes.byref(stream))
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
        overlap = (ctypes.c_int * 18)(6, 0, overlaps)
        sizes = (*grid, threads, 1, 1, shared)
        config = struct.pack("7IPPI", *sizes, stream.value or 0, ctypes.addressof(overlap), 1)
        self.call("cuLaunchKernelEx", config, self.function, parameters, None)


@pytest.fixture
def double(device):
    return Doubler()


@pytest.fixture
def capture(device):
    return pretend_gpu.open_graph_recorder().capture


def summarise(log):
    return [(each.kind, each.name) for each in log]


def test_new_memory_is_aligned_poisoned_and_out_of_the_hosts_reach(device):
    for size in (3, 3 << 20):
        values = torch.empty(size, device=device)
        assert values.data_ptr() % 256 == 0
        assert values.isnan().all()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        begin, end = (int(each, 16) for each in span.split("-"))
        assert not begin <= values.data_ptr() < end or access.startswith("---")


def test_operators_and_autograd_agree_with_the_cpu(device):
    def compute(x):
        x = x.detach().requires_grad_()
        y = functional.layer_norm(functional.silu(x @ x.mT), [6])[None]
        y = functional.scaled_dot_product_attention(y, y, y, y[0, 0] > -1)
        y.index_select(1, torch.tensor([1, 1, 0], device=x.device)).abs().sum().backward()
        out = x.new_empty(0)
        torch.cat([x.grad, x.detach()], out=out)
        out[1:, ::2].mul_(2)
        return out

    x = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute(x.to(device)).cpu(), compute(x), rtol=1e-4, atol=1e-4)


def test_bfloat16_products_accumulate_in_float32(device):
    a = torch.randn(5, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact, a = a.float() @ a.float().T, a.to(device)
    total = torch.mm(a, a.T, torch.float32)
    torch.addmm(total, a, a.T, torch.float32, alpha=2, out=total)
    torch.testing.assert_close(total.cpu(), 3 * exact)
    with pytest.raises(RuntimeError, match="cannot give"):
        torch.mm(a, a.T.float(), torch.float32)


def test_a_storage_can_be_freed_and_resized(device):
    values = torch.arange(4.0, device=device)
    values.untyped_storage().resize_(32)
    assert values.resize_(6).tolist()[:4] == [0, 1, 2, 3]
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0"):
        values.sum()


def test_host_tensors_and_other_gpus_are_refused(device):
    values = torch.ones(3, device=device)
    assert (values * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        values.index_select(0, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="has opened GPU 0"):
        torch.empty(1, device="pretend:1")


def test_the_log_lists_launches_copies_and_waits_in_order(device, double, counters):
    values = torch.ones(40).to(device, non_blocking=True)
    double(values.view(2, 20).t())
    values.index_add_(0, values.nonzero()[:, 0], values.clone())[0].item()
    log = counters.read()
    assert summarise(log) == [
        ("copy", "host_to_device"),
        ("kernel", "double_values"),
        ("wait", "nonzero"),
        ("operator", "nonzero"),
        ("copy", "device_to_device"),
        ("operator", "index_add"),
        ("wait", "_local_scalar_dense"),
        ("copy", "device_to_host"),
    ]
    assert log.of("copy").bytes() == 160 + 160 + 4
    assert log[1].traffic == [(values.data_ptr(), 160, 128, 128)]
    assert (log[3].input_bytes, log[3].output_bytes) == (160, 320)
    assert [each.name for each in log if each.is_nondeterministic] == ["index_add"]


def test_a_download_arrives_only_with_a_wait_that_follows_it(device):
    early, late = torch.Event(device), torch.Event(device)
    early.record()
    host = torch.ones(3, device=device).to("cpu", non_blocking=True)
    late.record()
    assert host.is_pinned()
    early.synchronize()
    assert host.isnan().all()
    late.synchronize()
    assert host.tolist() == [1, 1, 1]


def test_changing_the_source_of_an_upload_in_flight_is_caught(device):
    host = torch.ones(3).pin_memory()
    host.to(device, non_blocking=True)
    host.zero_()
    with pytest.raises(RuntimeError, match="pinned memory was changed"):
        torch.accelerator.synchronize()


def test_the_driver_refuses_bad_launches(device, double):
    values = torch.ones(32, device=device)
    for options, message in [
        ({"grid": (0, 1, 1)}, "grid"),
        ({"grid": (1, 65536, 1)}, "grid"),
        ({"threads": 2048}, "threads"),
        ({"shared": 49 << 10}, "shared memory"),
        ({"overlaps": True}, "does not begin by waiting"),
        ({"threads": 64}, "double_values"),  # The interpreter finds the access out of bounds.
    ]:
        with pytest.raises(RuntimeError, match=message):
            double(values, **options)
    double.call("cuFuncSetAttribute", double.function, 8, 49 << 10)
    double(values, shared=49 << 10)
    with pytest.raises(RuntimeError, match="shared memory"):
        double.call("cuFuncSetAttribute", double.function, 8, 228 << 10)


def test_work_that_is_only_logged_takes_no_memory(device, double, counters):
    values, before = torch.ones(32, device=device), psutil.Process().memory_info().rss
    with pretend_gpu.only_logging():
        double(values)
        large = torch.zeros(1 << 16, 1 << 16, device=device)
        assert (large @ large).clone().shape == large.shape
    assert counters.read().launches().names()[-4:-2] == ["double_values", "zero"]
    assert values.tolist() == [1] * 32
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_graph_runs_only_when_replayed_with_the_numbers_it_captured(
    device, double, capture, counters
):
    values, factor, results = torch.ones(32, device=device), torch.tensor(3.0), []
    picks = torch.tensor([0, 31], device=device)

    def work():
        double(values)
        results.append((values * factor).index_select(0, picks))

    replay = capture(work)
    assert values.tolist() == [1] * 32
    assert results[0].isnan().all()
    factor.zero_()
    counters.reset()
    replay()
    replay()
    log = counters.read()
    assert results[0].tolist() == [12, 12]
    assert summarise(log) == [("replay", "")] * 2
    assert log.launches().names() == ["double_values", "mul", "index_select"] * 2


def test_a_capture_refuses_waits_pageable_memory_and_other_streams(device, capture):
    values = torch.ones(3, device=device)

    def use_another_stream():
        with pretend_gpu.cuda.stream(pretend_gpu.cuda.Stream()):
            values.neg_()

    for work, message in [
        (values[0].item, "waits"),
        (torch.accelerator.synchronize, "waits"),
        (lambda: values.copy_(torch.ones(3), non_blocking=True), "pageable"),
        (use_another_stream, "another stream"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            capture(work)


def test_a_graph_keeps_its_pool_alive_but_not_its_inputs(device, capture):
    values, kept = torch.ones(3, device=device), []
    first = capture(lambda: kept.append(values + 1 + 1))
    second = capture(lambda: kept.append(values * 5))
    second()
    assert kept[1].tolist() == [5, 5, 5]
    first()
    assert kept[0].tolist() == [3, 3, 3]
    # The second graph's output may lie where the first graph keeps a temporary.
    assert kept[1].isnan().all()
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        first()


def on_ranks(size, work, seconds=30):
    """Runs `work(backend, rank)` for each rank of a group, on a thread and a stream of its own."""
    store = torch.distributed.HashStore()

    def run(rank):
        backend = pretend_gpu.make_backend(store, rank, size, datetime.timedelta(seconds=seconds))
        with pretend_gpu.cuda.stream(pretend_gpu.cuda.Stream()):
            # The backend is returned too, since its peers need it until they have finished.
            return work(backend, rank), backend

    with ThreadPoolExecutor(size) as threads:
        return [result for result, _ in threads.map(run, range(size))]


def test_collectives_deliver_at_their_wait(device, counters):
    def work(backend, rank):
        own = torch.arange(3.0, device=device) + 10 * rank
        total, whole, part, swapped = own.clone(), own.new_empty(9), own.new_empty(1), own.clone()
        works = [
            backend.allreduce([total]),
            backend._allgather_base(whole, own),
            backend._reduce_scatter_base(part, own),
            backend.alltoall_base(swapped, own, [], []),
        ]
        assert total.isnan().all()
        for each in works:
            each.wait()
        backend.broadcast(own, 2).wait()
        backend.barrier()
        return [each.tolist() for each in (total, whole[::3], part, swapped, own)]

    assert on_ranks(3, work)[1] == [[30, 33, 36], [0, 10, 20], [33], [1, 11, 21], [20, 21, 22]]
    assert counters.read().of("collective", "allgather").bytes() == 3 * 2 * 12


def test_sends_match_in_order_whatever_their_tags(device):
    def work(backend, rank):
        first, second = (torch.full([1], value + rank, device=device) for value in (1.0, 5.0))
        for values, tag in ((first, rank), (second, 1 - rank)):
            (backend.recv if rank else backend.send)([values], 1 - rank, tag).wait()
        return first.item(), second.item()

    assert on_ranks(2, work) == [(1, 5)] * 2


def test_ranks_that_both_send_first_are_stuck_unless_they_coalesce(device):
    def swap(backend, rank, *, coalesces):
        own, other = torch.full([1], rank, device=device), torch.full([1], -1, device=device)
        if coalesces:
            backend._start_coalescing()
        backend.send([own], 1 - rank, 0)
        work = backend.recv([other], 1 - rank, 0)
        (backend._end_coalescing() if coalesces else work).wait()
        return other.item()

    assert on_ranks(2, lambda *where: swap(*where, coalesces=True)) == [1, 0]
    with pytest.raises(RuntimeError, match=r"Timed out|closed"):
        on_ranks(2, lambda *where: swap(*where, coalesces=False), seconds=1)


def test_a_collective_replays_from_a_graph(device):
    def work(backend, rank):
        values = torch.full([2], rank + 1.0, device=device)
        backend.barrier()
        graph = pretend_gpu.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        backend.allreduce([values.mul_(2)]).wait()
        graph.capture_end()
        graph.replay()
        graph.replay()
        return values.tolist()

    assert on_ranks(2, work) == [[24, 24]] * 2


def test_a_skipped_test_fails_the_run(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_runs(): pass\ndef test_skips(): pytest.skip()\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no_skips", "test_it.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(SUPPORT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "did not run: test_it.py::test_skips" in done.stdout
