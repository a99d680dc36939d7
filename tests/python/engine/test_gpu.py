"""Training and serving on this machine's GPUs, as `make gpu-check` runs them.

Where there is no GPU, the same tests run the GPU's kernels on the CPU, with stand-ins.
"""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request

import pytest
import torch

import gpu_stand_ins
import tiny
import truth
from locations import SUPPORT
from rollmesh._engine import core
from rollmesh.config.recipe import Settings
from rollmesh.distributed.launch import Workers, open_thread_worker, open_workers

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
WORKERS = min(GPUS, 4) or 4
GRAPHS, ADAMW = "a CUDA graph", "the fused AdamW"
RATE = 1e-3
# Every fast path accepts bfloat16, AdamW, SiLU and a head size of 16. A CUDA graph is replayed only
# after several decoding steps, so the samples are long.
SIZES = {"head_dim": 16, "num_hidden_layers": 4}
SETTINGS = (
    f"device={DEVICE}",
    "kernels=cuda",
    "dtype=bfloat16",
    f"optimizer={{lr: {RATE}, weight_decay: 0}}",
    "sampling={max_new_tokens: 20, ignore_eos: true}",
)
# The placements of `train` and of `generate`.
LAYOUTS = {
    "dp": [{"workers": [0, 1]}] * 2,
    "tp": [{"workers": [0, 1], "tp": 2}] * 2,
    "pp": [{"workers": [0, 1], "pp": 2}] * 2,
    "sharded dp and tp in reverse order": [
        {"workers": [1, 0], "shard_weights": True},
        {"workers": [1, 0], "tp": 2},
    ],
    "calls apart": [{"workers": [1]}, {"workers": [0]}],
    "dp and tp without GPU 0": [{"workers": [1, 2]}, {"workers": [2, 1], "tp": 2}],
    "dp x pp, and dp x tp": [
        {"workers": [0, 1, 2, 3], "pp": 2},
        {"workers": [0, 1, 2, 3], "tp": 2},
    ],
}


@pytest.fixture
def lone_worker():
    with (
        contextlib.nullcontext() if GPUS else gpu_stand_ins.install(),
        open_thread_worker() as workers,
    ):
        yield workers


@pytest.fixture(scope="module")
def several_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preload")
    (folder / "with_stand_ins.py").write_text(
        "import gpu_stand_ins\ninstalled = gpu_stand_ins.install()\n"
    )
    settings = Settings(model="any", device=DEVICE, workers=WORKERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}:{SUPPORT}", prepend=os.pathsep)
        with open_workers(settings, None, preload=() if GPUS else ["with_stand_ins"]) as started:
            started.collect_logs(None)
            yield Workers(started.pool)


def list_fallbacks(usage, *, trains, replays):
    """Returns a message for each fast path that a worker should have taken but did not."""
    if not usage:
        return ["the GPU's kernels did not run"]
    faults = []
    for name, path in usage.items():
        if path.failure:
            faults.append(path.failure)
        # Prefill runs without a CUDA graph, and so do the first passes at each batch size.
        elif path.plain and name != GRAPHS:
            faults.append(f"the reference ran in place of {name}")
        elif not path.fast and {GRAPHS: replays, ADAMW: trains}.get(name, True):
            faults.append(f"{name} never ran")
    return faults


def check_step(project, workers, train, generate, *settings):
    """One update must take every fast path, and follow the gradient that transformers gives."""
    project.set_model("llama", SIZES)
    placement = json.dumps({"train": train, "generate": generate})
    run = project.train(*SETTINGS, f"placement={placement}", *settings, on=workers)

    usages = core.count_fast_paths(workers.pool)
    for rank in {*train["workers"], *generate["workers"]}:
        replays = rank in generate["workers"] and "tp" not in generate
        faults = list_fallbacks(usages[rank], trains=rank in train["workers"], replays=replays)
        assert not faults, f"worker {rank}: {'; '.join(faults)}"

    maths, model = truth.Maths(), project.model
    for sample in run.samples:
        exact = truth.log_probs(model, sample, truth.kept_ids(model, sample, tiny.KNOWN_IDS))
        assert sample["logprobs"] == pytest.approx(exact.tolist(), abs=0.1)
        sample["logprobs"] = exact.tolist()
    maths.policy_loss(model, maths.prepare(run.samples, lambda _: model)).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    assert run.metrics[0]["grad_norm"] == pytest.approx(norm, rel=0.05)
    assert run.metrics[0]["logprob_gap"] < 0.1
    trained = dict(run.model().named_parameters())
    for name, start in model.named_parameters():
        # AdamW's first step moves each weight by the rate, against its gradient's sign.
        descent = ((start - trained[name]) * start.grad).sum() / (RATE * start.grad.abs().sum())
        assert descent.item() == pytest.approx(1, abs=0.03), name


