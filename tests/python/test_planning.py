"""`rollmesh plan`, `rollmesh simulate`, and the plan that a run makes for itself."""

import csv
import io
import json
import resource

import psutil
import pytest
import torch

import rollmesh
from conftest import PLAIN_STEP
from rollmesh import InputError
from rollmesh.planning.clusters import Cluster
from rollmesh.planning.command import run_plan
from rollmesh.planning.description import write_table
from rollmesh.planning.runs import simulate
from rollmesh.recipe_file import load_recipe
from rollmesh.workers import hardware
from test_cli import finish

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SIZES = "model: large\nbatch: {rows: 128}\nplan: {prompt_tokens: 512, completion_tokens: 512}\n"
RUN = {
    "framework": "nobody's 0.1",
    "layers": 32,
    "hidden": 4096,
    "heads": 32,
    "kv_heads": 8,
    "ffn": 14336,
    "vocab": 128256,
    "gated": 1,
    "gpu": "H100",
    "n_gpus": 16,
}
TRAINING = RUN | {"seq_len": 4096, "global_batch": 128, "tp": 2, "zero_stage": 1}


@pytest.fixture
def plan(tmp_path):
    """Of an 8B model that has only a config, with no data and no reward."""
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "sizes.yaml").write_text(SIZES)
    return lambda cluster, *overrides: run_plan(
        load_recipe(tmp_path / "sizes.yaml", overrides, to_plan=True), cluster, None
    )


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "dpo", "sft", "reward"])
def test_a_config_is_enough_and_the_plan_can_be_pasted(plan, algorithm):
    chosen = plan("2x8xH100", f"algorithm={algorithm}")
    assert 0 < chosen["lower_bound_seconds"] < chosen["step_seconds"]
    assert chosen["step_seconds"] <= 1.02 * chosen["one_layout_seconds"]
    assert 8e9 * 16 / 16 / 2**30 < chosen["peak_memory_gib"] < 80
    pasted = plan(
        "2x8xH100", f"algorithm={algorithm}", f"placement={json.dumps(chosen['placement'])}"
    )
    assert pasted["placement"] == chosen["placement"]
    assert pasted["step_seconds"] == pytest.approx(chosen["step_seconds"])


def test_more_and_better_gpus_are_faster_and_pins_hold(plan):
    steps = [plan(cluster)["step_seconds"] for cluster in ("8xA100", "8xH100", "32xH100")]
    assert steps == sorted(steps, reverse=True)
    pinned = plan("2x8xH100", "placement.generate={workers: [0, 1, 2, 3], tp: 2}")["placement"]
    assert (pinned["generate"]["workers"], pinned["generate"]["tp"]) == ([0, 1, 2, 3], 2)


def test_each_remedy_that_a_refusal_names_fits(plan):
    with pytest.raises(InputError, match=r"lora: \{rank: 16\}.*; (\d+) workers") as caught:
        plan("1xA100-40GB")
    workers = str(caught.value).rpartition("; ")[2].split()[0]
    assert plan("1xA100-40GB", "lora.rank=16")["peak_memory_gib"] < 40
    assert plan(f"{workers}xA100-40GB")["peak_memory_gib"] < 40


def test_the_recipes_limits_cut_the_sizes_that_stand_in_for_data(plan):
    cut = plan("8xH100", "data.max_prompt_tokens=64")
    assert cut["step_seconds"] == plan("8xH100", "plan.prompt_tokens=64")["step_seconds"]


def test_a_cluster_file_mixes_nodes(plan, tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("nodes:\n- {gpu: H100}\n- {gpu: A100, count: 4, gpus: 4}\n")
    mixed = plan(str(path), "max_staleness=1")
    assert mixed["workers"] == 24
    assert mixed["step_seconds"] < plan("8xH100", "max_staleness=1")["step_seconds"]
    path.write_text("nodes:\n- {gpu: H100, cuont: 2}\n")
    with pytest.raises(InputError, match=r"nodes\.0\.cuont"):
        Cluster(str(path))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("8xV100", "not known"), ("4096x8xH100", "at most 16,384"), ("none.yaml", "No such file")],
)
def test_clusters_that_cannot_be_are_refused(name, reason):
    with pytest.raises(InputError, match=reason):
        Cluster(name)


