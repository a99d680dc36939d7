"""TensorBoard, Weights & Biases and the trace file."""

import html
import json
import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.callbacks import RunState
from rollmesh.trainer.loggers import MetricsLogger, open_loggers

MARKUP = "# **a** `b` | [c](d)\n\n![e](f.png) <img src=g> </td></table> &amp; _h_\n\n* \\(i\\)"


def make_samples(rows, count, **fields):
    return [
        {"row": row, "prompt": f"p{row}", "completion": f"c{index}", "reward": index, **fields}
        for row in rows
        for index in range(count)
    ]


def test_tensorboard_wandb_and_the_trace_record_the_run(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(project.path / name))
    (project.path / "held_out.jsonl").write_text('{"prompt": "b"}\n')
    run = project.train(
        "steps=3",
        "trace=true",
        "loggers=[tensorboard, wandb]",
        "upload_samples=true",
        f"data.eval={project.path / 'held_out.jsonl'}",
    )
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == [
        step["reward"] for step in run.metrics
    ]
    assert [event.step for event in events.Scalars("eval/pass@4")] == [0, 3]
    (record,) = run.path.glob("wandb/offline-*/*.wandb")
    assert b"logprob_gap" in record.read_bytes()
    assert [event.step for event in events.Tensors("completions")] == [1, 3]
    assert [event.step for event in events.Tensors("eval/completions")] == [0, 3]
    tables = run.path.glob("wandb/offline-*/files/media/table/completions_*.json")
    rewards = [
        [row[table["columns"].index("reward")] for row in table["data"]]
        for table in (json.loads(path.read_text()) for path in sorted(tables))
    ]
    assert rewards == [run.column("reward", 1), run.column("reward", 3)]

    spans = [
        event for event in json.loads((run.path / "trace.json").read_text()) if event["ph"] == "X"
    ]
    assert {"generate", "reward", "train", "checkpoint"} <= {span["name"] for span in spans}
    traced = (
        sum(span["dur"] for span in spans if span["name"] in ("train", "reduce", "update")) / 1e6
    )
    assert traced >= 0.99 * sum(step["train_seconds"] for step in run.metrics)


def test_tensorboard_shows_a_samples_markup_as_text(project):
    recipe = load_recipe(project.recipe, [f"output={project.path}", "loggers=tensorboard"])
    fields = {"completion": MARKUP, "ground_truth": [7], "rewards": {"*a*": 0.5, "b": None}}
    with open_loggers(recipe, 0) as (logger,):
        logger.on_step_end(RunState(project.path, 1, 9), {}, make_samples([0], 1, **fields))
    (event,) = EventAccumulator(str(project.path / "tensorboard")).Reload().Tensors("completions")
    page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "br"}
    cells = re.findall(r"<t[hd]>(.*?)</t[hd]>", page.replace("<br>", "\n"), re.DOTALL)
    assert list(map(html.unescape, cells)) == [
        *("prompt", "completion", "ground_truth", "reward", "reward/*a*"),
        *("p0", MARKUP, "[7]", "0", "0.5"),
    ]


def test_short_steps_get_a_small_table_once_a_minute(tmp_path):
    logged, state = {}, RunState(tmp_path, 0, 9)
    logger = MetricsLogger(logged.__setitem__, clock=lambda: 20 * state.step)
    for state.step in range(1, 10):
        logger.on_step_end(state, {"loss": 1}, make_samples(range(9), 9))
    assert [step for step, values in logged.items() if "completions" in values] == [1, 4, 7, 9]
    assert len(logged[9]["completions"].rows) == 16


def test_the_table_of_an_evaluation_has_samples_of_each_part(tmp_path):
    logged, state = {}, RunState(tmp_path, 0, 9)
    state.eval_samples = make_samples(range(9), 1, part="a") + make_samples([9], 1, part="b")
    MetricsLogger(logged.__setitem__).on_evaluate(state, {"samples": 10})
    assert logged[0]["eval/samples"] == 10
    rows = logged[0]["eval/completions"].rows
    assert [row[:2] for row in rows] == [["a", "p0"], ["b", "p9"], ["a", "p1"], ["a", "p2"]]
