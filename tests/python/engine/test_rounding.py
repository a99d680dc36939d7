"""Rounding error does not change an algorithm's ratios, its KL or the effect of small updates."""

import json

import pytest
import torch

import rollmesh
import tiny
import truth

INEXACT = ("kernels=reference", "dtype=bfloat16", "sampling.max_new_tokens=30", "batch.rows=5")
# With these bounds, any ratio other than exactly 1 counts as clipped.
NO_ROOM = {"clip_low": 0, "clip_high": 0}
# The engine cannot know that these steps are too small to change a weight.
TINY_STEPS = "optimizer={name: sgd, lr: 1e-30}"
# A call in this layout rounds differently from a trainer on one worker.
SPLIT = {"workers": [0, 1], "tp": 2}
LAYOUTS = {
    "one worker": {"workers": [0]},
    "dp 2 x pp 2": {"dp": 2, "pp": 2, "micro_batch_tokens": 72},
    "sharded x tp 2": {"dp": 3, "tp": 2, "shard_weights": True, "micro_batch_tokens": 72},
    "offloaded": {"workers": [1], "offload": True},
}


def column(run, name):
    return [step[name] for step in run.metrics]


def place(layout, *calls, **others):
    calls = dict.fromkeys(calls or ["train"], LAYOUTS[layout])
    return f"placement={json.dumps(calls | {'generate': {'workers': [0]}} | others)}"


def test_a_steps_first_update_clips_nothing(project):
    run = project.train(*INEXACT, "preset=gspo", "steps=3", "optimizer.lr=1e-2")
    assert column(run, "clipped") == [0, 0, 0]
    assert max(column(run, "logprob_gap")) > 1e-3


@pytest.mark.parametrize(
    ("kind", "layout"), list(zip(["clipped", "gspo", "cispo", "cispo"], LAYOUTS, strict=True))
)
def test_later_updates_have_a_ratio_of_one_until_a_weight_changes(project, workers, kind, layout):
    loss = f"loss={json.dumps({'kind': kind} | NO_ROOM)}"
    run = project.train(
        *INEXACT, TINY_STEPS, loss, "steps=2", "batch.updates=3", place(layout), on=workers
    )
    assert column(run, "clipped") == [0, 0]
    assert max(column(run, "logprob_gap")) > 1e-3


def test_rounding_does_not_clip_a_critics_values(project, workers):
    run = project.train(
        *INEXACT,
        "algorithm=ppo",
        "steps=3",
        "critic={lr: 0.01, clip: 0}",
        place("one worker", "train", "train_critic", values=SPLIT),
        on=workers,
    )
    assert column(run, "critic/clipped") == [0, 0, 0]


@pytest.mark.parametrize("layout", ["dp 2 x pp 2", "sharded x tp 2"])
def test_ppo_matches_torch_when_the_trainer_computes_the_old_log_probs(project, workers, layout):
    run = project.train(
        "kernels=reference",
        "algorithm=ppo",
        "steps=3",
        "batch={rows: 5, updates: 2}",
        "optimizer={name: sgd, lr: 0.5}",
        "critic.lr=0.1",
        place(layout, "train", "train_critic"),
        on=workers,
    )
    assert min(column(run, "clipped")) > 0 < max(column(run, "critic/clipped"))
    truth.replay(
        run,
        project.model,
        torch.optim.SGD(project.model.parameters()),
        updates=2,
        critic=tiny.make_classifier(project.model, zero=True),
        kl=0.05,
        kl_in="reward",
        kl_estimator="k1",
        baseline="critic",
        scale="batch",
        gae_lambda=0.95,
    )


@pytest.mark.parametrize("kl_in", ["reward", "loss"])
def test_the_starting_model_has_a_kl_of_exactly_zero(project, workers, kl_in):
    project.set_reward("def score(prompts):\n    return [1] * len(prompts)")
    run = project.train(
        *INEXACT,
        "steps=2",
        "batch.updates=2",
        "optimizer.lr=0.1",
        f"loss={{kl: 0.5, kl_in: {kl_in}}}",
        place("one worker", reference=SPLIT),
        on=workers,
    )
    assert set(run.column("advantage")) == {0}
    assert column(run, "kl") == column(run, "grad_norm") == [0, 0]
    assert run.change(project.model).count_nonzero() == 0


def test_stale_samples_of_an_unchanged_policy_have_an_importance_weight_of_one(project):
    run = project.train(
        *INEXACT, "steps=3", "max_staleness=1", "optimizer.lr=0", "loss.max_weight=1"
    )
    assert column(run, "staleness")[-1] == 1
    assert column(run, "clipped") == [0, 0, 0]


def open_policy(project, **settings):
    usual = {"device": "cpu", "max_prompt_tokens": 16, "sampling": {"max_new_tokens": 30}}
    return rollmesh.Policy(project.path / "model", **usual | settings)


def draw(policy, prompts):
    groups = policy.sample(prompts, 4)
    for group in groups:
        for index, sample in enumerate(group):
            sample.advantage = index - 1.5
    return groups


def test_a_policy_loop_takes_its_old_log_probs_from_the_trainer(project):
    settings = {"kernels": "reference", "dtype": "bfloat16", "loss": NO_ROOM}
    with open_policy(project, optimizer={"name": "sgd", "lr": 1e-30}, **settings) as policy:
        first, second = draw(policy, ["a b c", "zebra"])
        del second[-1]
        sampled = [list(sample.logprobs) for sample in first]
        updates = [policy.train(group, "cispo") for group in (first, second, first)]
    assert [update["clipped"] for update in updates] == [0, 0, 0]
    assert updates[0]["logprob_gap"] > 1e-3
    assert [sample.logprobs for sample in first] == sampled


def test_the_logprob_gap_reveals_reused_activations_of_other_weights(project):
    with open_policy(project, dtype="float32") as policy:
        sound = policy.train(draw(policy, ["a b c"])[0])
        (group,) = draw(policy, ["a b c"])
        # A single worker runs in this process, so `read` returns a view of its live weights.
        policy._trainable.engine_model.weights().read("model.layers.0.mlp.down_proj.weight").mul_(2)
        faulty = policy.train(group)
    assert sound["reused_tokens"] == sound["trained_tokens"]
    assert faulty["reused_tokens"] == faulty["trained_tokens"]
    assert sound["logprob_gap"] == 0
    assert faulty["logprob_gap"] > 0.01


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_bfloat16_keeps_updates_that_are_smaller_than_its_precision(project, kernels):
    project.set_model("llama", {"hidden_size": 128, "intermediate_size": 256})
    project.model.bfloat16().float().save_pretrained(project.path / "model")
    project.set_rows([{"prompt": "count:", "completion": " one two three four five six"}])
    settings = (
        "algorithm=sft",
        "reward=null",
        "batch={rows: 1}",
        "steps=6",
        "optimizer={lr: 1e-5, schedule: constant}",
        f"kernels={kernels}",
    )
    exact = project.train(*settings)
    rounded = project.train(*settings, "dtype=bfloat16", "save_dtype=bfloat16")

    def progress(run):
        return run.metrics[0]["loss"] - run.metrics[-1]["loss"]

    assert progress(rounded) == pytest.approx(progress(exact), rel=0.2)
    change = exact.change(project.model)
    share_saved = (rounded.change(project.model) @ change / (change @ change)).item()
    assert share_saved == pytest.approx(1, rel=0.1)
