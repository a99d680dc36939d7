"""A run changes and deletes only the files that it wrote."""

import os
import shutil

import pytest

import rollmesh
from rollmesh.system import files
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.report.page import write_report


def snapshot(folder):
    return {name: (folder / name).read_bytes() for name in files.list_files(folder)}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}\n")
    return {name: (folder / name).read_bytes() for name in names}


def test_what_the_user_adds_to_a_run_stays(project):
    settings = ("lora.rank=2", "optimizer.lr=0.1", "checkpoint.keep=1")
    path = project.train(*settings).path
    mine = plant(
        path,
        "model/README.md",
        "model/.git/HEAD",
        "adapter/README.md",
        "checkpoints/step-00000001/notes.txt",
        "checkpoints/step-00000000/notes.txt",
        "checkpoints/.mine.partial/notes.txt",
        ".model.partial/notes.txt",
        ".backup.removed/notes.txt",
        ".plan.json.partial",
    )
    backup = shutil.copytree(path, project.path / "backup", copy_function=os.link)
    before = snapshot(backup)
    for steps in (1, 3):
        rollmesh.train(
            project.recipe, ["device=cpu", *settings, f"steps={steps}", f"output={path}"]
        )
        now = snapshot(path)
        assert mine.items() <= now.items()
        is_same = now["model/model.safetensors"] == before["model/model.safetensors"]
        assert is_same == (steps == 1)
    assert os.listdir(path / "checkpoints/step-00000001") == ["notes.txt"]
    assert snapshot(backup) == before


@pytest.mark.parametrize(
    "names",
    [
        ("plan.json", "recipe.yaml", "samples.jsonl"),
        ("plan.json",),
        ("rollmesh.json",),
        ("report.html",),
        ("trace.json",),
        ("model",),
        ("model/config.json",),
        ("checkpoints/step-00000001/weights.bin",),
    ],
    ids=" ".join,
)
def test_a_new_run_refuses_a_folder_with_files_that_it_would_overwrite(project, names):
    mine = plant(project.path / "taken", *names)
    refusal = project.refusal(f"output={project.path / 'taken'}")
    assert any(name.removesuffix("/weights.bin") in refusal for name in names)
    assert snapshot(project.path / "taken") == mine


def test_a_run_does_not_mix_its_output_with_its_input(project):
    before = snapshot(project.path)
    assert "`model` is" in project.refusal(f"output={project.path}")
    assert snapshot(project.path) == before
    run = project.train().path
    assert "saves its own" in project.refusal(f"model={run}", f"output={run}")
    data = project.path / "data"
    data.mkdir()
    shutil.copy(project.path / "rows.jsonl", data)
    for steps in (1, 2):  # The second start must not read the logs of the first as data.
        rollmesh.train(project.recipe, [f"output={data}", f"data.train={data}", f"steps={steps}"])


def test_a_file_of_the_run_becomes_the_users_when_it_is_edited(project, capsys):
    path = project.train("trace=true").path
    again = ["trace=true", f"output={path}"]
    for name in ("model/config.json", "recipe.yaml", "plan.json", "report.html", "trace.json"):
        with (path / name).open("a") as file:
            file.write("\n")
    edited = snapshot(path)
    del edited["rollmesh.json"]
    rollmesh.train(project.recipe, ["device=cpu", *again])
    assert capsys.readouterr().err.count("warning: " + str(path)) == 5
    assert edited.items() <= snapshot(path).items()

    # A run that would have to replace an edited file is refused before it trains.
    assert "model/config.json has been changed" in project.refusal(*again, "steps=2")
    (path / "model/config.json").rename(path / "model/my_config.json")
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "note": "mine"}\n')
    assert "metrics.jsonl has been changed" in project.refusal(*again, "steps=2")
    (path / "metrics.jsonl").rename(path / "my_metrics.jsonl")
    assert rollmesh.train(project.recipe, ["device=cpu", *again, "steps=2"])["steps"] == 2
    assert "metrics.jsonl is gone" in capsys.readouterr().err


