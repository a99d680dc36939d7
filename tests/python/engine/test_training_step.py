"""A step's loss, gradient and update, against torch's autograd and optimisers."""

import pytest
import torch

import truth
from projects import TRUNCATED, overrides


@pytest.mark.quick
def test_adamw_with_decay_clipping_and_a_schedule_matches_torch(project):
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
def test_the_kl_is_computed_under_the_samplers_top_k_and_top_p(project, kernels):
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


def test_the_ratio_weighted_kl_matches_torch(project):
    loss = {"kl": 0.5, "kl_estimator": "k3-weighted"}
    run = project.train(
        "steps=2", "batch.updates=2", "optimizer={name: sgd, lr: 0.5}", *overrides("loss", loss)
    )
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), updates=2, **loss)


@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_the_loss_is_normalised_over_each_update_and_not_each_micro_batch(project, aggregation):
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


def test_groups_of_equal_rewards_count_in_the_mean_and_unscored_samples_do_not(project):
    project.set_reward(
        "def score(prompts, **_):\n"
        "    return [0.7] * 4 if len(prompts[0]) == 5 else [1, 0, None, float('nan')]"
    )
    run = project.train("batch.rows=5", "optimizer={name: sgd, lr: 0.2}")
    assert run.metrics[0]["unscored_samples"] == 6
    assert {round(sample["advantage"], 6) for sample in run.samples} == {0, 0.707106, -0.707106}
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()))


def test_grpo_raises_the_evaluation_reward(project):
    project.set_reward(
        "def score(completions):\n    return [c.count('a') / 12 for c in completions]"
    )
    run = project.train("steps=30", "optimizer.lr=1e-2", f"data.eval={project.path / 'rows.jsonl'}")
    assert run.result["eval_reward_before"] < 0.2 < 0.8 < run.result["eval_reward_after"]
    assert [entry["step"] for entry in run.read("eval.jsonl")] == [0, 30]
