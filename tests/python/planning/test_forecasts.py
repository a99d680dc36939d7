"""The forecast of a whole run, and what it learns from measured steps and from earlier runs."""

import json
import os
import random
import statistics
import time

import pytest

import rollmesh
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import open_workers
from rollmesh.planning import calibration
from rollmesh.planning.plan_summary import write_table
from rollmesh.planning.profiler import Profiler, TimedStep, expect_batches
from rollmesh.planning.run_forecast import RunForecast
from rollmesh.planning.run_shape import RunShape
from rollmesh.planning.step_model import StepModel
from rollmesh.trainer.algorithms.factory import open_algorithm
from rollmesh.trainer.dry_run import run_plan

SLOW_REWARD = """
import time

def score(completion_ids, **_):
    time.sleep(0.2)
    return [sum(ids) % 7 for ids in completion_ids]
"""
STOPS = "sampling={max_new_tokens: 90, stop: [a, b, c, d, e, f, g, h]}"


def read_plan(folder):
    return json.loads((folder / "plan.json").read_text())


def load(project, *settings):
    return load_recipe(project.recipe, [f"output={project.path}/run", "device=cpu", *settings])


class Forecaster:
    """A planned run of 100 steps, whose times the test makes up."""

    def __init__(self, algorithm):
        job, recipe = algorithm.job, algorithm.recipe
        self.shape = RunShape(job, recipe, algorithm.data)
        self.model = StepModel(job, recipe, self.shape.rows, self.shape.batch_fill)
        self.profiler = Profiler(self.model, self.shape, None)

    def add_step(self, answer, slowdown, waiting=0, **work):
        work = self.model.expect(None).model_copy(update={"completion_tokens": answer, **work})
        calls = {name: slowdown * each for name, each in self.model.predict(work).calls.items()}
        seconds = slowdown * self.model.predict(work).seconds + waiting
        self.profiler.steps.append(TimedStep(work, seconds, calls["generate"], calls["train"]))

    def forecast(self):
        measured = self.profiler.summarise(len(self.profiler.steps), 0)
        return RunForecast(self.model, self.shape, measured, self.profiler.write_bytes_per_second)


@pytest.fixture
def forecaster(project):
    project.set_rows([{"prompt": f"count to {number}:"} for number in range(10, 18)])
    settings = ["steps=100", STOPS, f"data.eval={project.path}/rows.jsonl", "eval.every=10"]
    recipe = load(project, *settings)
    with (
        open_workers(recipe, None) as workers,
        open_algorithm(recipe, workers.pool, trains=True) as algorithm,
    ):
        yield Forecaster(algorithm)


def test_the_first_step_gives_its_lengths_but_not_its_time(forecaster):
    forecaster.add_step(80, slowdown=50, waiting=9, completion_stddev=0)
    for _ in range(2):
        forecaster.add_step(20, slowdown=3, waiting=2, completion_stddev=0)
    forecast = forecaster.forecast()
    assert forecast.work.completion_tokens == 40
    assert forecast.work.completion_stddev == pytest.approx(statistics.pstdev([80, 20, 20]))
    usual = forecaster.model.predict(forecast.work).seconds
    assert forecast.costs["compute"].seconds == pytest.approx(3 * usual)
    assert forecast.costs["waiting"].seconds == pytest.approx(2)


def test_evaluations_and_saves_are_predicted_from_rates_until_they_are_measured(forecaster):
    shape, profiler = forecaster.shape, forecaster.profiler
    profiler.probed_bytes_per_second = shape.checkpoint_bytes / 60
    for _ in range(3):
        forecaster.add_step(20, slowdown=1000, waiting=5)
    forecast = forecaster.forecast()
    # The held-out rows are two batches, and a model is a third of an AdamW checkpoint.
    generating = profiler.steps[-1].generate_seconds
    assert generating < forecast.costs["evaluation"].seconds - 2 * 5 <= 2 * generating
    assert forecast.costs["checkpoint"].seconds == pytest.approx(60, abs=1)
    assert forecast.costs["finish"].seconds == pytest.approx(20, abs=1)
    profiler.evaluations += [500, 7]
    profiler.checkpoints += [30]
    forecast = forecaster.forecast()
    left = 80 * forecast.step_seconds + 8 * 7 + 4 * 30 + 10
    assert forecast.seconds_left(20, is_wrapped_up=True) == pytest.approx(left, abs=1)
    assert forecast.seconds_left(20) == pytest.approx(left + 7 + 30, abs=1)


