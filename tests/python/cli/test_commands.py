"""The `rollmesh` command in a real process, and the folder that it leaves."""

import json

import pytest

from projects import finish


def test_train_eval_and_report_work_on_one_run(project):
    project.set_reward(
        "def score(completions):\n    print('[/noise]')\n    return map(len, completions)"
    )
    status, out, err = finish(
        project.command("train", "recipe.yaml", "steps=2", "data.eval=rows.jsonl")
    )
    assert status == 0, err
    assert "step 2/2" in err
    result = json.loads(out)
    folder = project.path / "runs/recipe"
    assert result["model"] == str(folder / "model")

    metrics = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert metrics["step"] == 1
    assert 0 < metrics["generate_seconds"] + metrics["train_seconds"] <= metrics["step_seconds"]
    sample = json.loads((folder / "samples.jsonl").read_text().splitlines()[0])
    assert sample["reward"] == len(sample["completion"])

    status, out, err = finish(
        project.command("eval", str(folder / "recipe.yaml"), f"model={result['model']}")
    )
    assert status == 0, err
    assert json.loads(out)["reward"] == result["eval_reward_after"]
    assert finish(project.command("report", "runs/recipe")) == (0, "runs/recipe/report.html\n", "")


def test_results_are_utf_8_in_any_locale(project, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
            patch.setenv(name, value)
        process = project.command("data", "recipe.yaml")
    process.stdout.reconfigure(encoding="utf-8")
    status, out, err = finish(process)
    assert status == 0, err
    assert "The model writes its sample at \u27e6\u27e7." in out


@pytest.mark.quick
def test_wrong_input_is_exit_2_without_a_traceback(project):
    status, out, err = finish(project.command("train", "recipe.yaml", "stpes=2"))
    assert (status, out) == (2, "")
    assert err == "error: override: `stpes` is not a known key. The nearest is `steps`.\n"
    status, _, err = finish(project.command("train", "recipe.yaml", "--steps", "2"))
    assert (status, "Write key=value" in err) == (2, True)
