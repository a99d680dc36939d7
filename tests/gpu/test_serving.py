"""`rollmesh serve` on GPUs gives the tokens of transformers, and decodes from graphs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_servers import NEW_TOKENS, check_greedy_tokens, serve
from gpus import EXPERT_SIZES, IS_PRETEND, LATENT, SIZES, list_decoding_steps
from plain_lora import WithAdapter, save_random_adapter

ADAPTERS = {"some": ["q_proj", "v_proj", "kv_b_proj"], "other": ["o_proj", "up_proj", "down_proj"]}


@pytest.fixture
def project(project):
    project.set_model("llama", SIZES)
    return project


@pytest.mark.parametrize("is_latent", [False, True], ids=["attention", "latent attention"])
def test_adapters_are_served_together_from_graphs(project, request, is_latent):
    if is_latent:
        project.set_model("deepseek_v3", LATENT)
    models = {"m": project.model}
    for seed, (name, modules) in enumerate(ADAPTERS.items()):
        save_random_adapter(project.model, project.path / name, modules, seed)
        models[name] = WithAdapter(project.model, project.path / name)
    counters = request.getfixturevalue("counters") if IS_PRETEND else None
    with serve(project, *(f"--lora={name}={name}" for name in ADAPTERS)) as server:
        url = server.stdout.readline().strip()
        # This request captures the graph, which then serves an adapter that it has never seen.
        check_greedy_tokens(url, "other", models["other"])
        if counters:
            counters.reset()
        check_greedy_tokens(url, "some", models["some"])
        if counters:
            log = counters.read()
            assert not log.of("capture")
            assert len(log.of("replay")) >= NEW_TOKENS - 1
            assert {len(step.of("wait")) for step in list_decoding_steps(log)} == {1}
        with ThreadPoolExecutor(len(models)) as pool:
            assert len(set(pool.map(check_greedy_tokens, [url] * 3, models, models.values()))) == 3


def test_an_adapter_of_experts_is_served_beside_its_base(project):
    project.set_model("qwen3_moe", EXPERT_SIZES)
    run = project.train("lora.rank=16", "optimizer.lr=0.02")
    models = {"m": project.model, "tuned": run.model()}
    with serve(project, f"--lora=tuned={run.path / 'adapter'}") as server:
        urls = [server.stdout.readline().strip()] * 2
        with ThreadPoolExecutor(2) as pool:
            assert len(set(pool.map(check_greedy_tokens, urls, models, models.values()))) == 2


@pytest.mark.parametrize(
    "split",
    [
        pytest.param("--pp=2", marks=pytest.mark.hardware),
        pytest.param("--tp=2", marks=pytest.mark.gpus(2)),
    ],
)
def test_a_split_model_serves_the_tokens_of_transformers(project, split):
    with serve(project, split) as server:
        check_greedy_tokens(server.stdout.readline().strip(), "m", project.model)


@pytest.mark.hardware
def test_tp_on_one_gpu_is_refused(project, monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    with serve(project, "--tp=2") as server:
        assert server.wait(120) == 2
        assert "--tp" in server.stderr.read()
