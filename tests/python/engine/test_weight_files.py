"""Workers read and write weight files themselves, and the controller steps in where they cannot."""

import contextlib
import errno
import os
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import rollmesh
import tiny
from projects import Project
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import Workers, open_thread_worker, open_workers
from rollmesh.models import tensor_files
from rollmesh.models.pretrained import Pretrained
from rollmesh.models.tensor_files import checksum_on_workers, open_tensors, save_tensors
from rollmesh.system import files
from rollmesh.trainer import run_timer
from rollmesh.trainer.run_folder import RunFolder
from rollmesh.trainer.training_loop import run_training

# The MLP's matrices are larger than one chunk.
LARGE = {"intermediate_size": 105_001, "num_hidden_layers": 1}
# This path leads each process to its own working folder, as a path leads each host to its own disk.
OWN_DISK = Path("/proc/self/cwd")
ADAMW = core.OptimizerConfig(
    core.OptimizerKind.adamw,
    core.LrSchedule(0, core.LrDecay.constant, 0, 1),
    0,
    0,
    0.9,
    0.999,
    1e-8,
    True,
)


@pytest.fixture(scope="module")
def their_disk(tmp_path_factory):
    return tmp_path_factory.mktemp("their_disk")


@pytest.fixture(scope="module")
def pool(their_disk):
    """Four worker processes, whose working folder is `their_disk`."""
    recipe = load_recipe(Project(their_disk).recipe, ["workers=4"])
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(their_disk):
            pool = stack.enter_context(open_workers(recipe, None)).pool
        core.open_devices(core.WorkerGroup(pool), "cpu", "auto")
        yield pool


def count_own_bytes():
    """Returns how many bytes this process has read and written with system calls.

    The threads are counted one by one, because the process's total includes its finished children.
    """
    total = 0
    for path in Path("/proc/self/task").glob("*/io"):
        with contextlib.suppress(OSError):  # the thread has ended
            counts = dict(line.split(": ") for line in path.read_text().splitlines())
            total += int(counts["rchar"]) + int(counts["wchar"])
    return total


@contextlib.contextmanager
def limited(processes, limit, value):
    before = [process.rlimit(limit) for process in processes]
    for process, (_, hard) in zip(processes, before, strict=True):
        process.rlimit(limit, (value, hard))
    try:
        yield
    finally:
        for process, limits in zip(processes, before, strict=True):
            process.rlimit(limit, limits)


def list_workers(their_disk):
    found = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.name() == "rollmesh-worker"
        and not process.children()
        and process.cwd() == str(their_disk)
    ]
    assert len(found) == 4
    return found


def create(pool, source, **shape):
    mesh = core.DeviceMesh(list(range(pool.size)), core.MeshShape(**shape))
    model = core.DistributedModel(pool, "policy", source.model, core.Placement(mesh), False, True)
    model.add_optimizer(ADAMW)
    return model


def make_source(folder, family="llama", **sizes):
    tiny.make_model(family, **sizes).save_pretrained(folder)
    return Pretrained(str(folder))


def load(model, folder):
    return model.load(open_tensors(folder.glob("model*.safetensors")), 0)


def save(model, folder, dtype=torch.float32):
    folder.mkdir(exist_ok=True)
    save_tensors(model.weights(), dtype, folder, "model", model.group)
    return folder


def read_weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 stores its matrices transposed
def test_weights_and_moments_keep_their_bytes_from_layout_to_layout(pool, tmp_path, family):
    folder = tmp_path / "start"
    source = make_source(folder, family)
    weights = safetensors.torch.load(read_weights(folder))
    moments = {
        f"{moment}.{name}": torch.rand(tensor.shape)
        for moment in ("mean", "square")
        for name, tensor in weights.items()
    }
    safetensors.torch.save_file(moments, folder / "optimizer.safetensors", {"format": "pt"})
    expected = [read_weights(folder), (folder / "optimizer.safetensors").read_bytes()]
    for number, shape in enumerate([{"tp": 4}, {"dp": 2, "pp": 2}, {"dp": 2, "tp": 2}]):
        model = create(pool, source, **shape)
        assert load(model, folder) == set()
        model.load_moments(open_tensors([folder / "optimizer.safetensors"]))
        folder = save(model, tmp_path / str(number))
        save_tensors(model.moments(), torch.float32, folder, "optimizer", model.group)
        assert [read_weights(folder), (folder / "optimizer.safetensors").read_bytes()] == expected


