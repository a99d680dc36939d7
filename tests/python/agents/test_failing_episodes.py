"""Episodes that raise, hang, die or are slow."""

import psutil
import pytest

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


@pytest.mark.parametrize("placement", ["auto", "{train: {workers: [0]}, generate: {workers: [1]}}"])
def test_a_slow_episode_goes_on_across_an_update(project, workers, placement):
    """The slow row's episodes wait for the first step's metrics, so that step cannot wait for
    them."""
    project.set_agent(f"{AGENT}\nrun = patient")
    project.set_rows([{"prompt": prompt} for prompt in ["slow", *GOOD]])
    output = project.path / "run0"
    settings = (
        "batch={rows: 2, samples: 4}",
        "data.shuffle=false",
        "max_staleness=2",
        "optimizer.lr=1e-2",
        f"placement={placement}",
        f"agent.args.metrics={output / 'metrics.jsonl'}",
    )
    run = project.train(*settings, "steps=3", on=workers)
    slow = [line for line in run.samples if line["row"] == 0]
    assert len(slow) == 4
    assert all(line["step"] > 1 for line in slow)
    assert sorted(run.column("row")) == sorted([*range(6)] * 4)
    assert all(line["step"] - 1 - min(line["versions"]) <= 2 for line in run.samples)
