"""The trainer's log-probabilities are exactly those of the sampler, with or without reuse."""

import json

import pytest
import torch

import tiny
import truth
from projects import TRUNCATED, overrides
from rollmesh._engine import core

TUNED_KERNELS = core.available_kernels(torch.device("cpu"))[:-1]


@pytest.mark.parametrize("kernels", TUNED_KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gpt2"])
def test_the_logprob_gap_is_exactly_zero(project, family, dtype, kernels):
    project.set_model(family)
    run = project.train(
        "steps=3",
        "optimizer.lr=1e-2",
        "sampling.max_new_tokens=40",
        f"dtype={dtype}",
        f"kernels={kernels}",
        "placement.train.reuse_tokens=0",
        *overrides("sampling", TRUNCATED),
    )
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0, 0]
    assert all(step["trained_tokens"] > 0 for step in run.metrics)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_sampler_uses_the_updated_weights(project, dtype):
    settings = ("batch.rows=5", "optimizer.lr=0.05", f"dtype={dtype}")
    updated = project.train(*settings).model()
    second_step = [
        sample for sample in project.train(*settings, "steps=2").samples if sample["step"] == 2
    ]

    def distance(model):
        return max(
            (
                truth.log_probs(model, s, truth.kept_ids(model, s, tiny.KNOWN_IDS))
                - torch.tensor(s["logprobs"])
            )
            .abs()
            .max()
            for s in second_step
        )

    assert distance(updated) < 0.05 < 1 < distance(project.model)


def test_samples_do_not_depend_on_batch_order_layout_or_threads(project):
    def bits(*settings):
        run = project.train("batch.rows=5", *overrides("sampling", TRUNCATED), *settings)
        return {(s["row"], s["sample"]): (s["completion_ids"], s["logprobs"]) for s in run.samples}

    together = bits()
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert (
            bits(
                "placement.generate={micro_batch_tokens: 3, cache_tokens: 64}", "data.shuffle=false"
            )
            == together
        )
    finally:
        torch.set_num_threads(threads)
    alone = bits("batch={rows: 1, samples: 1}")
    assert len(alone) == 1
    assert alone.items() <= together.items()
    assert bits("seed=1") != together


def test_a_row_gets_new_sampling_noise_in_each_step(project):
    project.set_rows([{"prompt": "a"}])
    run = project.train("steps=2", "batch.rows=1", "optimizer.lr=0")
    first, second = (run.column("completion_ids", step) for step in (1, 2))
    assert not [ids for ids in first if ids in second]


@pytest.mark.quick
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_reusing_the_samplers_activations_changes_no_bit(project, family):
    project.set_model(family)
    index = list(tiny.FAMILIES).index(family)
    settings = ["steps=2", f"dtype={('float32', 'bfloat16')[index % 2]}", "optimizer.lr=0.01"]
    settings += ["lora.rank=2"] * (index % 3 == 0)
    settings += ["placement.train.micro_batch_tokens=48", "placement.generate.cache_tokens=96"] * (
        index < 4
    )
    none, some, everything = (
        project.train(*settings, f"placement.train.reuse_tokens={tokens}")
        for tokens in (0, 90, 1000)
    )
    assert [step["logprob_gap"] for step in none.metrics] == [0, 0]
    assert (
        json.loads((none.path / "plan.json").read_text())["placement"]["train"]["reuse_tokens"] == 0
    )
    assert 0 < some.metrics[0]["reused_tokens"] < everything.metrics[0]["reused_tokens"]
    for run in some, everything:
        assert run.samples == none.samples
        assert torch.equal(run.change(project.model), none.change(project.model))


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("layout", ["pp: 2", "pp: 2, tp: 2"])
def test_reused_activations_are_checked_in_a_pipeline(project, workers, layout, is_tied):
    project.set_model("llama", {"tie_word_embeddings": is_tied})
    mesh = f"workers: {[0, 1, 2, 3] if ',' in layout else [0, 1]}, {layout}"
    none, everything = (
        project.train(
            "steps=4",
            "optimizer.lr=0.01",
            f"placement.generate={{{mesh}}}",
            f"placement.train={{{mesh}, micro_batch_tokens: 48, reuse_tokens: {tokens}}}",
            on=workers,
        )
        for tokens in (0, 1000)
    )
    assert all(step["reused_tokens"] > 0 for step in everything.metrics)
    assert [step["logprob_gap"] for step in everything.metrics] == [0] * 4
    assert everything.samples == none.samples
