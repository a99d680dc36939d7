"""A run that is stopped, killed or out of disk goes on to the same bits as an unbroken one."""

import json
import multiprocessing
import random
import resource
import shutil
import signal
import time

import pytest

import rollmesh
from conftest import Run, wait_for

SETTINGS = ("batch={rows: 2, updates: 2}", "optimizer.lr=1e-2", "loss.kl=0.1", "sampling.top_k=20")


def outcome(path):
    run = Run(path, None)
    untimed = [
        {k: v for k, v in step.items() if not k.endswith("_seconds")} for step in run.metrics
    ]
    newest = max((path / "checkpoints").iterdir())
    weights = [path / "model/model.safetensors", newest / "optimizer.safetensors"]
    return untimed, run.samples, run.read("eval.jsonl"), [file.read_bytes() for file in weights]


def arguments(project, *more):
    return [
        *SETTINGS,
        f"data.eval={project.path / 'rows.jsonl'}",
        "eval.every=2",
        "device=cpu",
        *more,
    ]


def checkpoints(path):
    return sorted(each.name for each in (path / "checkpoints").iterdir())


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("qwen3", "bfloat16")])
def test_a_longer_run_goes_on_from_a_shorter_one_in_another_place(project, family, dtype):
    project.set_model(family)
    settings = arguments(project, f"dtype={dtype}")
    unbroken = project.train(*settings, "steps=7")
    moved = shutil.move(project.train(*settings, "steps=4").path, project.path / "moved")
    for _ in range(2):  # the second finds nothing left to do
        result = rollmesh.train(
            project.recipe, [*settings, "steps=7", f"output={moved}", "checkpoint.every=1"]
        )
        assert outcome(moved) == outcome(unbroken.path)
        assert result["eval_reward_before"] == unbroken.result["eval_reward_before"]
    assert checkpoints(moved) == ["step-00000006", "step-00000007"]


@pytest.fixture(scope="module")
def forks():
    """Real processes, forked from one that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "rollmesh.training",
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.tokenization_auto",
        ]
    )
    return context


def count_steps(path):
    log = path / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def test_thirty_kills_change_no_bit(project, forks):
    output = project.path / "killed"
    settings = arguments(project, "steps=1000000", "checkpoint.every=2", "eval.every=10")
    chance = random.Random(0)
    kills_while_saving = 0
    for kill in range(30):
        before = count_steps(output)
        process = forks.Process(
            target=rollmesh.train, args=(project.recipe, [*settings, f"output={output}"])
        )
        process.start()
        if kill % 5 == 4:  # while it starts, and cuts the logs back
            time.sleep(chance.uniform(0, 0.6))
        else:
            wait_for(lambda before=before: count_steps(output) > before)
            if kill % 2:
                wait_for(lambda: any(output.glob("checkpoints/.*.partial")))
            time.sleep(chance.uniform(0, 0.01 if kill % 2 else 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills_while_saving += any(output.glob("checkpoints/.*"))
    assert kills_while_saving > 0
    settings.append(f"steps={count_steps(output) + 3}")
    rollmesh.train(project.recipe, [*settings, f"output={output}"])
    assert outcome(output) == outcome(project.train(*settings).path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_every_finished_step(project, number):
    output = project.path / "stopped"
    settings = arguments(project, "checkpoint.every=0", "eval.every=0")
    process = project.command(
        "train", "recipe.yaml", *settings, "steps=1000000", f"output={output}"
    )
    assert any(line.startswith("step       3") for line in process.stderr)
    assert "another run is using" in project.refusal(f"output={output}")
    process.send_signal(number)
    _, err = process.communicate(timeout=60)
    steps = count_steps(output)
    assert process.returncode == 1
    assert f"step {steps} is saved" in err
    assert checkpoints(output) == [f"step-{steps:08}"]
    rollmesh.train(project.recipe, [*settings, f"steps={steps + 2}", f"output={output}"])
    assert outcome(output) == outcome(project.train(*settings, f"steps={steps + 2}").path)


def test_a_write_that_fails_leaves_the_last_checkpoint_whole(project):
    settings = arguments(project, "checkpoint={every: 1, keep: 1}", "eval.every=1")
    output = project.train(*settings).path
    again = [*settings, "steps=2", f"output={output}"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for the weights, but not for the moments.
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((output / "model/model.safetensors").stat().st_size + 1, limits[1])
    )
    try:
        with pytest.raises(OSError, match=r"optimizer\.safetensors"):
            rollmesh.train(project.recipe, again)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(output) == ["step-00000001"]
    rollmesh.train(project.recipe, again)
    assert outcome(output) == outcome(project.train(*settings, "steps=2").path)


def test_a_reward_that_breaks_saves_the_run(project):
    project.set_reward(
        "import itertools\ncalls = itertools.count()\n"
        "def score(completions):\n    assert next(calls) < 10\n    return [0, 1, 2, 3]"
    )
    assert "AssertionError" in project.refusal("steps=19", "batch.rows=5", "reward_processes=1")
    assert checkpoints(project.path / "run0") == ["step-00000014"]


def test_what_would_change_the_run_is_refused_by_name(project):
    path = project.train("steps=2").path
    again = (f"output={path}", "steps=3")
    assert "`optimizer.lr` was 1e-06 and is now 0.1" in project.refusal(*again, "optimizer.lr=0.1")
    other = shutil.copytree(project.path / "model", project.path / "other/model")
    assert "`model` was" in project.refusal(*again, f"model={other}")
    assert "is at step 2, past this run's 1" in project.refusal(*again, "steps=1")

    state = path / "checkpoints/step-00000002/state.json"
    content = state.read_text()
    state.write_text(json.dumps(json.loads(content) | {"format_version": 2}))
    assert "has format 2" in project.refusal(*again)
    state.write_text(content)
    (path / "samples.jsonl").write_text("")
    assert "samples.jsonl has lost lines" in project.refusal(*again)
    state.with_name("optimizer.safetensors").unlink()
    assert "is damaged" in project.refusal(*again)
    project.set_rows([{"prompt": "other"}])
    assert "`data.train` have changed" in project.refusal(*again)
    shutil.rmtree(path / "checkpoints")
    assert "already holds model" in project.refusal(*again)


def test_a_project_can_move_with_its_runs(project, tmp_path_factory):
    rollmesh.train(project.recipe)
    moved = shutil.copytree(project.path, tmp_path_factory.mktemp("elsewhere") / "project")
    assert rollmesh.train(moved / "recipe.yaml", ["steps=2"])["steps"] == 2