@pytest.mark.parametrize("lora", [(), ("lora.rank=1",)], ids=["full", "lora"])
def test_a_run_starts_saves_and_resumes_without_its_controller_touching_the_weights(
    project, pool, monkeypatch, lora
):
    project.train(*lora, on=Workers(pool))  # This imports everything, which reads files too.
    project.set_model("llama", {"intermediate_size": 20_000})
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 7 * 10**6)
    monkeypatch.setattr(RunFolder, "write_report", lambda _: None)  # It embeds a large library.
    monkeypatch.setattr(run_timer, "_probe_disk", lambda *_: None)  # It writes a test file.
    settings = [*lora, "batch={rows: 1, samples: 2}", "sampling.max_new_tokens=2", "device=cpu"]
    settings += ["optimizer.lr=1e-2", f"output={project.path / 'run'}"]

    def run(*more):
        monkeypatch.setattr(files, "_known_checksums", {})  # as in a new process
        before = count_own_bytes()
        run_training(load_recipe(project.recipe, [*settings, *more]), Workers(pool))
        # The smallest of the model's large tensors has 3.2 MB.
        assert count_own_bytes() - before < 10**6
        return {path.name: path.read_bytes() for path in project.path.glob("run/model/model*")}

    first = run("placement.train={dp: 2, tp: 2}")
    assert len(first) > 3
    shutil.rmtree(project.path / "run/model")
    assert run("placement.train={dp: 1, tp: 2, pp: 2}") == first