def test_the_command_plans_what_then_runs_and_the_report_shows_it(project):
    status, out, err = finish(project.command("plan", "recipe.yaml", "--json", "--html", "a.html"))
    assert status == 0, err
    assert not (project.path / "runs").exists()
    assert '"activity": "work"' in (project.path / "a.html").read_text()
    planned, run = json.loads(out), project.train()
    ran = json.loads((run.path / "plan.json").read_text())
    assert ran["placement"] == planned["placement"]
    assert f'"predicted_seconds": {ran["step_seconds"]}' in (run.path / "report.html").read_text()
    status, out, err = finish(project.command("plan", "recipe.yaml", "--cluster", "2xH100"))
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["call", "train", "generate"]


def test_under_a_cap_auto_trains_where_replicas_do_not_fit(project):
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


def test_a_resumed_run_keeps_its_plan_until_it_is_asked_for_another(project):
    output = project.train().path

    def resume(*settings):
        rollmesh.train(project.recipe, [f"output={output}", "device=cpu", *settings])
        return json.loads((output / "plan.json").read_text())

    plan = resume()
    plan["placement"]["train"]["micro_batch_tokens"] = 77  # as other speeds might have chosen
    (output / "plan.json").write_text(json.dumps(plan))
    assert resume("steps=2")["placement"] == plan["placement"]
    assert resume("steps=3", "memory_gib=1")["placement"]["train"]["micro_batch_tokens"] > 77


def test_free_memory_is_within_the_processs_own_limit():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    try:
        free = hardware.free_bytes(torch.device("cpu"), hardware.Share())
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert free == pytest.approx(2**29, rel=0.1)


def predict(folder, *rows):
    path = folder / "runs.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
    return list(csv.DictReader(io.StringIO(simulate(path))))


def test_simulated_training_is_physical_and_reads_no_measurement(tmp_path):
    plain, measured, recomputed, whole = predict(
        tmp_path,
        TRAINING,
        TRAINING | {"step_time_s": 1e-3, "peak_mem_gib": 1},
        TRAINING | {"recompute": "full"},
        TRAINING | {"tp": 1, "zero_stage": 0},
    )
    assert plain["framework"] == RUN["framework"]
    at_peak = 6 * 8e9 * 4096 * 128 / (16 * 989e12)
    assert 0.25 < at_peak / float(plain["predicted_time_s"]) < 0.65
    assert measured["predicted_time_s"] == plain["predicted_time_s"]
    assert 1.2 < float(recomputed["predicted_time_s"]) / float(plain["predicted_time_s"]) < 1.4
    assert float(recomputed["predicted_mem_gib"]) < float(plain["predicted_mem_gib"])
    assert (plain["predicted_fits"], whole["predicted_fits"]) == ("1", "0")


def test_simulated_decoding_is_bound_by_reading_the_weights(tmp_path):
    (row,) = predict(tmp_path, RUN | {"n_gpus": 1, "batch": 1, "prompt_len": 8, "gen_len": 100})
    assert 1 < float(row["predicted_time_s"]) / (100 * 15e9 / 3350e9) < 2


def test_a_row_that_cannot_be_simulated_is_named(tmp_path):
    with pytest.raises(InputError, match=r"runs\.csv.*3.*`hidden` is many"):
        predict(tmp_path, TRAINING, TRAINING | {"hidden": "many"})
    with pytest.raises(InputError, match="take 32 GPUs"):
        predict(tmp_path, TRAINING | {"dp": 16})


def test_a_faster_layout_that_is_passed_over_is_explained(plan):
    chosen = plan("2x8xH100", "algorithm=sft")
    step = chosen["step_seconds"]
    assert "2.00x as fast" in write_table(chosen | {"one_layout_seconds": 2 * step})
    assert "It is not chosen" in write_table(chosen | {"one_layout_seconds": 0.9 * step})
