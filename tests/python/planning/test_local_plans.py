"""The plan that a run makes for the machine that it is on."""

import json

import pytest

import rollmesh
from projects import PLAIN_STEP, finish
from rollmesh._engine import core
from rollmesh.system.time_left import format_seconds


def test_real_rows_decide_on_chunks_whatever_the_assumed_lengths(project):
    project.set_rows([{"prompt": "a", "completion": "b" * size} for size in (1, 100)])
    settings = [
        "algorithm=sft",
        "plan.completion_tokens=2",
        "placement.train.micro_batch_tokens=99",
    ]
    plan = json.loads((project.train(*settings).path / "plan.json").read_text())
    assert plan["calls"]["train"]["cuts_sequences"]


def test_the_command_plans_what_then_runs_and_the_report_shows_it(project):
    status, out, err = finish(project.command("plan", "recipe.yaml", "--json", "--html", "a.html"))
    assert status == 0, err
    assert not (project.path / "runs").exists()
    assert '"activity": "work"' in (project.path / "a.html").read_text()
    planned, run = json.loads(out), project.train()
    ran = json.loads((run.path / "plan.json").read_text())
    assert ran["placement"] == planned["placement"]
    assert (
        f"{format_seconds(ran['step_seconds'])} predicted" in (run.path / "report.html").read_text()
    )
    status, out, err = finish(project.command("plan", "recipe.yaml", "--cluster", "2xH100"))
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["call", "train", "generate"]


def test_auto_placement_fits_a_memory_cap_that_plain_replicas_exceed(project):
    project.set_model("llama", {"hidden_size": 128, "intermediate_size": 2048})
    plain = "{dp: 2, recompute: false, shard_gradients: false, offload: false}"
    roomy = project.train("workers=2", PLAIN_STEP, f"placement.train={plain}")
    cap = json.loads((roomy.path / "plan.json").read_text())["calls"]["train"]["resident_gib"]
    settings = ("workers=2", PLAIN_STEP, f"memory_gib={cap}")
    assert "would fit: placement: auto" in project.refusal(*settings, f"placement.train={plain}")
    tight = project.train(*settings)
    assert json.loads((tight.path / "plan.json").read_text())["peak_memory_gib"] < cap
    assert tight.column("completion_ids") == roomy.column("completion_ids")
    assert tight.metrics[0]["grad_norm"] == pytest.approx(roomy.metrics[0]["grad_norm"], rel=1e-4)


def test_a_resumed_run_keeps_its_plan_until_it_is_asked_for_another(project, monkeypatch):
    with monkeypatch.context() as patch:  # Pretend that the machine measured differently.
        patch.setattr(core.DeviceCapabilities, "efficient_tokens", 20)
        output = project.train().path

    def resume(*settings):
        rollmesh.train(project.recipe, [f"output={output}", "device=cpu", *settings])
        return json.loads((output / "plan.json").read_text())

    plan = json.loads((output / "plan.json").read_text())
    assert plan["placement"]["train"]["micro_batch_tokens"] < 77
    assert resume("steps=2")["placement"] == plan["placement"]
    assert resume("steps=3", "memory_gib=1")["placement"]["train"]["micro_batch_tokens"] > 77
