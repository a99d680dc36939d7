"""Episodes of an environment share processes, and one's failure harms no other."""

import psutil
import pytest

from pools import is_alive, read_pids, write
from rollmesh.agents.environments import Environments
from rollmesh.config.functions import EnvironmentConfig
from waiting import wait_for

COUNTER = """
import asyncio, os, pathlib, random, re, sqlite3, subprocess, time

HERE = pathlib.Path(__file__).parent

class Counter:
    def reset(self, name):
        self.name, self.count = name, 0
        self.database = sqlite3.connect(":memory:")  # Only this thread may use it.
        return str(random.random()) if name == "random" else name

    def step(self, text):
        self.database.execute("select 1")
        self.count += 1
        exec(text)
        return f"{self.name} {self.count}", 1, False

    def close(self):
        (HERE / f"{self.name}.closed").touch()
"""


class Table:
    """Plays several episodes of COUNTER, an environment that executes each turn as Python."""

    def __init__(self, folder, open_pool, names, size=1, timeout=3):
        write(folder, {"game.py": COUNTER})
        settings = EnvironmentConfig(function=f"{folder / 'game.py'}:Counter", timeout=timeout)
        self.pool = open_pool("environment", settings.function, size=size)
        self.environments = Environments(settings, self.pool)
        self.episodes = {name: self.environments.begin({"name": name}, name) for name in names}
        self.play()

    def play(self, **turns):
        for name, text in turns.items():
            self.episodes[name].step(text)
        while None in (seen := [episode.poll() for episode in self.episodes.values()]):
            self.pool.poll(0.01)
        return [observation.text for observation in seen]


def test_a_hung_step_is_ended_and_harms_no_other_episode(tmp_path, open_pool):
    table = Table(tmp_path, open_pool, ["blocked", "busy", "random"])
    blocked = (
        "child = subprocess.Popen(['sleep', '600'])\n"
        "(HERE / 'pids').write_text(f'{os.getpid()} {child.pid}')\n"
        "child.wait()"
    )
    busy = "try: exec('while True: pass')\nfinally: (HERE / 'ended').touch()"
    assert table.play(blocked=blocked, busy=busy, random="") == ["", "", "random 1"]
    assert "took over 3 s" in table.episodes["busy"].outcome.text
    wait_for((tmp_path / "ended").exists, 20)
    assert table.play(random="")[2] == "random 2"
    for episode in table.episodes.values():
        episode.release()
    pids = read_pids(tmp_path)
    wait_for(lambda: table.pool.poll(0.01) or not any(map(is_alive, pids)), 20)
    assert len(list(tmp_path.glob("*.closed"))) == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("os._exit(1)", "ended its process"), ("re.match('(a*)*b', 'a' * 99)", "took over 3 s")],
)
def test_the_other_episodes_of_a_lost_process_are_replayed_in_a_new_one(
    tmp_path, monkeypatch, open_pool, fault, cause
):
    monkeypatch.setattr("rollmesh.user_code.process.FROZEN_SECONDS", 0.5)
    table = Table(tmp_path, open_pool, ["stepping", "culprit", "resting", "random"])
    table.play(stepping="", resting="")
    assert table.play(stepping="time.sleep(0.2)", culprit=fault)[:2] == ["stepping 2", ""]
    assert table.play(resting="", random="")[2:] == ["resting 2", ""]
    outcomes = {name: episode.outcome for name, episode in table.episodes.items()}
    assert outcomes["stepping"].value == outcomes["resting"].value == 2
    assert cause in outcomes["culprit"].text
    assert "went differently" in outcomes["random"].text


def test_hundreds_of_episodes_step_at_once_in_few_processes(tmp_path, open_pool):
    names = [f"e{number}" for number in range(300)]
    before = len(psutil.Process().children())
    table = Table(tmp_path, open_pool, names, size=2, timeout=60)
    meet = (
        "(HERE / f'{self.name}.here').touch()\n"
        "while not (HERE / 'e299.here').exists(): time.sleep(0.1)"
    )
    assert table.play(**dict.fromkeys(names, meet)) == [f"{name} 1" for name in names]
    assert len(psutil.Process().children()) - before <= 2
    table.pool.close()
    assert len(list(tmp_path.glob("*.closed"))) == 300
