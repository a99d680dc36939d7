"""A run that is stopped, killed or out of disk goes on to the same bits as an unbroken one."""

import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

import rollmesh
from projects import REWARD, Run
from rollmesh.data.tokenizer import Tokenizer
from waiting import wait_for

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
    held_out = project.path / "held_out.jsonl"
    held_out.write_text('{"prompt": "b c"}\n{"prompt": "4"}\n')
    return [
        *SETTINGS,
        f"data.eval={held_out}",
        "eval.every=2",
        "device=cpu",
        *more,
    ]


def checkpoints(path):
    return sorted(each.name for each in (path / "checkpoints").iterdir())


@pytest.mark.quick
@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("qwen3", "bfloat16")])
def test_a_moved_run_resumes_with_more_steps_and_equals_an_unbroken_one(project, family, dtype):
    project.set_model(family)
    settings = arguments(project, f"dtype={dtype}")
    unbroken = project.train(*settings, "steps=7")
    moved = shutil.move(project.train(*settings, "steps=4").path, project.path / "moved")
    for _ in range(2):  # The second start finds nothing left to do.
        result = rollmesh.train(
            project.recipe, [*settings, "steps=7", f"output={moved}", "checkpoint.every=1"]
        )
        assert outcome(moved) == outcome(unbroken.path)
        assert result["eval_reward_before"] == unbroken.result["eval_reward_before"]
    assert checkpoints(moved) == ["step-00000006", "step-00000007"]


