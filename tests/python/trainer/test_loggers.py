"""TensorBoard, Weights & Biases and the trace file."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_wandb_and_the_trace_record_the_run(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (project.path / "held_out.jsonl").write_text('{"prompt": "b"}\n')
    run = project.train(
        "steps=3",
        "trace=true",
        "loggers=[tensorboard, wandb]",
        f"data.eval={project.path / 'held_out.jsonl'}",
    )
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == [
        step["reward"] for step in run.metrics
    ]
    assert [event.step for event in events.Scalars("eval/pass@4")] == [0, 3]
    (record,) = run.path.glob("wandb/offline-*/*.wandb")
    assert b"logprob_gap" in record.read_bytes()

    spans = [
        event for event in json.loads((run.path / "trace.json").read_text()) if event["ph"] == "X"
    ]
    assert {"generate", "reward", "train", "checkpoint"} <= {span["name"] for span in spans}
    traced = (
        sum(span["dur"] for span in spans if span["name"] in ("train", "reduce", "update")) / 1e6
    )
    assert traced >= 0.99 * sum(step["train_seconds"] for step in run.metrics)
