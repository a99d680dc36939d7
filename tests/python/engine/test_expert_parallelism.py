"""Splitting the experts over replicas changes no sample, no log-probability and no gradient."""

import json
import shutil

import pytest
import torch

import rollmesh
import truth
from projects import PLAIN_STEP, Run, assert_same_step
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.training_loop import run_training

# No ep above 1 divides 5 experts. The first layer has no experts.
SIZES = {"num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
LORA = "lora={rank: 3, alpha: 5}"
# A prompt's samples are split between micro-batches, so the replicas have unequal numbers of them.
SMALL = "micro_batch_tokens: 48"


@pytest.fixture
def project(project):
    project.set_model("qwen3_moe", SIZES)
    return project


def place(train, generate, reference="dp: 1"):
    return f"placement={{train: {{{train}}}, generate: {{{generate}}}, reference: {{{reference}}}}}"


def test_any_ep_gives_the_bits_of_one_worker_and_the_gradient_of_transformers(project, workers):
    settings = (PLAIN_STEP, "loss.kl=0.1", "batch.rows=3")
    alone = project.train(*settings)
    for placement in (
        # With 3 rows, some replicas have none, and with dp 8 so has a whole ep group.
        place(f"dp: 4, ep: 4, {SMALL}", "dp: 4, ep: 4", "dp: 5, ep: 5"),
        place(f"dp: 8, ep: 2, {SMALL}, recompute: true", "dp: 3, ep: 3", "dp: 4, ep: 2"),
        place(f"dp: 6, ep: 3, {SMALL}, shard_gradients: true", "dp: 2, ep: 2, pp: 3"),
        place(
            f"dp: 4, ep: 2, pp: 2, {SMALL}, shard_weights: true, offload: true",
            "dp: 8, ep: 2, cache_tokens: 80",
            "dp: 2, ep: 2, pp: 2",
        ),
    ):
        print(placement)
        run = project.train(*settings, placement, on=workers)
        assert_same_step(run, alone, project.model)
        assert run.metrics[0]["kl"] == 0
        assert run.metrics[0]["expert_imbalance"] == alone.metrics[0]["expert_imbalance"]
    truth.replay(
        run, project.model, torch.optim.SGD(project.model.parameters()), max_norm=1e9, kl=0.1
    )


def test_ep_beside_tp_and_pp_stays_on_policy(project, workers):
    project.set_model("qwen3_moe", SIZES | {"tie_word_embeddings": True})
    placement = place(f"dp: 2, ep: 2, tp: 2, pp: 2, {SMALL}", "dp: 2, ep: 2, tp: 3", "dp: 3, ep: 3")
    run = project.train(
        "steps=2", "optimizer={name: sgd, lr: 0.1}", "loss.kl=0.1", placement, on=workers
    )
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), kl=0.1)


def test_adapters_of_split_experts_train_as_on_one_worker(project, workers):
    settings = (PLAIN_STEP, LORA, "steps=2", "loss.kl=0.1")
    placement = place(
        f"dp: 3, ep: 3, tp: 2, {SMALL}, shard_weights: true", "dp: 2, ep: 2", "dp: 4, ep: 4"
    )
    alone, run = project.train(*settings), project.train(*settings, placement, on=workers)
    assert run.column("completion_ids") == alone.column("completion_ids")
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    assert truth.relative_error(run.change(project.model), alone.change(project.model)) < 1e-4


def test_bfloat16_has_no_logprob_gap_and_the_plan_can_be_pasted(project, workers):
    settings = ("dtype=bfloat16", "steps=2", "optimizer.lr=1e-2", "batch.updates=2")
    run = project.train(*settings, place("dp: 4, ep: 2", "dp: 3, ep: 3"), on=workers)
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    plan = json.loads((run.path / "plan.json").read_text())["placement"]
    assert (plan["train"]["ep"], plan["generate"]["ep"]) == (2, 3)
    again = project.train(*settings, f"placement={json.dumps(plan)}", on=workers)
    assert again.change(run.model()).count_nonzero() == 0


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_checkpoint_resumes_with_another_ep(project, workers, staleness):
    settings = (
        "optimizer.lr=1e-3", "checkpoint={every: 1, keep: 4}", "device=cpu", "steps=4",
        f"max_staleness={staleness}",
    )  # fmt: skip
    unbroken = project.train(*settings, place("dp: 4, ep: 2", "dp: 3, ep: 3"), on=workers)
    copy = shutil.copytree(unbroken.path, project.path / "copy")
    shutil.rmtree(copy / f"checkpoints/step-{4:08}")
    placement = place("dp: 3, ep: 3, shard_weights: true", "dp: 4, ep: 2")
    run_training(load_recipe(project.recipe, [*settings, placement, f"output={copy}"]), workers)
    resumed = Run(copy, None)
    assert resumed.column("completion_ids") == unbroken.column("completion_ids")
    expected = unbroken.change(project.model)
    assert (resumed.change(project.model) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("family", "placement", "message"),
    [
        ("qwen3_moe", "dp: 3, ep: 2", "has dp 3 and ep 2"),
        ("qwen3_moe", "ep: 3", "placement.train.ep is 3, but the call's 8 workers make dp 8"),
        ("qwen3_moe", "ep: 8", "placement.train.ep is 8, but this model has 5 experts"),
        ("llama", "ep: 2", "placement.train.ep is 2, but this model has no experts"),
    ],
)
def test_an_impossible_ep_is_refused_before_weights_load(
    project, workers, family, placement, message
):
    if family == "llama":
        project.set_model(family)
    (project.path / "model/model.safetensors").unlink()
    with pytest.raises(rollmesh.InputError, match=message):
        project.train(f"placement.train={{{placement}}}", on=workers)


# These have shared experts, a bias that steers the routing, experts with biases, and delta nets.
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_other_families_train_exactly_with_ep(project, workers, family):
    project.set_model(family)
    placement = place(f"dp: 4, ep: 2, tp: 2, {SMALL}, shard_weights: true", "dp: 3, ep: 3, pp: 2")
    run = project.train(PLAIN_STEP, placement, on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), max_norm=1e9)
