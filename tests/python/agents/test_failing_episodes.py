"""Episodes that raise, hang, die or are slow."""

import psutil
import pytest
import torch

import rollmesh
import tiny
import truth
from step_checks import LARGE_STEP, assert_gradient_of_autograd

AGENT = """
import asyncio, json, os, pathlib, subprocess, time, urllib.request

def complete(prompt, base_url, api_key):
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    body = json.dumps({"prompt": prompt, "ignore_eos": True}).encode()
    request = urllib.request.Request(f"{base_url}/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["text"]

def misbehave(prompt):
    if prompt == "raise":
        raise ValueError("no luck")
    if prompt == "die":
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path(__file__).with_name(f"child-{child.pid}").touch()
        os._exit(3)
    if prompt == "block":
        time.sleep(600)

def plain(prompt, base_url, api_key):
    text = "" if prompt == "silent" else complete(prompt, base_url, api_key)
    misbehave("block" if prompt == "hang" else prompt)
    return sum(map(ord, text)) % 7

async def concurrent(prompt, base_url, api_key):
    if prompt == "silent":
        return 1
    text = await asyncio.to_thread(complete, prompt, base_url, api_key)
    misbehave(prompt)
    await asyncio.sleep(600 * (prompt == "hang"))
    return sum(map(ord, text)) % 7

async def patient(prompt, base_url, api_key, metrics):
    text = await asyncio.to_thread(complete, prompt, base_url, api_key)
    while prompt == "slow" and not (os.path.exists(metrics) and os.path.getsize(metrics)):
        await asyncio.sleep(0.05)
    text += await asyncio.to_thread(complete, prompt + text + " and", base_url, api_key)
    return sum(map(ord, text)) % 7
"""
BAD = ["raise", "die", "block", "hang", "silent"]
GOOD = ["a", "b c", "1 2 3", "zebra", "the cat", "fox"]


@pytest.mark.parametrize("agent", ["plain", "concurrent"])
def test_failed_episodes_are_counted_and_the_others_train(project, workers, agent):
    project.set_agent(f"{AGENT}\nrun = {agent}")
    project.set_rows([{"prompt": prompt} for prompt in GOOD + BAD])
    settings = ("batch={rows: 11, samples: 2}", "agent.timeout=3", LARGE_STEP)
    run = project.train(*settings, on=workers)
    assert run.metrics[0]["failed_episodes"] == 2 * len(BAD)
    assert sorted(run.column("row")) == sorted([*range(len(GOOD))] * 2)
    assert assert_gradient_of_autograd(project, run)[1] > 0
    children = [int(path.name.partition("-")[2]) for path in project.path.glob("child-*")]
    assert len(children) >= 2
    assert not any(map(psutil.pid_exists, children))


def prepare_slow_row(project):
    """The first row's episodes wait for the first step's metrics, so that step cannot wait for
    them."""
    project.set_agent(f"{AGENT}\nrun = patient")
    project.set_rows([{"prompt": prompt} for prompt in ["slow", *GOOD]])
    return (
        "batch={rows: 2, samples: 4}",
        "data.shuffle=false",
        "max_staleness=2",
        "optimizer.lr=1e-2",
        "checkpoint={every: 1, keep: 3}",
        f"agent.args.metrics={project.path / 'run0/metrics.jsonl'}",
    )


@pytest.mark.parametrize("placement", ["auto", "{train: {workers: [0]}, generate: {workers: [1]}}"])
def test_a_slow_episode_goes_on_across_an_update(project, workers, placement):
    run = project.train(*prepare_slow_row(project), f"placement={placement}", "steps=3", on=workers)
    assert sorted(run.column("row")) == sorted([*range(6)] * 4)
    assert all(line["versions"][-1] > 0 for line in run.samples if line["row"] == 0)
    models = [project.model, run.model(1), run.model(2)]
    for line in run.samples:
        kept = torch.ones(len(line["mask"]), tiny.KNOWN_IDS, dtype=torch.bool)
        by_version = torch.stack([truth.log_probs(each, line, kept) for each in models])
        expected = by_version.gather(0, torch.tensor([line["versions"]]))[0] * truth.mask_of(line)
        torch.testing.assert_close(torch.tensor(line["logprobs"]), expected, rtol=0, atol=2e-4)


def test_a_resumed_run_trains_on_the_row_that_was_put_off(project):
    class StopAtOnce(rollmesh.Callback):
        def on_step_end(self, state, metrics, samples):
            state.request_stop()

    settings = (
        *prepare_slow_row(project),
        f"output={project.path / 'run0'}",
        "device=cpu",
        "steps=3",
    )
    trainer = rollmesh.Trainer.from_recipe(project.recipe, settings, callbacks=StopAtOnce())
    trainer.train()
    assert (project.path / "run0/metrics.jsonl").read_text().count("\n") == 1
    run = project.train(*settings)
    assert sorted(run.column("row")) == sorted([*range(6)] * 4)
    assert 0 not in run.column("row", step=1)


def test_an_evaluation_does_not_wait_for_the_processes_of_paused_episodes(project, workers):
    project.set_agent(f"{AGENT}\nrun = plain")
    settings = ("agent.processes=1", "max_staleness=2", "eval={every: 1, samples: 1}", "steps=2")
    run = project.train(f"data.eval={project.path / 'rows.jsonl'}", *settings, on=workers)
    assert [each["step"] for each in run.read("eval.jsonl")] == [0, 1, 2]


def test_a_few_failing_held_out_rows_do_not_end_the_run(project, workers):
    project.set_agent(f"{AGENT}\nrun = plain")
    project.set_rows([{"question": prompt} for prompt in GOOD])
    held_out = project.path / "held_out.csv"
    held_out.write_text("question\n" + "silent\n" * 5 + "a\n")
    data = f"data={{eval: {held_out}, columns: {{prompt: question}}}}"
    run = project.train(data, "agent.processes=1", "eval.samples=1", on=workers)
    assert [each["failed_episodes"] for each in run.read("eval.jsonl")] == [5, 5]
