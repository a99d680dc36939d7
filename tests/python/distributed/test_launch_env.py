"""Reading a process's rank and its job's address from a launcher's variables."""

import pytest

from rollmesh import InputError
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch_env import find_launch_env


@pytest.fixture
def launch_env_with(project, monkeypatch):
    def find(*overrides, **variables):
        for name, value in {"ROLLMESH_TOKEN": "ours", **variables}.items():
            monkeypatch.setenv(name, str(value))
        return find_launch_env(load_recipe(project.recipe, overrides))

    return find


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],cpu1", "gpu07"), ("a,b[1-2]", "a"), ("r[1-2]n[3,5]", "r1n3")],
)
def test_under_slurm_the_first_node_hosts_rank_zero(launch_env_with, nodes, first):
    launch_env = launch_env_with(SLURM_STEP_NUM_TASKS=8, SLURM_PROCID=5, SLURM_STEP_NODELIST=nodes)
    assert (launch_env.credentials.host, launch_env.credentials.ranks, launch_env.is_rank_zero) == (
        first,
        (5,),
        False,
    )


@pytest.mark.parametrize(
    ("overrides", "variables", "message"),
    [
        (["workers=3"], {}, "`workers` is 3, but this is one of 2"),
        (["launcher=ray"], {}, "`launcher` is ray"),
        ([], {"RANK": 2}, "RANK is 2"),
        ([], {"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ([], {"MASTER_PORT": "http"}, "MASTER_PORT is http"),
    ],
)
def test_settings_that_contradict_the_launcher_are_refused(
    launch_env_with, overrides, variables, message
):
    with pytest.raises(InputError, match=message):
        launch_env_with(
            *overrides, **{"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "alpha"} | variables
        )
