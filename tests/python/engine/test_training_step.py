"""Whole runs against torch's optimisers, and the promise to train on the policy that sampled."""

import json

import pytest
import torch

import tiny
import truth
from projects import overrides
from rollmesh._engine import core

TUNED_KERNELS = core.available_kernels(torch.device("cpu"))[:-1]
TRUNCATED = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}


def test_adamw_with_decay_clipping_and_a_schedule(project):
    settings = {"lr": 1e-3, "weight_decay": 0.5, "max_grad_norm": 0.2, "warmup_steps": 2}
    run = project.train("steps=5", "optimizer.schedule=cosine", *overrides("optimizer", settings))
    assert [step["lr"] for step in run.metrics] == pytest.approx([5e-4, 1e-3, 1e-3, 7.5e-4, 2.5e-4])
    assert all(step["grad_norm"] > 0.2 for step in run.metrics)
    truth.replay(
        run,
        project.model,
        torch.optim.AdamW(project.model.parameters(), weight_decay=0.5),
        max_norm=0.2,
    )


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_kl_over_the_samplers_kept_set(project, kernels):
    run = project.train(
        "steps=3",
        "loss.kl=0.5",
        "optimizer={name: sgd, lr: 0.1}",
        f"kernels={kernels}",
        "placement={train: {micro_batch_tokens: 45}, reference: {micro_batch_tokens: 45}}",
        *overrides("sampling", TRUNCATED),
    )
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert run.metrics[-1]["kl"] > 1e-4
    truth.replay(
        run, project.model, torch.optim.SGD(project.model.parameters()), sampling=TRUNCATED, kl=0.5
    )


def test_a_kl_that_is_weighted_by_the_ratio(project):
    loss = {"kl": 0.5, "kl_estimator": "k3-weighted"}
    run = project.train(
        "steps=2", "batch.updates=2", "optimizer={name: sgd, lr: 0.5}", *overrides("loss", loss)
    )
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), updates=2, **loss)


@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_m1_m2_each_update_has_its_own_denominator_in_any_split(project, aggregation):
    run = project.train(
        "steps=2",
        "batch.updates=2",
        "sampling.max_new_tokens=30",
        f"loss.aggregation={aggregation}",
        "optimizer={name: sgd, lr: 0.2}",
        "placement.train={micro_batch_tokens: 64, recompute: true}",
    )
    assert len({len(sample["completion_ids"]) for sample in run.samples}) > 3
    truth.replay(
        run,
        project.model,
        torch.optim.SGD(project.model.parameters()),
        updates=2,
        aggregation=aggregation,
    )


def test_flat_groups_stay_in_the_denominator_and_unscored_samples_do_not(project):
    project.set_reward(
        "def score(prompts, **_):\n"
        "    return [0.7] * 4 if len(prompts[0]) == 5 else [1, 0, None, float('nan')]"
    )
    run = project.train("batch.rows=5", "optimizer={name: sgd, lr: 0.2}")
    assert run.metrics[0]["unscored_samples"] == 6
    assert {round(sample["advantage"], 6) for sample in run.samples} == {0, 0.707106, -0.707106}
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()))


@pytest.mark.parametrize("kernels", TUNED_KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gpt2"])
def test_the_gap_is_exactly_zero(project, family, dtype, kernels):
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
def test_w1_the_sampler_uses_the_new_weights(project, dtype):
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


def test_it_learns(project):
    project.set_reward(
        "def score(completions):\n    return [c.count('a') / 12 for c in completions]"
    )
    run = project.train("steps=30", "optimizer.lr=1e-2", f"data.eval={project.path / 'rows.jsonl'}")
    assert run.result["eval_reward_before"] < 0.2 < 0.8 < run.result["eval_reward_after"]
    assert [entry["step"] for entry in run.read("eval.jsonl")] == [0, 30]