def test_folders_may_be_links(project):
    output, elsewhere = project.path / "linked", project.path / "elsewhere"
    output.mkdir()
    for name in ("model", "checkpoints"):
        (output / name).symlink_to(elsewhere / name)
    again = [f"output={output}", "checkpoint.keep=1"]
    assert "a link that leads to no folder" in project.refusal(*again)
    mine = plant(elsewhere, "model/README.md", "checkpoints/README.md")
    for steps in (1, 2):
        rollmesh.train(project.recipe, ["device=cpu", *again, f"steps={steps}"])
    assert (output / "model").is_symlink()
    assert (elsewhere / "model/model.safetensors").is_file()
    assert sorted(os.listdir(elsewhere / "checkpoints")) == ["README.md", "step-00000002"]
    assert mine.items() <= snapshot(elsewhere).items()


def test_a_report_overwrites_only_an_unedited_report(project):
    run, page = project.train().path, project.path / "page.html"
    write_report([run], page)
    page.write_bytes(page.read_bytes().partition(b"\n")[2])  # Format 1 wrote no first line.
    for _ in range(2):
        write_report([run], page)
    page.write_text(page.read_text().replace("<h2>Curves", "<h2>My curves"))
    for path in (page, project.recipe, run / "metrics.jsonl"):
        before = path.read_bytes()
        with pytest.raises(rollmesh.InputError, match="is not replaced"):
            write_report([run], path)
        assert path.read_bytes() == before


def test_a_new_folder_touches_nothing_beside_it(tmp_path):
    mine = plant(tmp_path, ".saved.partial/notes.txt", ".other.removed/notes.txt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    for name in ("saved", "link"):
        with files.new_folder(tmp_path / name) as folder:
            (folder / "config.json").write_text("{}")
        assert os.listdir(tmp_path / name) == ["config.json"]
        with pytest.raises(rollmesh.InputError, match="already holds"):
            files.new_folder(tmp_path / name).__enter__()
    (tmp_path / "link").unlink()
    assert mine.items() <= snapshot(tmp_path).items()


def use_every_verb(folder, version):
    owned = OwnedFiles(folder)
    owned.remove_leftovers()
    owned.write("plan.json", version)
    owned.cut("log", 0)
    for line in ("a\n", "b\n", "c\n"):
        owned.append("log", line)
    for name in ("model", "checkpoints/old"):
        with owned.write_folder(name) as partial:
            for each in ("config.json", f"shard-{version}", "weights"):
                (partial / each).write_text(version)
    owned.cut("log", 2)
    owned.remove_folder("checkpoints/old")
    owned.close("logs")


class Crash(BaseException):
    pass


def test_after_a_crash_at_any_moment_a_run_still_owns_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def crashes_at(moment, folder):
        """Makes every file operation fail from number `moment` on, which also prevents clean-up."""
        calls = iter(range(moment))

        def mortal(real):
            def call(*arguments, **keywords):
                if next(calls, None) is None:
                    raise Crash
                return real(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir", "truncate", "fsync"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                use_every_verb(folder, "2")
            except Crash:
                return True
        return False

    for moment in range(1000):
        folder = tmp_path / str(moment)
        mine = plant(folder, "model/README.md")
        use_every_verb(folder, "1")
        has_crashed = crashes_at(moment, folder)
        if (folder / "model/config.json").exists():  # Then the folder is whole, of one version.
            version = (folder / "model/config.json").read_text()
            for name in ("weights", f"shard-{version}"):
                assert (folder / "model" / name).read_text() == version
        use_every_verb(folder, "3")
        left = snapshot(folder)
        del left["rollmesh.json"]
        own = ("plan.json", "model/config.json", "model/shard-3", "model/weights")
        assert left == mine | {"log": b"a\n"} | dict.fromkeys(own, b"3")
        if not has_crashed:
            break
    assert 30 < moment < 999
