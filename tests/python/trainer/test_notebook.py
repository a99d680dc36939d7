"""A `Trainer` in a process like a notebook's: no source file, and a running event loop."""

import json
import os
import signal
import subprocess
import sys

from projects import finish
from trainers import ROWS, SETTINGS, read_results

DEFINITIONS = f"""
import asyncio, json, psutil, rollmesh

MODULUS = 7

def total(ids):
    return sum(ids) % MODULUS

async def score(completion_ids):
    return [total(ids) for ids in completion_ids]

def make(**keywords):
    return rollmesh.Trainer("model", train_data={ROWS}, reward=score, **{SETTINGS} | keywords)

def in_cell(function):
    async def cell():
        return function()

    return asyncio.new_event_loop().run_until_complete(cell())
"""


def start(project, *arguments):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=project.path,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def test_a_cell_trains_and_a_script_with_no_guard_resumes_its_run(project):
    cells = """
print(in_cell(make(output="first").train)["model"])
print(in_cell(make(seed=1).train)["model"])
"""
    status, out, err = finish(start(project, "-c", DEFINITIONS + cells))
    assert status == 0, err
    first, second = ((project.path / line).parent for line in out.splitlines())
    assert read_results(first) == read_results(project.train().path) != read_results(second)

    script = "print('started'); print(make(steps=2, workers=2, output='first').train()['model'])"
    (project.path / "script.py").write_text(f"\n\n{DEFINITIONS}{script}")
    status, out, err = finish(start(project, "script.py"))
    assert status == 0, err
    assert out.splitlines() == ["started", str(first / "model")]
    assert "resuming from step 1" in err
    assert "has changed" not in err


def test_ctrl_c_saves_the_run_leaves_no_process_and_the_session_goes_on(project):
    cells = """
trainer = make(steps=100_000, workers=2, output='run')
try:
    in_cell(trainer.train)
except KeyboardInterrupt:
    left = [each.cmdline() for each in psutil.Process().children(recursive=True)]
    done = len(trainer.history)
    print(json.dumps([left, done, in_cell(make(steps=done + 1, output='run').train)["steps"]]))
"""
    with start(project, "-c", DEFINITIONS + cells) as process:
        try:
            assert any(line.startswith("step") for line in process.stderr)
            os.killpg(process.pid, signal.SIGINT)  # Jupyter signals the kernel's whole group
            status, out, err = finish(process)
        finally:
            process.kill()
    assert status == 0, err
    left, done, steps = json.loads(out)
    assert left == []
    assert f"resuming from step {done} " in err
    assert steps == done + 1
