"""Users' functions that run in the calling process."""

import asyncio
import contextlib
import functools
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

from pools import call, open_callables, write
from rollmesh import InputError
from rollmesh.user_code.inline_pool import InlinePool
from rollmesh.user_code.pool import PoolTask
from rollmesh.user_code.protocol import CallRequest


def test_any_kind_of_callable_runs_on_the_callers_thread_with_its_own_state():
    lock, threads = threading.Lock(), []

    def give(value):
        with lock:
            threads.append(threading.current_thread())
        return value

    class Judge:
        def __call__(self, **_):
            return give(torch.tensor([1.0, 2.0]))

        def method(self):
            return give(np.array([3, 4]))

    class AsyncJudge:
        async def __call__(self):
            return [5, None]

    functions = [
        Judge(),
        Judge().method,
        AsyncJudge(),
        functools.partial(give, value=[6, torch.tensor(7)]),
        lambda **_: asyncio.sleep(0, give([8, 9])),
    ]
    with open_callables("reward", *functions) as pool:
        results = [pool.run(PoolTask(CallRequest(index, {}, 2), 60)) for index in range(5)]
    values = [score.value for result in results for score in result.scores]
    assert values == [1, 2, 3, 4, 5, None, 6, 7, 8, 9]
    assert threads == [threading.current_thread()] * 4


def test_async_calls_run_together_on_one_loop_inside_a_running_loop_and_in_later_pools():
    barrier = asyncio.Barrier(2)  # it binds itself to the first loop that waits on it

    async def meet():
        return await barrier.wait()

    async def notebook_cell():
        with open_callables("reward", meet) as pool:
            tasks = [pool.submit(PoolTask(CallRequest(0, {}), 5)) for _ in range(2)]
            while not all(task.result for task in tasks):
                pool.poll(0.1)
            return {task.result.scores[0].value for task in tasks}

    assert [asyncio.run(notebook_cell()) for _ in range(2)] == [{0, 1}] * 2


def sleep_after_an_alarm():
    signal.alarm(0)  # as Math-Verify does
    time.sleep(20)


def swallow_everything():
    with contextlib.suppress(BaseException):
        time.sleep(20)
    return 1


@pytest.mark.parametrize(
    "function",
    [
        sleep_after_an_alarm,
        swallow_everything,
        lambda: re.match("(a*)*b", "a" * 28),
        lambda: asyncio.sleep(20),
    ],
)
def test_an_overdue_call_is_interrupted(function):
    start = time.monotonic()
    with open_callables("reward", function, lambda: 1) as pool:
        assert "took over 0.1 s" in call(pool, timeout=0.1).text
        assert call(pool, 1) == 1
    assert time.monotonic() - start < 10


def test_ctrl_c_ends_the_run_but_an_exit_only_fails_the_call():
    async def leave():
        sys.exit(3)

    with open_callables("reward", lambda: signal.raise_signal(signal.SIGINT), leave) as pool:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                call(pool)
        finally:
            signal.signal(signal.SIGINT, previous)
        assert "SystemExit: 3" in call(pool, 1).text


@pytest.mark.parametrize("processes", [0, 1])
def test_a_callables_traceback_names_its_file(processes):
    with open_callables("reward", lambda: 1 / 0, processes=processes) as pool:
        assert re.findall('File "(.*)"', call(pool).text) == [__file__]


def test_a_file_is_read_again_by_the_next_pool_and_leaves_no_path_behind(tmp_path):
    path = list(sys.path)
    for value in (1, 22):
        source = "def score():\n    from . import helper\n    return helper.value"
        write(tmp_path, {"reward.py": source, "helper.py": f"value = {value}"})
        with contextlib.closing(InlinePool("reward", [f"{tmp_path}/reward.py:score"])) as pool:
            assert (call(pool), pool.source_files) == (value, {tmp_path / "reward.py"})
    assert sys.path == path


def test_two_folders_that_share_a_module_name_are_refused(tmp_path):
    for name in "ab":
        write(tmp_path / name, {"r.py": "from . import utils\nscore = print", "utils.py": ""})
    with pytest.raises(InputError, match=r"same process as .*a/r\.py, which may be imported in"):
        InlinePool("environment", [f"{tmp_path}/{name}/r.py:score" for name in "ab"])
