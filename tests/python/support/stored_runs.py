"""Run folders that are written without training, and the data of their reports."""

import json

import pytest

from rollmesh.trainer.report.page import write_report


def read_data(path):
    """The page's data, parsed as strictly as a browser does."""
    text = path.read_text().partition('id="data">')[2].partition("</script>")[0]
    return json.loads(text, parse_constant=pytest.fail)


def report(*runs):
    write_report(runs, path := runs[0].parent / "page.html")
    return read_data(path)


def store_run(folder, recipe="steps: 100", model_step=None, **logs):
    folder.mkdir()
    (folder / "recipe.yaml").write_text(recipe)
    if model_step:
        record = {"model": [model_step, "a"], "final_step": logs["metrics"][-1]["step"]}
        (folder / "rollmesh.json").write_text(json.dumps({"run": record}))
    for name, entries in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in entries))
    return folder
