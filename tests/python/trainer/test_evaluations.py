"""Evaluations during a run: what they record, which model they keep, and when they stop it."""

import shutil

import pytest

import rollmesh
from projects import Run, read_tensors
from rollmesh.config.training import EvalConfig
from rollmesh.models.run_models import find_model
from rollmesh.system.metric_text import split_parts
from rollmesh.system.run_files import list_checkpoints
from rollmesh.trainer.best_step import EvaluationRanking
from rollmesh.trainer.report.overview import describe_run
from rollmesh.trainer.report.stored_run import StoredRun
from trainers import ROWS, make_trainer

# The held-out reward at each step.
CURVE = [0, 1, 3, 2, 2.5, 9, 0]


def follow_curve(project, output="run", **keywords):
    def score(completion_ids, is_held_out, trainer_state):
        step = trainer_state.global_step
        return [
            CURVE[step] if flag else sum(ids) % 7
            for ids, flag in zip(completion_ids, is_held_out, strict=True)
        ]

    defaults = {
        "train_data": [row | {"is_held_out": False} for row in ROWS],
        "eval_data": [{"prompt": "b", "is_held_out": True}],
        "reward": score,
        "reward_processes": 0,
        "optimizer": {"lr": 1e-2},
        "steps": 6,
    }
    return make_trainer(project, output, **defaults | keywords)


def list_saved(trainer):
    return [int(path.name[-8:]) for path in list_checkpoints(trainer.output)]


def is_model_of_step(trainer, step):
    saved = read_tensors(trainer.output / "model")
    expected = read_tensors(trainer.output / f"checkpoints/step-{step:08}")
    return all(saved[name].equal(tensor) for name, tensor in expected.items())


def test_the_best_step_outlives_pruning_and_becomes_the_model(project):
    settings = {"eval": {"every": 1, "best": "reward"}, "checkpoint": {"every": 1, "keep": 1}}
    for steps, best in ((4, 2), (4, 2), (6, 5)):  # The command is repeated, and then extended.
        trainer = follow_curve(project, steps=steps, **settings)
        result = trainer.train()
        assert (result["best_step"], result["eval_reward_after"]) == (best, CURVE[best])
        assert list_saved(trainer) == [best, steps]
        assert is_model_of_step(trainer, best)
        assert not is_model_of_step(trainer, steps)
        assert find_model(str(trainer.output)) == str(trainer.output / "model")


def test_repeating_a_run_never_replaces_its_best_model_with_a_worse_one(project):
    settings = {"eval": {"every": 1, "best": "reward"}}
    trainer = follow_curve(project, steps=3, **settings)
    trainer.train()
    weights = trainer.output / "model/model.safetensors"
    best = weights.read_bytes()
    with pytest.raises(rollmesh.InputError, match='best` was "reward" and is now unset'):
        follow_curve(project, steps=3).train()
    shutil.rmtree(trainer.output / "checkpoints/step-00000002")
    for steps in (3, 4):
        assert follow_curve(project, steps=steps, **settings).train()["best_step"] == 2
    with pytest.raises(rollmesh.InputError, match="the best step, 2, is gone"):
        follow_curve(project, steps=4, save_dtype="bfloat16", **settings).train()
    assert weights.read_bytes() == best


@pytest.mark.parametrize("best", [None, "reward"])
def test_a_run_that_is_extended_and_interrupted_still_knows_its_models_step(project, best):
    class Interrupter(rollmesh.Callback):
        def on_step_end(self, state, metrics, samples):
            raise ZeroDivisionError

    settings = {"eval": {"every": 1, "best": best}}
    follow_curve(project, steps=1, **settings).train()
    trainer = follow_curve(project, callbacks=Interrupter(), **settings)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    stored = StoredRun(trainer.output, "")
    assert (stored.model_step, stored.steps_done) == (1, 2)
    assert "is unfinished" in describe_run(stored)["outcome"]


def test_an_evaluation_that_lacks_the_metric_ranks_last():
    ranking = EvaluationRanking(EvalConfig(best="judge"), {1: {}, 2: {"judge": -5}})
    ranking.add(3, {})
    assert ranking.find_best([1, 2, 3]) == 2


