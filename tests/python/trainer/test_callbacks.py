"""Callbacks see a run as its logs do, and can end it without losing a step."""

import pytest

import rollmesh
from projects import Run
from trainers import ROWS, make_trainer, read_results


class Recorder(rollmesh.Callback):
    def __init__(self):
        self.events, self.metrics, self.samples, self.evaluations = [], [], [], []

    def on_train_begin(self, state):
        self.note("begin", state)

    def on_step_end(self, state, metrics, samples):
        self.metrics.append(metrics)
        self.samples += samples
        self.note("step", state)

    def on_evaluate(self, state, metrics):
        self.evaluations.append({"step": state.step, **metrics})
        self.note("evaluate", state)

    def on_save(self, state, checkpoint):
        assert checkpoint == state.output / f"checkpoints/step-{state.step:08}"
        assert (checkpoint / "state.json").is_file()
        self.note("save", state)

    def on_train_end(self, state):
        self.note("end", state)

    def note(self, hook, state):
        self.events.append(f"{hook} {state.step}")


class Stopper(Recorder):
    def __init__(self, event, error=None):
        super().__init__()
        self.event, self.error = event, error

    def note(self, hook, state):
        super().note(hook, state)
        if self.events[-1] == self.event:
            if self.error:
                raise self.error
            state.request_stop()


def test_hooks_are_called_in_order_with_what_the_logs_hold(project):
    recorder = Recorder()
    settings = {"steps": 3, "eval": {"every": 2}, "checkpoint": {"every": 2}}
    trainer = make_trainer(project, eval_data=ROWS[:2], callbacks=[recorder], **settings)
    run = Run(trainer.output, trainer.train())
    assert recorder.events == [
        "begin 0", "evaluate 0", "step 1", "step 2", "save 2", "evaluate 2", "step 3", "save 3",
        "evaluate 3", "end 3",
    ]  # fmt: skip
    assert recorder.metrics == run.metrics
    assert recorder.samples == run.samples
    assert recorder.evaluations == run.read("eval.jsonl")


def test_a_recipe_file_takes_callbacks_too(project):
    recorder = Recorder()
    rollmesh.Trainer.from_recipe(project.recipe, ["device=cpu"], callbacks=recorder).train()
    assert recorder.events == ["begin 0", "step 1", "save 1", "end 1"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_staleness": 1},
        {"algorithm": "sft", "train_data": [row | {"completion": " z"} for row in ROWS]},
    ],
    ids=["on-policy", "stale", "sft"],
)
def test_a_stopped_run_has_a_model_and_resumes_as_if_unbroken(project, settings):
    def start(output, steps=4, callbacks=()):
        keywords = {"steps": steps, "optimizer": {"lr": 0.01}, "callbacks": callbacks}
        return make_trainer(project, output, **keywords, **settings)

    start("short", steps=2).train()
    start("unbroken").train()
    stopper, recorder = Stopper("step 2"), Recorder()
    trainer = start("stopped", callbacks=[stopper])
    assert trainer.train() == {"steps": 2, "stopped_early": True, "model": str(trainer.model_path)}
    assert stopper.events[-3:] == ["step 2", "save 2", "end 2"]
    assert read_results(trainer.output) == read_results(project.path / "short")
    assert "stopped_early" not in start("stopped", callbacks=[recorder]).train()
    assert recorder.events[:2] == ["begin 2", "step 3"]
    assert read_results(trainer.output) == read_results(project.path / "unbroken")


def test_a_run_that_is_stopped_before_its_first_step_saves_no_model(project):
    trainer = make_trainer(project, callbacks=Stopper("begin 0"))
    assert trainer.train() == {"steps": 0, "stopped_early": True}
    assert trainer.model_path is None
    assert make_trainer(project).train()["steps"] == 1


@pytest.mark.parametrize("event", ["step 1", "evaluate 2", "step 3", "save 3", "end 3"])
def test_an_exception_in_a_callback_loses_no_step(project, event):
    def start(output, *callbacks):
        settings = {"steps": 3, "eval": {"every": 2}, "eval_data": ROWS[:2]}
        return make_trainer(project, output, callbacks=callbacks, **settings)

    error, later, resumed = KeyError("typo"), Recorder(), Recorder()
    with pytest.raises(KeyError) as caught:
        start("run", Stopper(event, error), later).train()
    assert caught.value is error
    assert event in later.events
    trainer, unbroken = start("run", resumed), start("unbroken")
    trainer.train()
    unbroken.train()
    assert resumed.events[0] == f"begin {event[-1]}"
    assert read_results(trainer.output) == read_results(unbroken.output)
    assert trainer.eval_history == unbroken.eval_history
