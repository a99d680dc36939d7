"""Writing users' files and calling them in a pool."""

import contextlib

import psutil

from rollmesh.config.objects import PythonFunction, name_callable
from rollmesh.user_code.inline_pool import InlinePool
from rollmesh.user_code.pool import PoolTask
from rollmesh.user_code.process_pool import ProcessPool
from rollmesh.user_code.protocol import CallRequest, Failure
from waiting import wait_for


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)


def open_callables(kind, *functions, processes=0):
    sources = [PythonFunction(name_callable(each), each) for each in functions]
    pool = ProcessPool(kind, sources, processes) if processes else InlinePool(kind, sources)
    return contextlib.closing(pool)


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
