"""Several worker processes give the result of one."""

import json
import shutil

import pytest
import torch
import transformers

import rollmesh
import truth
from projects import PLAIN_STEP, Run, assert_same_step


@pytest.mark.parametrize("rows", [5, 1])
def test_any_number_of_workers_gives_the_update_of_one_worker(project, rows):
    settings = (PLAIN_STEP, f"batch.rows={rows}", "sampling={top_k: 20, stop: [ab, c]}")
    alone = project.train(*settings)
    for workers in (2, 3):
        run = project.train(*settings, f"workers={workers}")
        assert_same_step(run, alone, project.model)
        assert (
            json.loads((run.path / "plan.json").read_text())["placement"]["train"]["dp"] == workers
        )
        logs = [(run.path / f"logs/worker-{rank}.log").read_text() for rank in range(workers)]
        assert all(log.startswith(f"worker {rank} ") for rank, log in enumerate(logs))


def test_sharded_gradients_that_span_several_buckets_match_one_worker(project):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = (PLAIN_STEP, f"model={name}", "batch.rows=3", "sampling.max_new_tokens=4")
    run = project.train(*settings, "workers=2", "placement.train={dp: 2, shard_gradients: true}")
    start = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_step(run, project.train(*settings), start)


def test_the_same_prompt_on_two_replicas_has_independent_samples(project):
    project.set_rows([{"prompt": "same"}] * 2)
    run = project.train("workers=2", "trace=true")
    assert len({tuple(sample["completion_ids"]) for sample in run.samples}) == 8
    assert {span["tid"] for span in run.spans() if span["name"] == "generate"} == {1, 2}


@pytest.mark.parametrize(
    "placement",
    [
        "train: {shard_gradients: true, micro_batch_tokens: 48, recompute: true}",
        "train: {workers: [2, 0], micro_batch_tokens: 48}, generate: {dp: 1}, "
        "reference: {workers: [1, 2]}",
        "train: {shard_weights: true, micro_batch_tokens: 48, offload: true}, "
        "generate: {tp: 1, pp: 3, offload: true}, reference: {tp: 3, offload: true}",
        "train: {pp: 3, micro_batch_tokens: 48, recompute: true, offload: true}",
    ],
)
def test_adamw_and_kl_match_torch_in_any_placement(project, placement):
    project.set_model("gpt2")
    run = project.train(
        "workers=3",
        "steps=3",
        "batch={rows: 5, updates: 2}",
        "loss.kl=0.5",
        "optimizer={lr: 1e-3, max_grad_norm: 0.2}",
        f"placement={{{placement}}}",
    )
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0, 0]
    optimizer = torch.optim.AdamW(project.model.parameters(), weight_decay=0)
    truth.replay(run, project.model, optimizer, updates=2, max_norm=0.2, kl=0.5)


def test_a_run_resumes_exactly_on_the_same_workers_and_closely_on_others(project):
    project.set_model("qwen3")
    settings = ("dtype=bfloat16", "optimizer.lr=1e-3", "checkpoint.every=1", "device=cpu")
    unbroken = project.train(*settings, "workers=2", "steps=3")
    assert [step["logprob_gap"] for step in unbroken.metrics] == [0, 0, 0]
    for workers in (2, 1):
        copy = shutil.copytree(unbroken.path, project.path / f"on{workers}")
        shutil.rmtree(copy / "checkpoints/step-00000003")
        rollmesh.train(
            project.recipe, [*settings, "steps=3", f"workers={workers}", f"output={copy}"]
        )
        resumed = Run(copy, None)
        assert resumed.samples == unbroken.samples
        error = (resumed.change(project.model) - unbroken.change(project.model)).norm()
        assert error <= (0 if workers == 2 else 1e-2) * unbroken.change(project.model).norm()


def test_evaluation_on_two_replicas_equals_that_on_one(project):
    settings = ["device=cpu", f"data.eval={project.path / 'rows.jsonl'}"]
    alone = rollmesh.evaluate(project.recipe, settings)
    assert rollmesh.evaluate(project.recipe, [*settings, "placement.generate.dp=2"]) == alone


def test_a_workers_exception_comes_with_its_rank_and_call(project):
    with torch.no_grad():
        project.model.model.norm.weight.fill_(float("nan"))
    project.model.save_pretrained(project.path / "model")
    message = project.refusal("workers=2", "placement.generate.workers=[1]")
    assert message.startswith("`generate` failed on worker 1 (process")
    assert "logits are not finite" in message
