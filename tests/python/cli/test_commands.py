"""The command in a real process, and the folder that it leaves."""

import json

import pytest

import rollmesh
from projects import finish
from rollmesh import InputError, _engine


def test_train_and_then_eval(project):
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


def test_wrong_input_is_exit_2_without_a_traceback(project):
    status, out, err = finish(project.command("train", "recipe.yaml", "stpes=2"))
    assert (status, out) == (2, "")
    assert err == "error: override: `stpes` is not a known key. The nearest is `steps`.\n"
    status, _, err = finish(project.command("train", "recipe.yaml", "--steps", "2"))
    assert (status, "Write key=value" in err) == (2, True)


def test_a_plan_can_be_pasted_into_a_recipe(project):
    def placement(*overrides):
        plan = json.loads((project.train("loss.kl=0.1", *overrides).path / "plan.json").read_text())
        assert plan["format_version"] == 2
        return plan["placement"]

    chosen = placement()
    assert chosen.keys() == {"generate", "reference", "train"}
    assert placement(f"placement={json.dumps(chosen)}") == chosen


def test_a_users_own_files_are_not_overwritten(project):
    model = (project.path / "model").rename(project.path / "base")
    refusal = project.refusal(f"model={model}", f"output={project.path}")
    assert "already holds recipe.yaml" in refusal


def test_a_run_that_took_no_step_can_be_tried_again(project):
    output = project.path / "again"
    project.set_reward("def score(completions): raise ValueError")
    project.refusal(f"output={output}")
    assert (output / "plan.json").exists()
    project.set_reward("def score(completions): return [0, 1, 2, 3]")
    assert rollmesh.train(project.recipe, [f"output={output}"])["steps"] == 1


def test_what_cannot_work_is_refused_before_weights_load(project, monkeypatch):
    (project.path / "model/model.safetensors").unlink()
    assert "nothing would be learnt" in project.refusal("sampling.temperature=0")
    assert "no `text` column" in project.refusal("data.columns.prompt=text")
    assert "this machine runs" in project.refusal("kernels=neon")
    assert "micro_batch_tokens is 4" in project.refusal("placement.train.micro_batch_tokens=4")
    project.edit_json("config.json", hidden_size=2**20, intermediate_size=2**20)
    assert "this run needs" in project.refusal()
    assert "no function `none`" in project.refusal(f"reward={project.path}/reward.py:none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "RANK is not" in project.refusal()


def test_another_torch_is_answered_with_the_command_that_mends_it():
    _engine.check_torch("2.11.0+cu128", "2.11.0+cpu")
    with pytest.raises(InputError, match=r"pip install torch==2\.11\.0`"):
        _engine.check_torch("2.11.0+cu128", "2.12.0")
