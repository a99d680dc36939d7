"""When a run on CPUs uses tp, and what it forecasts for quantised weights."""

import json

import pytest

from projects import Project
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import Workers, open_workers
from rollmesh.planning import calibration, cpu_tp
from rollmesh.trainer.dry_run import plan_from_sizes
from rollmesh.trainer.training_loop import run_training

DISTILGPT2 = {"model_type": "gpt2", "n_layer": 6, "n_embd": 768, "n_head": 12, "vocab_size": 50257}
SIZES = """
model: model
device: cpu
dtype: float32
batch: {rows: 2, samples: 4}
sampling: {max_new_tokens: 64}
plan: {prompt_tokens: 100, completion_tokens: 64}
"""


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    recipe = Project(tmp_path_factory.mktemp("workers")).recipe
    with open_workers(load_recipe(recipe, ["workers=2"]), None) as started:
        yield Workers(started.pool)


@pytest.fixture(scope="module")
def speeds(two_workers):
    core.open_devices(core.WorkerGroup(two_workers.pool), "cpu", "auto")
    return core.calibrate(two_workers.pool, bfloat16=False)


@pytest.fixture
def plan(tmp_path, monkeypatch, two_workers, speeds):
    """Plans for two AVX2 workers of one thread. Keyword arguments replace measured speeds."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(DISTILGPT2))
    (tmp_path / "sizes.yaml").write_text(SIZES)
    monkeypatch.setattr(core.DeviceCapabilities, "threads", 1)
    monkeypatch.setattr(core.DeviceCapabilities, "kernels", "avx2")

    def make(*overrides, **measured):
        monkeypatch.setattr(calibration, "_find_speeds", lambda *_: speeds | measured)
        recipe = load_recipe(tmp_path / "sizes.yaml", overrides, to_plan=True)
        return plan_from_sizes(recipe, two_workers.pool)

    return make


def list_tps(job):
    return {call.mesh.shape.tp for call in job.plan.calls.values()}


@pytest.mark.parametrize("link", [1e3, 1e12])
def test_only_a_small_batch_gets_tp_whatever_the_probe_measured(plan, link):
    assert list_tps(plan(link=link, sums=link / 1e3)) == {2}
    assert list_tps(plan("batch={rows: 32, samples: 8}", link=link, sums=link / 1e3)) == {1}


def test_a_prefill_attends_at_the_rate_of_training_and_only_decoding_waits_for_keys(plan):
    def time_generation(new_tokens, decoding_flops):
        sizes = (f"sampling.max_new_tokens={new_tokens}", "plan={prompt_tokens: 900}")
        job = plan(*sizes, "placement.train.dp=2", decoding_flops=decoding_flops)
        return job.planner.forecast.calls[1].seconds

    assert time_generation(1, 1e7) == time_generation(1, 1e10)
    assert time_generation(64, 1e7) > 2 * time_generation(64, 1e10)


def test_a_short_step_and_a_given_layout_get_no_tp(plan, tmp_path, monkeypatch):
    assert list_tps(plan("placement.generate.dp=2")) == {1}
    small = DISTILGPT2 | {"n_layer": 1, "vocab_size": 256}
    (tmp_path / "model/config.json").write_text(json.dumps(small))
    short = ("sampling.max_new_tokens=2", "plan={prompt_tokens: 2}")
    assert list_tps(plan(*short)) == {1}
    monkeypatch.setattr(cpu_tp, "_MIN_STEP_SECONDS", 0)
    assert list_tps(plan(*short)) == {2}


@pytest.mark.parametrize(("first", "later"), [(2, 1), (1, 2)])
def test_a_resumed_run_keeps_its_tp_even_if_it_plans_again(
    project, two_workers, monkeypatch, first, later
):
    output = project.path / "run"
    for tp, settings in ((first, []), (later, ["steps=2", "memory_gib=1"])):
        monkeypatch.setattr(cpu_tp, "choose_tp", lambda *_, tp=tp, **__: tp)
        recipe = load_recipe(project.recipe, [f"output={output}", "device=cpu", *settings])
        run_training(recipe, two_workers)
        placement = json.loads((output / "plan.json").read_text())["placement"]
        assert {call["tp"] for call in placement.values()} == {first}


def test_the_measured_speed_of_quantised_products_reaches_the_forecast(plan, speeds):
    assert len({1, speeds["int8_speedup"], speeds["int4_speedup"]}) == 3

    def time_step(**measured):
        job = plan("lora.rank=8", "quantization=int4", "placement.train.dp=2", **measured)
        return job.planner.forecast.timeline.step_seconds

    assert time_step(int8_speedup=2, int4_speedup=3) < time_step(int8_speedup=2, int4_speedup=1)
    assert time_step(int8_speedup=2, int4_speedup=3) < time_step(int8_speedup=1, int4_speedup=3)
