"""No process that a user's code starts outlives its pool."""

import signal
import subprocess
import sys

import pytest

from pools import call, is_alive, read_pids, write
from rollmesh.user_code.protocol import Failure
from waiting import wait_for

# This reward starts a child, a child in a new session and an orphan, and writes down their pids.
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
        "from rollmesh.user_code.pool import PoolTask\n"
        "from rollmesh.user_code.process_pool import ProcessPool\n"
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