@pytest.fixture(scope="module")
def forks():
    """A multiprocessing context whose processes start quickly, with the imports already done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "rollmesh.trainer.training_loop",
            "transformers.models.llama.modeling_llama",
            "transformers.models.auto.tokenization_auto",
        ]
    )
    return context


def count_steps(path):
    log = path / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def test_a_run_that_is_killed_and_resumed_thirty_times_equals_an_unbroken_one(project, forks):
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
        if kill % 5 == 4:  # Kill it while it starts and truncates its logs.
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


@pytest.mark.parametrize(
    ("number", "staleness"), [(signal.SIGINT, 0), (signal.SIGTERM, 2), (signal.SIGHUP, 0)]
)
def test_a_signal_saves_every_finished_step(project, request, number, staleness):
    output = project.path / "stopped"
    settings = arguments(project, "checkpoint.every=0", "eval.every=0")
    settings.append(f"max_staleness={staleness}")
    process = project.command(
        "train", "recipe.yaml", *settings, "steps=1000000", f"output={output}"
    )
    request.addfinalizer(process.kill)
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
    # The limit on a file's size admits the weights, but not the optimiser's moments.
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


def test_a_disk_that_fills_under_any_library_is_named(project, monkeypatch, capsys):
    path = project.train().path
    save = Tokenizer.save

    def save_to_full_disk(tokenizer, folder, **keywords):
        (folder / "tokenizer.json").symlink_to("/dev/full")
        save(tokenizer, folder, **keywords)

    monkeypatch.setattr(Tokenizer, "save", save_to_full_disk)
    with pytest.raises(OSError, match="step-00000002") as caught:
        rollmesh.train(project.recipe, ["device=cpu", "steps=2", f"output={path}"])
    assert caught.value.errno == errno.ENOSPC
    assert "step 1 is saved" in capsys.readouterr().err
    assert checkpoints(path) == ["step-00000001"]


def test_a_run_goes_on_when_nothing_reads_its_output(project):
    project.set_reward(REWARD.replace("    return", "    print('scoring', flush=True)\n    return"))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rollmesh", "train", project.recipe, "steps=2", "device=cpu"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    run = Run(project.path / "runs/recipe", None)
    assert [step["failed_rewards"] for step in run.metrics] == [0, 0]
    assert (run.path / "model/model.safetensors").is_file()


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(project, name, capsys):
    settings = arguments(project, "checkpoint.every=2")
    path = project.train(*settings, "steps=4").path
    victim = path / "checkpoints/step-00000004" / name
    content = victim.read_bytes()
    if name == "state.json":
        damaged = content.replace(b'"updates": ', b'"updates": 1')
    else:
        damaged = content[:-9000] + bytes(8192) + content[-808:]
    victim.write_bytes(damaged)
    rollmesh.train(project.recipe, [*settings, "steps=5", f"output={path}"])
    said = capsys.readouterr().err
    assert f"step-00000004 is damaged ({name}" in said
    assert "resuming from step 2" in said
    assert outcome(path) == outcome(project.train(*settings, "steps=5").path)
    assert (path / "checkpoints/step-00000004.damaged" / name).read_bytes() == damaged


# While the file `down` exists, the "calls" reward fails from its sixth call on, as a service would.
# The "rows" reward fails from the sixth row on, so retrying an earlier row does not reveal it.
OUTAGES = {
    "calls": "next(calls) >= 5",
    "rows": "prompts[0].startswith('row') and int(prompts[0][4:]) >= 5",
}


@pytest.mark.parametrize(("outage", "saved"), [("calls", 1), ("rows", 2)])
def test_steps_in_which_the_reward_was_down_are_done_again(project, monkeypatch, outage, saved):
    monkeypatch.setattr("rollmesh.rewards.functions._OUTAGE_SECONDS", 0.2)
    down = project.path / "down"
    project.set_rows([{"prompt": f"row {number}"} for number in range(12)])
    project.set_reward(
        "import itertools, os\ncalls = itertools.count()\n"
        "def score(prompts, completion_ids):\n"
        f"    assert not (os.path.exists({str(down)!r}) and {OUTAGES[outage]})\n"
        "    return [sum(ids) % 7 for ids in completion_ids]"
    )
    settings = arguments(project, "steps=6", "data.shuffle=false", "reward_processes=1")
    settings += ["batch.updates=1", "eval.every=0", "checkpoint={every: 1, keep: 1}"]
    unbroken, path = project.train(*settings), project.path / "broken"
    down.touch()
    assert "reward" in project.refusal(*settings, f"output={path}")
    assert checkpoints(path) == [f"step-{saved:08}"]
    assert not (path / "model").exists()
    down.unlink()
    rollmesh.train(project.recipe, [*settings, f"output={path}"])
    assert outcome(path) == outcome(unbroken.path)


def test_steps_of_a_reward_that_gives_only_none_are_not_saved(project):
    project.set_reward("def score(prompts):\n    return [None] * len(prompts)")
    assert "only None" in project.refusal("steps=3", "checkpoint.every=1")
    assert not (project.path / "run0/checkpoints").exists()


@pytest.mark.parametrize(
    "settings",
    [("max_staleness=1", "dtype=bfloat16"), ("max_staleness=3", "lora.rank=2")],
    ids=" ".join,
)
def test_staleness_does_not_depend_on_checkpoints_evaluations_or_stops(project, settings):
    settings = arguments(project, *settings, "steps=8", "checkpoint.every=0", "eval.every=0")
    plain = project.train(*settings)
    broken = project.train(*settings, "steps=3", "checkpoint.every=2").path
    for steps in (4, 8):
        rollmesh.train(
            project.recipe, [*settings, f"steps={steps}", "eval.every=1", f"output={broken}"]
        )
    metrics, samples, evaluations, weights = outcome(broken)
    assert (metrics, samples, [evaluations[0], evaluations[-1]], weights) == outcome(plain.path)


def test_resuming_with_changed_settings_or_files_is_refused_by_name(project):
    path = project.train("steps=2").path
    again = (f"output={path}", "steps=3")
    assert "`optimizer.lr` was 1e-06 and is now 0.1" in project.refusal(*again, "optimizer.lr=0.1")
    other = shutil.copytree(project.path / "model", project.path / "other/model")
    assert "`model` was" in project.refusal(*again, f"model={other}")
    assert "is at step 2, past this run's 1" in project.refusal(*again, "steps=1")

    state = path / "checkpoints/step-00000002/state.json"
    content = state.read_text()
    state.write_text(json.dumps(json.loads(content) | {"format_version": 3}))
    assert "has format 3" in project.refusal(*again)
    state.write_text(content)
    project.set_rows([{"prompt": "other"}])
    assert "`data.train` have changed" in project.refusal(*again)
    state.with_name("optimizer.safetensors").unlink()
    assert "is damaged (optimizer.safetensors" in project.refusal(*again)
    shutil.rmtree(path / "checkpoints")
    assert "already holds model" in project.refusal(*again)


def test_a_project_can_move_with_its_runs(project, tmp_path_factory):
    rollmesh.train(project.recipe)
    moved = shutil.copytree(project.path, tmp_path_factory.mktemp("elsewhere") / "project")
    assert rollmesh.train(moved / "recipe.yaml", ["steps=2"])["steps"] == 2
