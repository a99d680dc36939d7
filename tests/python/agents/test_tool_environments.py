"""Environments in TRL's style, whose methods are the model's tools."""

import asyncio
import contextlib
import os
import random
import time

import numpy as np
import pytest

from pools import open_callables
from rollmesh import InputError
from rollmesh.agents.environments import Environments
from rollmesh.config.functions import EnvironmentConfig
from trainers import make_trainer


def make_dice():
    """Returns a class that is pickled by value, so that a process need not import this module."""

    class Dice:
        resets = 0

        @property
        def broken(self):
            raise AssertionError

        async def reset(self, **_):
            self.resets += 1
            self.total = random.randrange(10**6)
            await asyncio.sleep(0)
            return f"{self.total} {np.random.randint(10**6)}"

        def step(self, by: int) -> int:
            """Adds to the total.

            Args:
                by: How much.
            """
            self.total += 6 // by
            return self.total

        def _helper(self):
            pass

        async def get_reward(self):
            return self.resets

    return Dice


@contextlib.contextmanager
def open_environments(make, style="auto", processes=0, timeout=60):
    with open_callables("environment", make, processes=processes) as pool:
        yield Environments(EnvironmentConfig(function=make, style=style, timeout=timeout), pool)


def settle(*episodes):
    while not all(each.wait(0.01) for each in episodes):
        pass
    return [each.poll().text for each in episodes]


@pytest.mark.parametrize("processes", [0, 1])
def test_a_group_shares_its_random_task_and_its_instances_are_reused(processes):
    dice = make_dice()
    states = random.getstate(), np.random.get_state()[1].tolist()
    with open_environments(lambda: dice(), "tools", processes) as environments:
        assert [each["function"]["name"] for each in environments.traits.tool_schemas] == ["step"]
        episodes = [environments.begin({}, group) for group in "aab"]
        first, second, other = settle(*episodes)
        assert first == second
        assert not {*first.split()} & {*other.split()}
        calls = [episodes[0].call_tool("step", {"by": by}) for by in (1, 0, 2)]
        settle(episodes[0])
        total = int(first.split()[0])
        assert [calls[0]().text, calls[2]().text] == [str(total + 6), str(total + 9)]
        assert "by zero" in calls[1]().message
        episodes[0].release()
        again = environments.begin({}, "b")
        again.finish()
        settle(again)
        assert again.outcome.value == 2
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states


def test_an_instance_whose_tool_was_overdue_fails_its_episode_and_is_not_reused():
    class Slow:
        def reset(self):
            pass

        def close(self):
            """Hangs."""
            time.sleep(20)

    with open_environments(Slow, timeout=0.1) as environments:
        episode = environments.begin({}, "a")
        instance = episode.instance
        episode.call_tool("close", {})
        settle(episode)
        assert "took over 0.1 s" in episode.outcome.text
        episode.release()
        assert environments.begin({}, "a").instance not in (instance, None)


class Plain:
    def reset(self, **_):
        return os.urandom(4).hex()


class Undescribed(Plain):
    def look(self):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": lambda: 1}, "has no `reset` method"),
        ({"environment": {"function": Plain, "style": "steps"}}, "has no `step` method"),
        ({"environment": Undescribed}, "`look`, which cannot be described"),
        ({"environment": Plain, "reward": []}, "gives no reward"),
        ({"environment": Plain}, "different things"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(project, settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(project, reward_processes=0, **settings).train()


def test_a_reward_reads_an_instance_only_after_its_async_get_reward(project):
    class Slow:
        points = 0

        def reset(self, **_):
            pass

        async def get_reward(self):
            await asyncio.sleep(0.1)
            self.points = 2
            return 1

    def read(environments):
        return [each.points for each in environments]

    trainer = make_trainer(project, environment=Slow, reward=read, reward_processes=0)
    trainer.train()
    assert trainer.history[0]["reward"] == 3


def test_a_reward_in_another_process_is_refused_the_instances(project):
    (project.path / "game.py").write_text("class Game:\n    reset = step = print")
    project.set_reward("def score(environments=None): pass")
    refusal = project.refusal(f"environment={project.path / 'game.py'}:Game")
    assert "instances only if `reward_processes` is 0" in refusal
