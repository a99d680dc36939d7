"""When generation moves to another placement between steps, and that the results stay the same."""

import errno
import json

import pytest

from projects import Run
from rollmesh.config.placement import GeneratePlacement
from rollmesh.config.recipe_file import load_recipe
from rollmesh.planning import replanning
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job_planner import JobPlanner
from rollmesh.planning.measurements import Measurements
from rollmesh.planning.plan_summary import read_placement
from rollmesh.planning.step_model import StepModel
from rollmesh.trainer import stale_weights
from rollmesh.trainer.dry_run import plan_from_sizes
from rollmesh.trainer.training_loop import run_training

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
SIZES = """
model: large
batch: {rows: 256}
sampling: {max_new_tokens: 2048}
plan: {prompt_tokens: 256, completion_tokens: 500}
"""


def start_with(monkeypatch, **generate):
    """Makes a new run's first plan a poor one, as wrong lengths or speeds would."""
    search = JobPlanner._search

    def search_poorly(planner, placement):
        poor = placement.generate or GeneratePlacement(**generate)
        search(planner, placement.model_copy(update={"generate": poor}))

    monkeypatch.setattr(JobPlanner, "_search", search_poorly)


@pytest.fixture
def plan(tmp_path):
    """Returns the model of a job on 4 GPUs."""
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps(LLAMA_1B))
    (tmp_path / "sizes.yaml").write_text(SIZES)

    def make(*settings, cluster="4xH100"):
        recipe = load_recipe(tmp_path / "sizes.yaml", settings, to_plan=True)
        model = StepModel(plan_from_sizes(recipe, ClusterSpec(cluster)), recipe, recipe.batch.rows)
        model.setup = "these GPUs"
        return model

    return make


def measure(model, slowdown=1, waiting=0):
    work = model.expect(None)
    return Measurements(
        step=3,
        seconds=0,
        work=work,
        waiting_seconds=waiting,
        setup=model.setup,
        placement=read_placement(model.job.plan),
        compute_seconds=slowdown * model.predict(work).seconds,
        generate_seconds=0,
        start_seconds=0,
        warmup_seconds=0,
    )


def test_a_move_must_clearly_pay_and_is_undone_if_it_did_not(plan, monkeypatch):
    start_with(monkeypatch, workers=[3])
    model = plan("placement.train.dp=4")
    job, replanner, poor = model.job, replanning.Replanner(model), measure(model)
    step = poor.compute_seconds
    assert [replanner.find_next_review(each) for each in (0, 2, 3, 6, 13)] == [3, 3, 6, 12, 24]
    assert not replanner.find_move(poor, steps_left=2, cost=step)
    assert not replanner.find_move(measure(model, waiting=100 * step), 10**6, step)
    move = replanner.find_move(poor, 100, step)
    job.planner.adopt(move.problem, move.forecast)
    moved = read_placement(job.plan)
    assert (moved.generate.dp, moved.train) == (4, poor.placement.train)
    assert not replanner.find_move(measure(model), 100, step)
    back = replanner.find_move(measure(model, slowdown=10), 100, step)
    assert read_placement(back.forecast.plan) == poor.placement


def test_a_plan_that_would_round_differently_is_only_advised(plan, monkeypatch):
    start_with(monkeypatch, workers=[2, 3], tp=2, micro_batch_tokens=16)
    model = plan(
        "placement.train.dp=4", "plan.completion_tokens=null", "sampling.max_new_tokens=32"
    )
    replanner, measured = replanning.Replanner(model), measure(model)
    assert not replanner.find_move(measured, 10**6, 0)
    assert replanner.find_advice(measured, 10**6) > 300
    assert not replanner.find_advice(measured, 1)


@pytest.mark.parametrize(
    ("setting", "cluster", "may_move"),
    [
        ("placement.generate.cache_tokens=9000", "4xH100", True),
        ("placement.generate.workers=[3]", "4xH100", False),
        ("placement.generate.tp=1", "4xH100", False),
        ("algorithm=sft", "4xH100", False),
        ("agent=task.py:agent", "4xH100", False),
        ("batch.rows=4", "4xT4", False),
    ],
)
def test_pinned_or_inexact_generation_stays(plan, monkeypatch, setting, cluster, may_move):
    model = plan(setting, "placement.train.pp=4", cluster=cluster)
    replanner = replanning.Replanner(model)
    assert bool(replanner.find_next_review(0)) == may_move
    if may_move:
        assert replanner._search(measure(model)).generate.cache_tokens == 9000


@pytest.mark.parametrize(
    ("settings", "start", "target"),
    [
        (["placement.train.workers=[0,1]", "algorithm=ppo"], [3], None),
        (["placement.train.workers=[0,1]", "lora.rank=4", "max_staleness=2"], [3], None),
        (["placement.train.workers=[0]"], [0], {"workers": [0, 1, 2, 3], "pp": 2}),
    ],
    ids=["to the trainer's weights", "with stale adapters", "away from reused activations"],
)
def test_a_run_that_moves_and_resumes_has_the_same_bits(
    project, workers, monkeypatch, capsys, settings, start, target
):
    start_with(monkeypatch, workers=start, micro_batch_tokens=1)
    settings = [*settings, "optimizer.lr=0.01", "sampling.stop=[a]"]
    monkeypatch.setattr(replanning, "_MIN_GAIN", 2)
    stays = project.train("steps=6", *settings, on=workers)
    assert "generate moves" not in capsys.readouterr().err
    monkeypatch.setattr(replanning, "_MIN_GAIN", 0)
    monkeypatch.setattr(replanning, "_MIN_PAYBACK", 0)
    if target:
        monkeypatch.setattr(
            replanning.Replanner,
            "_search",
            lambda self, _: self._with_generate(GeneratePlacement(**target)),
        )
    path = project.train("steps=5", *settings, on=workers).path
    assert "generate moves to" in capsys.readouterr().err
    recipe = load_recipe(project.recipe, [f"output={path}", "device=cpu", "steps=6", *settings])
    moved = Run(path, run_training(recipe, workers))
    placement = json.loads((path / "plan.json").read_text())["placement"]
    assert placement["generate"]["workers"] == (target or placement["train"])["workers"]
    assert moved.samples == stays.samples
    assert moved.change(stays.model()).count_nonzero() == 0
    assert {step["logprob_gap"] for step in moved.metrics} == {0}


def test_a_move_that_finds_the_disk_full_is_left_out(project, workers, monkeypatch, capsys):
    start_with(monkeypatch, workers=[3], micro_batch_tokens=1)
    monkeypatch.setattr(replanning, "_MIN_GAIN", 0)
    monkeypatch.setattr(replanning, "_MIN_PAYBACK", 0)
    save, attempts = stale_weights.save, []

    def fail_once(sampler, folder):
        attempts.append(folder)
        if len(attempts) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(sampler, folder)

    monkeypatch.setattr(stale_weights, "save", fail_once)
    settings = ["placement.train.workers=[0,1]", "lora.rank=4", "max_staleness=2"]
    run = project.train("steps=4", "sampling.stop=[a]", *settings, on=workers)
    assert len(run.metrics) == 4
    assert len(attempts) == 2  # for the move, and for the last checkpoint
    assert "generate moves" not in capsys.readouterr().err
