"""Runs the trainers of these tests on one worker that stays up, since starting it takes seconds."""

import contextlib

import pytest

from projects import Project
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import Workers, open_workers


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    recipe = Project(tmp_path_factory.mktemp("worker")).recipe
    with open_workers(load_recipe(recipe, ["device=cpu"]), None) as started:
        yield Workers(started.pool)


@pytest.fixture
def model(project, worker, monkeypatch):
    """The folder of a tiny model. The test's working folder is beside it."""
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(
        "rollmesh.trainer.recovery.open_workers", lambda *_: contextlib.nullcontext(worker)
    )
    return str(project.path / "model")