@pytest.mark.parametrize(("rows", "flat", "resample"), [(4, 0.1, 3), (16, 0.5, 2), (2, 1, 5)])
def test_the_expected_batches_are_those_that_resampling_takes(rows, flat, resample):
    rng = random.Random(0)

    def count_batches():
        batches = kept = 0
        while kept < rows and batches <= resample:
            batches += 1
            kept += sum(rng.random() >= flat for _ in range(rows))
        return batches

    mean = statistics.fmean(count_batches() for _ in range(4000))
    assert expect_batches(rows, flat, resample) == pytest.approx(mean, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        ["steps=7", "checkpoint.every=3", "eval.every=2", "algorithm=ppo", "max_staleness=1"],
        ["epochs=2", "checkpoint.every=0", "eval={every: 3, at_ends: false}", "lora.rank=4"],
    ],
)
def test_a_plan_counts_what_the_run_then_does(project, settings):
    recipe = load(project, *settings, f"data.eval={project.path}/rows.jsonl", "checkpoint.keep=9")
    with (
        open_workers(recipe, None) as workers,
        open_algorithm(recipe, workers.pool, trains=True) as algorithm,
    ):
        shape = RunShape(algorithm.job, recipe, algorithm.data)
    run = project.train(*settings, f"data.eval={project.path}/rows.jsonl", "checkpoint.keep=9")
    checkpoints = list(run.path.glob("checkpoints/*"))
    parts = read_plan(run.path)["run"]["parts"]
    assert {name: parts[name]["count"] for name in ("compute", "evaluation", "checkpoint")} == {
        "compute": len(run.metrics),
        "evaluation": len(run.read("eval.jsonl")),
        "checkpoint": len(checkpoints),
    }
    assert all(part["is_measured"] for part in parts.values())

    def count_bytes(*folders):
        files = [path for each in folders for path in each.rglob("*.safetensors")]
        headers = (int.from_bytes(path.read_bytes()[:8], "little") + 8 for path in files)
        return sum(path.stat().st_size for path in files) - sum(headers)

    assert shape.checkpoint_bytes == count_bytes(checkpoints[0])
    assert shape.result_bytes == count_bytes(run.path / "model", run.path / "adapter")


def test_a_resumed_run_and_a_later_one_start_from_the_measurements(project, capsys):
    project.set_reward(SLOW_REWARD)
    settings = [STOPS, "batch.rows=5", "reward_processes=0"]
    run = project.train("steps=3", *settings)
    assert "leaves out rewards" in capsys.readouterr().err
    measured = read_plan(run.path)["measured"]
    lengths = [len(ids) for ids in run.column("completion_ids")]
    assert measured["work"]["completion_tokens"] == pytest.approx(statistics.fmean(lengths))
    assert measured["work"]["completion_stddev"] == pytest.approx(statistics.pstdev(lengths))
    step = measured["compute_seconds"] + measured["waiting_seconds"]
    assert step >= 0.19

    class Stop(rollmesh.Callback):
        def on_train_begin(self, state):
            self.seconds_left = state.seconds_left
            state.request_stop()

    more = [f"output={run.path}", "device=cpu", "steps=1003", "checkpoint.every=0", *settings]
    rollmesh.Trainer.from_recipe(project.recipe, more, callbacks=(stop := Stop())).train()
    assert stop.seconds_left == pytest.approx(1000 * step, rel=0.1)
    assert "leaves out rewards" not in capsys.readouterr().err

    later = load(project, "steps=1000", *settings, f"plan.from_run={run.path}")
    plan = run_plan(later, None, None)
    assert plan["run"]["parts"]["compute"]["seconds"] == pytest.approx(measured["compute_seconds"])
    # On other hardware, only the lengths and the time outside the models' calls still hold.
    assumed, plan = (run_plan(each, "1xH100", None) for each in (load(project, *settings), later))
    assert plan["step_seconds"] < assumed["step_seconds"]
    assert plan["run"]["parts"]["compute"]["seconds"] == pytest.approx(plan["step_seconds"])
    assert plan["run"]["parts"]["waiting"]["seconds"] == pytest.approx(measured["waiting_seconds"])
    assert plan["run"]["parts"]["waiting"]["is_measured"]
    larger = load(project, *settings, f"plan.from_run={run.path}", "batch.samples=64")
    assert "scaled from a batch of another size" in write_table(run_plan(larger, "1xH100", None))


def test_a_run_without_measurements_is_refused_as_a_start(project):
    assert "no plan.json with measurements" in project.refusal(f"plan.from_run={project.path}")


def test_a_sample_measures_the_reward_and_leaves_nothing_behind(project):
    project.set_reward(SLOW_REWARD)
    before = set(project.path.iterdir())
    plan = run_plan(load(project, "steps=10000", "reward_processes=0"), None, None, sample_steps=2)
    assert {path for path in project.path.iterdir() if path.name != "__pycache__"} == before
    assert plan["run"]["seconds"] > 10000 * 0.15
    table = write_table(plan)
    assert "rewards, tools, agents and logs  10,000" in table
    assert "Nothing is measured" not in table


@pytest.mark.parametrize(("others_seconds", "probes"), [(0, 1), (1e6, 2)])
def test_speeds_from_a_busy_machine_are_soon_measured_again(
    project, monkeypatch, others_seconds, probes
):
    recipe, speeds = load(project), dict.fromkeys(calibration._REQUIRED_SPEEDS, 1e9)
    taken = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.path))
    monkeypatch.setattr(core, "calibrate", lambda *_: taken.append(1) or dict(speeds))
    monkeypatch.setattr(
        calibration, "_count_others_cpu_seconds", lambda: others_seconds * len(taken)
    )
    for _ in range(2):
        run_plan(recipe, None, None)
    assert len(taken) == 1
    (path,) = project.path.glob("rollmesh/speeds-*")
    os.utime(path, (time.time() - 3600,) * 2)
    run_plan(recipe, None, None)
    assert len(taken) == probes