def test_the_controller_gives_the_same_bytes_where_no_worker_can_reach_the_files(
    pool, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = create(pool, make_source(tmp_path / "start", **LARGE), dp=2, tp=2)
    assert load(model, OWN_DISK / "start") == {0, 1, 2, 3}
    assert read_weights(save(model, OWN_DISK / "relayed")) == read_weights(tmp_path / "start")

    model = create(pool, Pretrained(str(tmp_path / "start")), tp=4)
    assert load(model, tmp_path / "start") == set()
    assert read_weights(save(model, tmp_path / "direct")) == read_weights(tmp_path / "start")

    # Workers merge an adapter in chunks, and only if they can read the base too.
    spec = core.with_lora(Pretrained(str(tmp_path / "start")).model, 3, 5)
    factors = {name: torch.randn(shape) for name, shape in core.list_stored_shapes(spec).items()}
    adapters = core.StateDict(core.list_stored_shapes(spec), factors.__getitem__)
    for disk in (tmp_path, OWN_DISK):
        base = open_tensors([disk / "start/model.safetensors"])
        merged = core.merge_adapters(spec, base, adapters)
        save_tensors(merged, torch.float32, tmp_path, "model", model.group)
        saved = safetensors.torch.load(read_weights(tmp_path))
        assert all(torch.equal(saved[name], merged.read(name)) for name in merged.shapes)


def test_another_file_of_the_same_name_size_and_date_is_neither_read_nor_written(
    pool, their_disk, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = make_source(tmp_path / "twin")
    ours, theirs = (disk / "twin/model.safetensors" for disk in (tmp_path, their_disk))
    expected = ours.read_bytes()
    # The one byte that differs is in none of the blocks that a stamp samples.
    other = expected[:-300] + bytes([expected[-300] ^ 1]) + expected[-299:]
    theirs.parent.mkdir()
    theirs.write_bytes(other)
    shutil.copystat(ours, theirs)

    path = OWN_DISK / "twin/model.safetensors"
    checksum_on_workers(pool, [path])
    assert files.checksum(path) == files.Hash(expected).hexdigest()
    model = create(pool, source, tp=4)
    assert load(model, path.parent) == {0, 1, 2, 3}
    save(model, path.parent)
    assert (ours.read_bytes(), theirs.read_bytes()) == (expected, other)


def test_a_worker_that_cannot_open_files_falls_back_alone(pool, their_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 10_000)
    model = create(pool, make_source(tmp_path / "start"), tp=4)
    load(model, tmp_path / "start")
    expected = {path.name: path.read_bytes() for path in save(model, tmp_path / "all").iterdir()}
    model = create(pool, Pretrained(str(tmp_path / "start")), tp=4)
    with limited(list_workers(their_disk)[:1], resource.RLIMIT_NOFILE, 0):
        assert len(load(model, tmp_path / "all")) == 1
        folder = save(model, tmp_path / "three")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == expected
    # A checksum is known only for a file that a worker has written.
    for path in folder.glob("*.safetensors"):
        checksum = files.Hash(expected[path.name]).hexdigest()
        assert files.recall_checksum(path, files.stamp(path)) == checksum


def test_a_disk_that_fills_is_named_and_leaves_the_workers_usable(pool, their_disk, tmp_path):
    model = create(pool, make_source(tmp_path / "start"), tp=4)
    load(model, tmp_path / "start")
    with limited(list_workers(their_disk), resource.RLIMIT_FSIZE, 50_000):
        with (
            limited([psutil.Process()], resource.RLIMIT_FSIZE, 50_000),
            pytest.raises(OSError, match=r"full/model\.safetensors") as caught,
        ):
            save(model, tmp_path / "full")
        assert caught.value.errno == errno.EFBIG
        assert read_weights(save(model, tmp_path / "again")) == read_weights(tmp_path / "start")


def test_a_file_whose_writes_never_reach_the_controller_is_written_again(tmp_path, monkeypatch):
    path = tmp_path / "saved/model.safetensors"

    # The worker calls this when it has finished the file.
    def lose_writes(descriptor):
        path.write_bytes(bytes(os.fstat(descriptor).st_size))
        return "the checksum of what was lost"

    monkeypatch.setattr(files, "checksum_open_file", lose_writes)
    with open_thread_worker() as workers:
        core.open_devices(core.WorkerGroup(workers.pool), "cpu", "auto")
        model = create(workers.pool, make_source(tmp_path / "start"))
        load(model, tmp_path / "start")
        save(model, path.parent)
    assert path.read_bytes() == read_weights(tmp_path / "start")
    assert files.checksum(path) == files.Hash(path.read_bytes()).hexdigest()


def test_a_file_that_changes_after_it_is_opened_is_refused(pool, tmp_path):
    model = create(pool, make_source(tmp_path), tp=4)
    path = tmp_path / "model.safetensors"
    for change in (lambda data: data[:-4] + bytes(4), lambda data: data[:5000]):
        weights = open_tensors([path])
        path.write_bytes(change(path.read_bytes()))
        with pytest.raises(rollmesh.InputError, match=r"model\.safetensors changed while"):
            model.load(weights, 0)


def test_weights_that_a_worker_finds_too_large_for_float16_are_saved_in_float32(pool, tmp_path):
    source = make_source(tmp_path / "start")
    weights = safetensors.torch.load(read_weights(tmp_path / "start"))
    model = create(pool, source, tp=4)
    for value, dtype in ((65504, torch.float16), (65505, torch.float32)):
        weights["model.layers.1.mlp.down_proj.weight"][-1, -1] = -value
        model.load(core.StateDict(model.weights().shapes, weights.__getitem__), 0)
        source.save(model.weights(), "float16", tmp_path, scalar_head=False, writers=model.group)
        assert read_weights(tmp_path) == safetensors.torch.save(
            {name: tensor.to(dtype) for name, tensor in weights.items()}, {"format": "pt"}
        )
        assert Pretrained(str(tmp_path)).config.dtype == dtype