def test_patience_stops_a_run_and_saves_the_adapter_of_its_best_step(project):
    settings = {"eval": {"every": 1, "best": "reward", "patience": 2}, "lora": {"rank": 2}}
    shorter = follow_curve(project, "shorter", steps=2, lora={"rank": 2})
    shorter.train()
    for _ in range(2):  # Repeating the command trains no further.
        trainer = follow_curve(project, **settings)
        result = trainer.train()
        assert (result["steps"], result["best_step"], result["stopped_early"]) == (4, 2, True)
        assert "stopped early, after 4" in describe_run(StoredRun(trainer.output, ""))["outcome"]
        for name in ("adapter/adapter_model.safetensors", "model/model.safetensors"):
            assert (trainer.output / name).read_bytes() == (shorter.output / name).read_bytes()


def test_the_lowest_value_may_be_best_and_the_ends_may_go_unevaluated(project):
    settings = {"every": 2, "best": "reward", "best_is": "lowest", "at_ends": False}
    trainer = follow_curve(project, steps=None, epochs=2.3, eval=settings)
    result = trainer.train()
    assert (result["steps"], result["best_step"]) == (5, 4)  # An epoch has two steps.
    assert [each["step"] for each in trainer.eval_history] == [2, 4]
    assert is_model_of_step(trainer, 4)


def test_an_unknown_metric_is_refused_with_a_suggestion_and_no_step_is_lost(project):
    trainer = follow_curve(project, eval={"best": "rewards", "every": 2, "at_ends": False})
    with pytest.raises(rollmesh.InputError, match=r"is rewards, which is no held-out .*reward"):
        trainer.train()
    assert list_saved(trainer) == [2]


@pytest.mark.parametrize(("staleness", "evaluated", "saved"), [(0, 1, [2, 3, 4]), (1, 3, [3, 4])])
def test_a_callback_can_ask_for_an_evaluation_and_a_checkpoint(
    project, staleness, evaluated, saved
):
    class Asker(rollmesh.Callback):
        def on_step_end(self, state, metrics, samples):
            if state.step == 1:
                state.request_evaluation()
            if state.step == 2:
                state.request_checkpoint()

    checkpoint = {"every": 3, "keep": 9}
    trainer = follow_curve(
        project, steps=4, max_staleness=staleness, checkpoint=checkpoint, callbacks=Asker()
    )
    trainer.train()
    assert [each["step"] for each in trainer.eval_history] == [0, evaluated, 4]
    assert list_saved(trainer) == saved


def test_each_part_is_reported_apart_and_its_completions_are_saved(project):
    def right(answer):
        return answer

    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    held_out = {
        "easy": [{"prompt": "b", "answer": 100}, {"prompt": "c", "answer": 300}],
        "hard": [{"prompt": "d", "answer": 0}],
    }
    trainer = make_trainer(
        project,
        train_data=[row | {"answer": 7} for row in ROWS],
        eval_data=held_out,
        reward=[right, length],
        reward_processes=0,
        sampling={"max_new_tokens": 3, "ignore_eos": True},
        eval={"samples": 2},
    )
    run = Run(trainer.output, trainer.train())
    metrics = trainer.eval_history[-1]
    assert (metrics["easy/reward"], metrics["hard/reward"], metrics["easy/rows"]) == (203, 3, 2)
    assert metrics["reward"] == pytest.approx(409 / 3)
    first = run.samples[0]
    assert (first["ground_truth"], first["rewards"]) == (7, {"right": 7, "length": 3})
    lines = run.read("eval_samples.jsonl")
    assert [(each["step"], each["part"], each["reward"]) for each in lines[::2]] == [
        (step, part, row["answer"] + 3)
        for step in (0, 1)
        for part, rows in held_out.items()
        for row in rows
    ]
    trainer.evaluate()
    assert [{"step": 1} | each for each in trainer.eval_samples] == lines[6:]


def test_a_rewards_own_metrics_and_columns_are_not_mistaken_for_the_runs(project):
    def score(completions, log_extra):
        log_extra("answer", ["guess"] * len(completions))
        return [{"score": 1, "rows": 3}] * len(completions)

    rows = [row | {"answer": "x" * 10**5} for row in ROWS]
    trainer = make_trainer(
        project, train_data=rows, eval_data=[{"prompt": "b"}], reward=score, reward_processes=0
    )
    first = Run(trainer.output, trainer.train()).samples[0]
    assert (first["answer"], len(first["ground_truth"])) == ("guess", 3999)
    assert trainer.eval_history[-1]["reward/rows"] == 3
    assert split_parts(trainer.eval_history[-1]) == {}
