"""Faults planted in the kernels, which the tests and the self-check at start-up must catch."""

import importlib
import re
import types
from pathlib import Path

import pytest

import pretend_gpu
import rollmesh.kernels
from kernel_checks import (
    BFLOAT16,
    FLOAT32,
    OTHER_BITS,
    check_prefill_against_decoding,
    check_product_in_batches,
)
from rollmesh._engine import core
from rollmesh.distributed import worker_hooks
from rollmesh.kernels.compiler import Compiler

pytestmark = pytest.mark.pretend

LOOP = "depth = first + tl.arange(0, block_inputs)"
BACKWARDS = LOOP.replace("first", "(inputs - 1) // block_inputs * block_inputs - first")
ODD = "(tl.arange(0, block_keys) % 2)"
EVEN_THEN_ODD = f"fixed_sum(weights * (1 - {ODD})) + fixed_sum(weights * {ODD})"


@pytest.fixture
def plant(device, tmp_path, monkeypatch, request):
    """Returns a runtime in which the variants that `chooses` accepts have a changed source."""

    def make_runtime(module, old, new, chooses):
        source = Path(*rollmesh.kernels.__path__, f"{module}.py").read_text()
        assert old in source
        planted = re.sub(r"\W", "_", request.node.name)
        (tmp_path / f"{planted}.py").write_text(source.replace(old, new))
        monkeypatch.setattr(
            rollmesh.kernels, "__path__", [*rollmesh.kernels.__path__, str(tmp_path)]
        )
        importlib.invalidate_caches()
        compiler = Compiler(pretend_gpu.find_capability(), "ptx")

        def compile_changed(variant):
            own_module, _, function = variant.kernel.partition(".")
            if own_module == module and chooses(variant):
                kernel = f"{planted}.{function}"
                variant = core.KernelVariant(kernel, variant.tile, variant.parameters)
            return compiler.compile(variant)

        changed = types.SimpleNamespace(capability=compiler.capability, compile=compile_changed)
        return pretend_gpu.make_runtime(device, changed)

    return make_runtime


def test_a_product_that_sums_few_rows_backwards_is_caught(plant, device):
    runtime = plant("linear", LOOP, BACKWARDS, lambda variant: "some" in variant.tile)
    kernels = core.open_kernels(device, "cuda", runtime)
    with pytest.raises(AssertionError, match=OTHER_BITS):
        check_product_in_batches(kernels, device, BFLOAT16, [48, 16, 32], 272, 16)
    assert runtime.self_check() == (
        "the matrix product fails its check (a token's result depends on its batch)"
    )


@pytest.mark.parametrize(
    ("name", "module", "old", "new"),
    [
        ("LoRA", "linear", "low * lora_scale", "low"),
        ("a served adapter", "linear", "low * scale", "low"),
        ("a copy", "copies", "source + index", "to + index"),
        ("latent attention", "latent_attention", "total * decay +", "total + 1 +"),
        ("the delta net", "delta_rule", "state *= decay", "state *= 1"),
        ("the experts' layer", "experts", "total * scale", "total * scale * 2"),
    ],
    ids=["lora", "adapter", "copy", "latent", "delta", "experts"],
)
def test_the_self_check_names_a_wrong_operation(plant, name, module, old, new):
    assert plant(module, old, new, lambda _: True).self_check().startswith(f"{name} fails its")


def test_decoding_that_sums_a_block_in_another_order_is_caught(plant, device):
    runtime = plant(
        "attention",
        "fixed_sum(weights)",
        EVEN_THEN_ODD,
        lambda each: "chunks" in each.kernel,
    )
    kernels = core.open_kernels(device, "cuda", runtime)
    with pytest.raises(AssertionError, match=OTHER_BITS):
        check_prefill_against_decoding(kernels, device, FLOAT32, 0)


def test_a_run_with_a_wrong_kernel_says_so_and_uses_torchs_operators(
    plant, project, lone_worker, monkeypatch, counters, capfd
):
    runtime = plant("activation", "values *= ", "values += ", lambda _: True)
    monkeypatch.setattr(worker_hooks, "open_gpu_runtime", lambda _: runtime)
    run = project.train("device=cuda", "dtype=float32", on=lone_worker)
    assert "the activation fails its check" in " ".join(capfd.readouterr().err.split())
    assert set(counters.read().of("kernel").names()) == {"activate", "activate_backward"}
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert run.metrics[0]["grad_norm"] > 0


def test_a_gpu_before_ampere_is_told_apart_without_compiling(device):
    old = types.SimpleNamespace(capability=75, compile=pytest.fail)
    assert "compute capability 7.5" in pretend_gpu.make_runtime(device, old).self_check()
