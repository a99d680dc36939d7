"""GRPO's family, PPO, streaming and staleness, against torch."""

import itertools
import json
import shutil

import pytest
import torch

import rollmesh
import tiny
import truth
from projects import DP2_PP2, Run, overrides
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.training_loop import run_training

# The learning rate is so high that a step's second update has probability ratios far from 1.
STEPS = (
    "steps=2",
    "batch={rows: 5, updates: 2}",
    "optimizer={name: sgd, lr: 0.5, weight_decay: 0}",
)
APART = "placement={generate: {workers: [0]}, train: {workers: [1]}}"
IN_REWARD = {"kl": 0.3, "kl_in": "reward", "kl_estimator": "k1"}
PPO = IN_REWARD | {"kl": 0.05, "baseline": "critic", "scale": "batch", "gae_lambda": 0.95}


def replay(project, run, **maths):
    truth.replay(
        run, project.model, torch.optim.SGD(project.model.parameters()), **{"updates": 2} | maths
    )


@pytest.mark.parametrize(
    ("settings", "maths"),
    [
        (
            ["preset=rloo", "loss.kl=0.3"],
            IN_REWARD
            | {"baseline": "leave-one-out", "scale": "none", "aggregation": "seq-mean-token-sum"},
        ),
        (
            ["preset=reinforce++", "loss.kl=0.3", "advantage.gamma=0.9"],
            IN_REWARD | {"baseline": "none", "scale": "batch", "gamma": 0.9},
        ),
        (["advantage.scale=batch"], {"scale": "batch"}),
        (["preset=dr-grpo"], {"scale": "none", "aggregation": "seq-mean-token-sum-norm"}),
        (["preset=dapo"], {"clip_high": 0.28, "clip_dual": 10, "overlong_tokens": 2}),
        (
            ["preset=gspo"],
            {
                "kind": "gspo",
                "aggregation": "seq-mean-token-mean",
                "clip_low": 3e-4,
                "clip_high": 4e-4,
            },
        ),
        (
            ["preset=cispo", "loss.clip_high=0.1"],
            {"kind": "cispo", "clip_low": 1, "clip_high": 0.1},
        ),
        (["preset=verl", "loss.clip_dual=1.3"], {"clip_dual": 1.3}),
        (["preset=trl"], {"epsilon": 1e-4}),
        (["loss={kl: 0.5, kl_estimator: k1}"], {"kl": 0.5, "kl_estimator": "k1"}),
        (["loss={kl: 0.5, kl_estimator: k2}"], {"kl": 0.5, "kl_estimator": "k2"}),
        (
            ["loss.entropy=0.3", "sampling={top_k: 20, temperature: 0.8}"],
            {"entropy": 0.3, "sampling": {"top_k": 20, "temperature": 0.8}},
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_grpo_variant_matches_torch(project, train, settings, maths):
    run = train(*STEPS, *settings)
    assert all(step["logprob_gap"] == 0 and step["clipped"] > 0 for step in run.metrics)
    replay(project, run, **maths)


@pytest.mark.parametrize(
    ("settings", "maths"),
    [
        (
            ["batch={updates: 7, iterations: 2}", "kernels=reference", "optimizer.lr=0.1"],
            {"updates": 7, "iterations": 2, "splits_groups": True},
        ),
        (
            ["preset=sapo", "loss={sapo_temperatures: [0.7, 2], mask_cut_off: true}"],
            {
                "kind": "sapo",
                "aggregation": "seq-mean-token-mean",
                "sapo_temperatures": (0.7, 2.0),
                "mask_cut_off": True,
            },
        ),
        (
            ["loss.mask_cut_off=true", "advantage={scale: batch-rewards, reward_clip: [1, 4]}"],
            {"mask_cut_off": True, "scale": "batch-rewards", "reward_clip": (1, 4)},
        ),
        (
            ["preset=rloo", "loss.kind=sequence", "advantage.scale=batch-samples"],
            {
                "kind": "sequence",
                "aggregation": "seq-mean-token-sum",
                "baseline": "leave-one-out",
                "scale": "batch-samples",
            },
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_of_trls_variants_matches_torch(project, workers, settings, maths):
    run = project.train(*STEPS, f"placement.train={DP2_PP2}", *settings, on=workers)
    assert set(run.column("finish")) == {"stop", "length"}
    replay(project, run, **maths)


@pytest.mark.parametrize("kl_in", ["loss", "reward"])
def test_the_kl_to_another_reference_counts_from_the_first_step(project, workers, kl_in):
    reference = tiny.make_model("qwen3")
    reference.save_pretrained(project.path / "reference")
    tiny.make_tokenizer().save_pretrained(project.path / "reference")
    run = project.train(
        *STEPS,
        APART,
        f"reference={project.path / 'reference'}",
        f"loss={{kl: 0.2, kl_in: {kl_in}}}",
        "kernels=reference",  # On these, an unchanged policy otherwise is its own reference.
        on=workers,
    )
    assert run.metrics[0]["kl"] > 0
    replay(project, run, reference=reference, kl=0.2, kl_in=kl_in)


@pytest.mark.parametrize("rows", [tiny.KNOWN_IDS, tiny.VOCABULARY + 70])
def test_a_reference_may_have_another_padding(project, rows):
    reference = tiny.make_model("qwen3", vocab_size=rows)
    reference.save_pretrained(project.path / "reference")
    tiny.make_tokenizer().save_pretrained(project.path / "reference")
    settings = (f"reference={project.path / 'reference'}", "loss.kl=0.2", "sampling.top_k=40")
    run = project.train(*STEPS, *settings)
    reference.resize_token_embeddings(tiny.VOCABULARY, mean_resizing=False)
    replay(project, run, reference=reference, kl=0.2, sampling={"top_k": 40})


def check_ppo(project, run, **maths):
    critic = tiny.make_classifier(project.model, zero=True)
    start = truth.merged(critic)
    replay(project, run, critic=critic, **PPO, **maths)
    truth.assert_same_change(
        run.classifier(f"checkpoints/step-{len(run.metrics):08}/critic"), critic, start
    )


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.quick), "gemma3"])
def test_ppo_matches_torch(project, train, family):
    project.set_model(family)
    run = train(*STEPS, "algorithm=ppo", "steps=3", "critic.lr=0.1")
    assert any(step["critic/clipped"] > 0 for step in run.metrics)
    check_ppo(project, run)


@pytest.mark.parametrize("offload", [False, True])
def test_ppo_matches_torch_with_every_call_on_its_own_workers(project, workers, offload):
    project.set_model("gpt2")
    judge = tiny.make_classifier(tiny.make_model("qwen3"))
    judge.save_pretrained(project.path / "judge")
    tiny.make_tokenizer().save_pretrained(project.path / "judge")
    placement = {
        "generate": {"workers": [0]},
        "reference": {"workers": [1]},
        "values": {"workers": [2, 7], "pp": 2},
        "train": {"workers": [3, 4], "shard_weights": True},
        "train_critic": {"workers": [5, 6], "tp": 2},
    }
    placement = {name: call | {"offload": offload} for name, call in placement.items()} | {
        "reward": {"workers": [7, 1], "tp": 2}
    }
    run = project.train(
        *STEPS,
        "algorithm=ppo",
        "critic.lr=0.1",
        f"reward.model={project.path / 'judge'}",
        f"placement={json.dumps(placement)}",
        on=workers,
    )
    check_ppo(project, run)


def test_ppo_keeps_its_old_outputs_over_several_passes(project, workers):
    settings = ("algorithm=ppo", "critic.lr=0.1", "batch.iterations=2", "kernels=reference")
    check_ppo(project, project.train(*STEPS, APART, *settings, on=workers), iterations=2)


def test_dynamic_sampling_fills_a_step_with_groups_that_differ(project, train):
    project.set_rows([{"prompt": "a" * size} for size in range(1, 12)])
    project.set_reward("def score(prompts):\n    return [len(prompts[0]) % 3 == 0, 0, 0, 0]")
    run = train(
        "steps=3",
        "batch={rows: 2, resample: 1}",
        "data.shuffle=false",
        "loss.kl=0.1",
        "optimizer={name: sgd, lr: 0.5}",
    )
    groups = [(g[0]["step"], g[0]["row"], g[0]["spare"]) for g in truth.split_groups(run.samples)]
    assert [(step, row) for step, row, spare in groups if not spare] == [(1, 2), (2, 5), (3, 8)]
    assert sorted(row for _, row, _ in groups) == list(range(11))
    assert [step["spare_groups"] for step in run.metrics] == [3, 3, 2]
    replay(project, run, updates=1, kl=0.1)


def test_a_step_in_which_all_rewards_are_equal_changes_no_weight(project):
    project.set_reward("def score(prompts):\n    return [1] * len(prompts)")
    run = project.train("steps=2", "batch.resample=2", "optimizer.lr=1")
    assert run.change(project.model).count_nonzero() == 0


def test_streaming_groups_to_the_trainer_changes_no_result(project, workers):
    settings = (*STEPS, APART, "loss.kl=0.1", "sampling.max_new_tokens=40")
    streamed, held = (project.train(*settings, f"stream={on}", on=workers) for on in (True, False))
    assert streamed.samples == held.samples
    assert streamed.change(held.model()).count_nonzero() == 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("staleness", "versions"), [(1, [0, 0, 1, 2, 3, 4, 5]), (2, [0, 0, 0, 2, 2, 4, 4])]
)
def test_stale_samples_have_weight_versions_and_truncated_importance_weights(
    project, train, staleness, versions
):
    run = train(
        "steps=7",
        f"max_staleness={staleness}",
        "loss.max_weight=1.2",
        "optimizer={name: sgd, lr: 0.3}",
    )
    assert [set(itertools.chain(*run.column("versions", step))) for step in range(1, 8)] == [
        {each} for each in versions
    ]
    assert [step["staleness"] for step in run.metrics] == [
        step - each for step, each in enumerate(versions)
    ]
    assert run.metrics[-1]["clipped"] > 0
    replay(project, run, updates=1, max_weight=1.2)


def test_ppo_with_stale_samples_matches_torch(project, workers):
    run = project.train(
        *STEPS, "algorithm=ppo", "steps=4", "critic.lr=0.1", "max_staleness=1", APART, on=workers
    )
    check_ppo(project, run, max_weight=2)


def test_a_sharded_sampler_resumes_with_its_stale_weights(project, workers):
    placement = "placement={generate: {workers: [0, 1, 2, 3], dp: 2, tp: 2}, train: {workers: [4]}}"
    settings = ("max_staleness=2", "optimizer.lr=1e-2", placement)
    unbroken = project.train(*settings, "steps=5", on=workers)
    broken = project.train(*settings, "steps=2", on=workers).path
    again = load_recipe(project.recipe, [*settings, "device=cpu", "steps=5", f"output={broken}"])
    assert Run(broken, run_training(again, workers)).samples == unbroken.samples


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=ppo"],
        ["algorithm=ppo", "lora.rank=2"],
        ["max_staleness=1"],
        ["preset=dapo", "batch.samples=2"],
    ],
    ids=" ".join,
)
def test_a_resumed_run_equals_an_unbroken_one(project, settings):
    project.set_reward(
        "def score(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]"
    )
    settings = [
        *settings,
        "steps=5",
        "optimizer.lr=1e-2",
        "device=cpu",
        *overrides("checkpoint", {"every": 2, "keep": 3}),
    ]
    unbroken = project.train(*settings)
    copy = shutil.copytree(unbroken.path, project.path / "copy")
    for step in (4, 5):
        shutil.rmtree(copy / f"checkpoints/step-{step:08}")
    rollmesh.train(project.recipe, [*settings, f"output={copy}"])
    resumed = Run(copy, None)
    assert resumed.samples == unbroken.samples
    assert resumed.change(unbroken.model()).count_nonzero() == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["algorithm=ppo", "preset=rloo"], "`preset` is for GRPO"),
        (["loss.kind=ipo"], "which grpo does not have"),
        (["advantage.baseline=none"], "Set advantage.scale"),
        (["preset=dapo", "max_staleness=1"], "`batch.resample` needs"),
        (["max_staleness=1", "placement.train.offload=true"], "never idle"),
        (["preset=dappo"], "'dapo'"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(project, settings, message):
    assert message in project.refusal(*settings)