@pytest.mark.parametrize("offload", [False, True])
def test_one_worker_takes_every_fast_path(project, lone_worker, offload):
    own = {"workers": [0], "offload": offload}
    check_step(project, lone_worker, own, own)


def fits(layout):
    return all(max(call["workers"]) < WORKERS for call in layout)


if WORKERS > 1:

    @pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if fits(layout)])
    def test_several_workers_take_every_fast_path(project, several_workers, name):
        check_step(project, several_workers, *LAYOUTS[name])


def test_activation_reuse_is_refused(project, lone_worker):
    assert "placement.train.reuse_tokens" in project.refusal(
        *SETTINGS, "placement.train.reuse_tokens=100"
    )


@contextlib.contextmanager
def serve(project, *flags):
    server = project.command("serve", "model", "--port=0", "--name=m", f"--device={DEVICE}", *flags)
    try:
        yield server
    finally:
        server.terminate()
        print(server.communicate(timeout=60)[1])


if GPUS:

    def test_weights_round_to_the_same_bits_as_on_a_cpu():
        source = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0))
        results = [
            torch.empty_like(source, dtype=torch.bfloat16, device=at) for at in ("cpu", DEVICE)
        ]
        for result in results:
            core.copy_weights(result, source)
        assert results[0].equal(results[1].cpu())

    @pytest.mark.parametrize("split", ["--pp=2", *(["--tp=2"] if GPUS > 1 else [])])
    def test_a_split_model_serves_the_tokens_of_transformers(project, split):
        prompt = tiny.encode("the quick brown fox")
        body = {"model": "m", "prompt": prompt, "temperature": 0, "return_token_ids": True}
        with serve(project, "--dtype=float32", split) as server:
            request = urllib.request.Request(
                f"{server.stdout.readline().strip()}/v1/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.urlopen(request, timeout=120) as response:
                ids = json.load(response)["choices"][0]["token_ids"]
        logits = project.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        assert ids
        assert ids == logits[:, : tiny.KNOWN_IDS].argmax(-1).tolist()

    def test_tp_on_one_gpu_is_refused(project, monkeypatch):
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
        with serve(project, "--tp=2") as server:
            assert server.wait(120) == 2
            assert "--tp" in server.stderr.read()

else:

    def see_one_key_more(queries, keys, values, window, attend=gpu_stand_ins.attend):
        return attend(queries, keys, values, window and window + 1)

    def record_nothing(work):
        work()
        return lambda: None

    def refuse_to_record(work):
        raise RuntimeError("no capture")

    @pytest.mark.parametrize(
        ("name", "fault", "message"),
        [
            ("attend", see_one_key_more, "flash attention fails its check"),
            ("capture", record_nothing, "a CUDA graph fails its check"),
            ("capture", refuse_to_record, "a CUDA graph fails its check"),
        ],
    )
    def test_the_gpu_check_fails_if_a_fast_path_is_faulty(
        project, lone_worker, monkeypatch, name, fault, message
    ):
        monkeypatch.setattr(gpu_stand_ins, name, fault)
        with pytest.raises(AssertionError, match=message):
            check_step(project, lone_worker, *[{"workers": [0]}] * 2)

    @pytest.mark.parametrize(
        ("setting", "message"),
        [
            ("dtype=float32", "in place of flash attention"),
            ("optimizer.name=sgd", "in place of the fused AdamW"),
            ("sampling.max_new_tokens=3", "a CUDA graph never ran"),
            ("kernels=reference", "kernels did not run"),
        ],
    )
    def test_the_gpu_check_fails_if_a_fast_path_is_not_used(project, lone_worker, setting, message):
        with pytest.raises(AssertionError, match=message):
            check_step(project, lone_worker, *[{"workers": [0]}] * 2, setting)

    def test_the_gpu_check_fails_if_a_test_is_skipped(tmp_path):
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
