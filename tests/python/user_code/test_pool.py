"""The processes that run users' code: what they import, and that they leave nothing behind."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest

from rollmesh import InputError
from rollmesh.agents.environments import Environments
from rollmesh.config.recipe import EnvironmentConfig
from rollmesh.user_code.pool import ProcessPool
from rollmesh.user_code.process import PoolTask
from rollmesh.user_code.protocol import CallRequest, Failure
from waiting import wait_for

# It leaves a child, a child in a session of its own, and an orphan, and lists them.
LITTERING = """
import os, pathlib, subprocess, time

def score():
    plain = subprocess.Popen(["sleep", "600"])
    apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    pids = f"{os.getpid()} {os.getppid()} {plain.pid} {apart.pid} {int(orphan)}"
    pathlib.Path(__file__).with_name("pids").write_text(pids)
    %s
"""
COUNTER = """
import asyncio, os, pathlib, random, re, sqlite3, subprocess, time

HERE = pathlib.Path(__file__).parent

class Counter:
    def reset(self, name):
        self.name, self.count = name, 0
        self.database = sqlite3.connect(":memory:")  # usable on this thread only
        return str(random.random()) if name == "random" else name

    def step(self, text):
        self.database.execute("select 1")
        self.count += 1
        exec(text)
        return f"{self.name} {self.count}", 1, False

    def close(self):
        (HERE / f"{self.name}.closed").touch()
"""


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)


@pytest.fixture
def open_pool():
    with contextlib.ExitStack() as stack:
        yield lambda kind, *names, size=2: stack.enter_context(
            contextlib.closing(ProcessPool(kind, [str(name) for name in names], size))
        )


def call(pool, function=0, timeout=60):
    task = pool.submit(PoolTask(CallRequest(function, {}), timeout))
    while task.result is None:
        pool.poll(0.1)
    return task.result if isinstance(task.result, Failure) else task.result.scores[0].value


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def read_pids(folder):
    path = folder / "pids"
    return [int(pid) for pid in wait_for(lambda: path.exists() and path.read_text()).split()]


def test_each_file_imports_its_own_neighbours(tmp_path, monkeypatch, open_pool):
    source = (
        "import utils, yaml\n"
        "from . import relative\n"
        "def score():\n"
        "    from package.late import value\n"
        "    return utils.value + yaml.value + relative.value + value"
    )
    for folder, value in ((tmp_path, 100), (tmp_path / "a", 1), (tmp_path / "b", 10)):
        neighbours = ("utils.py", "yaml.py", "relative.py", "package/late.py")
        write(folder, {"reward.py": source, "package/__init__.py": ""})
        write(folder, dict.fromkeys(neighbours, f"value = {value}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    pool = open_pool("reward", *(tmp_path / name / "reward.py:score" for name in "ab"), size=1)
    assert [call(pool, function) for function in (0, 1, 0)] == [4, 40, 4]
    assert pool.source_files == {
        tmp_path / folder / f"{name}.py"
        for folder in "ab"
        for name in ("reward", "utils", "yaml", "relative")
    }


@pytest.mark.parametrize(
    ("name", "value"), [("statistics", "mean([1, 3])"), ("yaml", "safe_load('2')")]
)
def test_a_file_named_like_a_library_imports_that_library(tmp_path, open_pool, name, value):
    write(tmp_path, {f"{name}.py": f"import {name}\ndef score(): return {name}.{value}"})
    assert call(open_pool("reward", tmp_path / f"{name}.py:score")) == 2


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_reward_can_start_a_pool_of_processes(tmp_path, open_pool, method):
    source = (
        "import multiprocessing, utils\n"
        "def double(value): return utils.factor * value\n"
        "def score():\n"
        f"    with multiprocessing.get_context('{method}').Pool(1) as pool:\n"
        "        return sum(pool.map(double, [1, 2]))"
    )
    write(tmp_path, {"my-reward.py": source, "utils.py": "factor = 2"})
    assert call(open_pool("reward", tmp_path / "my-reward.py:score"), timeout=20) == 6


@pytest.mark.parametrize("ending", ["time.sleep(600)", "os._exit(1)", "return 1"])
def test_what_a_reward_starts_ends_with_its_process(tmp_path, open_pool, ending):
    write(tmp_path, {"reward.py": LITTERING % ending})
    pool = open_pool("reward", tmp_path / "reward.py:score")
    if not isinstance(call(pool, timeout=2), Failure):
        pool.close()
    assert not any(map(is_alive, read_pids(tmp_path)))


def test_nothing_outlives_a_command_that_is_killed(tmp_path):
    write(tmp_path, {"reward.py": LITTERING % "time.sleep(600)"})
    script = (
        "from rollmesh.user_code.pool import ProcessPool, PoolTask\n"
        "from rollmesh.user_code.protocol import CallRequest\n"
        "pool = ProcessPool('reward', ['reward.py:score'], 1)\n"
        "pool.submit(PoolTask(CallRequest(0, {}), 600))\n"
        "while True: pool.poll(1)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as command:
        try:
            pids = read_pids(tmp_path)
            assert all(map(is_alive, pids))
        finally:
            command.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, pids)), 20)


class Table:
    """Episodes of COUNTER, which runs the text of each turn."""

    def __init__(self, folder, open_pool, names, size=1, timeout=1):
        write(folder, {"game.py": COUNTER})
        settings = EnvironmentConfig(function=f"{folder / 'game.py'}:Counter", timeout=timeout)
        self.pool = open_pool("environment", settings.function, size=size)
        self.environments = Environments(settings, self.pool)
        self.episodes = {name: self.environments.begin({"name": name}) for name in names}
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
    assert "took over 1 s" in table.episodes["busy"].outcome.text
    wait_for((tmp_path / "ended").exists, 20)
    assert table.play(random="")[2] == "random 2"
    for episode in table.episodes.values():
        episode.close()
    pids = read_pids(tmp_path)
    wait_for(lambda: table.pool.poll(0.01) or not any(map(is_alive, pids)), 20)
    assert len(list(tmp_path.glob("*.closed"))) == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("os._exit(1)", "ended its process"), ("re.match('(a*)*b', 'a' * 99)", "took over 1 s")],
)
def test_bystanders_of_a_lost_process_go_on_in_another(
    tmp_path, monkeypatch, open_pool, fault, cause
):
    monkeypatch.setattr("rollmesh.user_code.process._FROZEN_SECONDS", 0.5)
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


@pytest.mark.parametrize(("has", "lacks"), [("reset", "step"), ("step", "reset")])
def test_a_class_that_is_no_environment_is_refused_at_load(tmp_path, open_pool, has, lacks):
    write(tmp_path, {"game.py": f"class Game:\n    def {has}(self): pass"})
    with pytest.raises(InputError, match=f"has no `{lacks}` method"):
        open_pool("environment", tmp_path / "game.py:Game").signatures()
