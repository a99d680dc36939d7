"""Transfers between stages, failures and scaling, on the pipeline in support/probe.py."""

import os
import signal

import psutil
import pytest

from locations import SUPPORT
from servers import serving, until
from ucx import CLUSTER_PROFILE, find_queues

PROBE = f"{SUPPORT / 'probe.py'}:pipeline"
MIB = 2**20
NEVER = "/no/such/file"


@pytest.fixture(scope="module")
def running():
    flags = ["--stages=maker=2,reader=1", "--dispatch=pull", "--buffer-mib=2.5", "--queue=4"]
    flags += ["--replays=3", "--step-timeout=3", "--worker-timeout=4"]
    with serving(PROBE, *flags, env=os.environ | CLUSTER_PROFILE) as server:
        yield server


@pytest.fixture
def server(running):
    until(lambda: running.metric("replicas") == 3)
    yield running
    running.await_rest()


def occupy(server, count=2):
    """Submits tasks that never finish, so that the reader's batch is full."""
    tasks = [server.submit(until=NEVER) for _ in range(count)]
    until(lambda: all(server.task(task)["progress"] for task in tasks))
    return tasks


def makers(server):
    return {server.result(server.submit()).json()["maker"] for _ in range(2)}


def stall_a_transfer(server):
    """Returns a task that is stuck in a transfer of 1 MiB, and the pids of the stopped senders."""
    senders = makers(server)
    blockers = occupy(server)
    task = server.submit(bytes=MIB, value=7)
    until(lambda: server.metric("output_bytes", stage="maker") >= MIB)
    for sender in senders:
        os.kill(sender, signal.SIGSTOP)
    for blocker in blockers:
        server.cancel(blocker)
    until(lambda: server.metric("input_bytes", stage="reader") >= MIB)
    return task, senders


@pytest.mark.quick
def test_tensors_and_values_reach_the_client_with_timings(server):
    task = server.submit(bytes=2 * MIB, value=9)
    result = server.result(task).json()
    assert (result["seen"], result["scalar"], result["empty"]) == ([9], 0.5, [])
    assert result["flags"] == [[True, False], [False, True]]
    maker, reader = server.task(task)["timings"]
    assert (maker["stage"], maker["transfer"]) == ("maker", 0)
    assert min(reader["transfer"], reader["compute"]) > 0
    assert server.metric("stage_seconds_sum", stage="reader", phase="transfer") > 0


def test_a_large_result_does_not_hold_up_health_checks(server):
    body = '{"returns": 8000000, "ignored": [' + "[]," * 10**5 + "0]}"

    def work():
        task = server.http.post("/v1/tasks", content=body).json()["id"]
        return server.result(task)

    response, delay = server.worst_health_delay(work)
    assert delay < 1
    assert b"[7999996, 7999997], [7999998, 7999999]]" in response.content


def test_no_process_has_a_queue_that_a_dying_worker_could_block(server):
    assert server.result(server.submit(bytes=MIB)).status_code == 200
    processes = [psutil.Process(server.process.pid), *server.workers()]
    assert [find_queues(process) for process in processes] == [[]] * 4


def test_buffers_are_freed_when_the_sender_of_a_cancelled_transfer_dies(server):
    for _ in range(3):  # The reader's buffer holds two transfers, so a leak blocks the third.
        task, senders = stall_a_transfer(server)
        assert server.cancel(task)["status"] == "cancelled"
        lost = server.metric("lost_replicas_total")
        for sender in senders:
            os.kill(sender, signal.SIGKILL)
        until(lambda lost=lost: server.metric("lost_replicas_total") == lost + 2)
        until(lambda: server.metric("input_bytes") == 0, seconds=5)
        until(lambda: server.metric("replicas") == 3)
    assert server.result(server.submit(bytes=2 * MIB, value=3)).json()["seen"] == [3]


def test_a_cancelled_transfer_that_arrives_late_corrupts_no_other_request(server, tmp_path):
    # The makers take turns, so `late` gets the next request and `other` the one after it.
    late, other = (server.result(server.submit()).json()["maker"] for _ in range(2))
    blockers = occupy(server)
    aborted = server.submit(bytes=MIB, value=7)
    until(lambda: server.metric("output_bytes", stage="maker") >= MIB)
    os.kill(late, signal.SIGSTOP)
    for blocker in blockers:
        server.cancel(blocker)
    until(lambda: server.metric("input_bytes", stage="reader") >= MIB)
    server.cancel(aborted)
    admitted = server.submit(bytes=MIB, value=8, until=str(tmp_path / "go"))
    until(lambda: server.task(admitted)["progress"])
    assert server.metric("input_bytes", stage="reader") >= 2 * MIB
    os.kill(late, signal.SIGCONT)
    until(lambda: server.metric("input_bytes", stage="reader") < 2 * MIB)
    (tmp_path / "go").touch()
    result = server.result(admitted).json()
    assert (result["seen"], result["maker"]) == ([8], other)


def test_a_frozen_sender_is_replaced_and_its_request_is_replayed(server):
    task, senders = stall_a_transfer(server)
    result = server.result(task).json()
    assert result["seen"] == [7]
    assert result["maker"] not in senders
    until(lambda: not any(map(psutil.pid_exists, senders)))


def test_a_later_stage_refuses_and_the_client_gets_the_reason(server):
    response = server.result(server.submit(bytes=MIB, does="refuse"))
    assert (response.status_code, response.json()["error"]["message"]) == (
        400,
        "the reader dislikes it.",
    )
    assert server.metric("output_bytes") == server.metric("input_bytes") == 0
    response = server.result(server.submit(bytes=3 * MIB))
    assert response.status_code == 400
    assert "--buffer-mib" in response.json()["error"]["message"]
    assert server.metric("output_bytes") == 0


@pytest.mark.parametrize(
    ("does", "reason"),
    [("raise", "`reader` failed: ZeroDivisionError: by nothing."), ("crash", "3 replays")],
)
def test_a_bad_request_fails_alone(server, tmp_path, does, reason):
    innocent = server.submit(value=4, until=str(tmp_path / "go"))
    until(lambda: server.task(innocent)["progress"])
    replays = server.metric("replays_total")
    guilty = server.submit(does=does)
    if does == "crash":
        until(lambda: server.metric("replays_total") >= replays + 4)
    else:
        until(lambda: server.metric("running_requests", stage="reader") == 2)
    (tmp_path / "go").touch()
    assert server.result(innocent).json()["seen"] == [4]
    response = server.result(guilty)
    assert response.status_code == 500
    assert reason in response.json()["error"]["message"]


def test_a_replica_that_hangs_in_a_step_is_replaced(server):
    lost = server.metric("lost_replicas_total", stage="reader")
    task = server.submit(does="hang")
    until(
        lambda: (
            server.metric("running_requests", stage="reader") == 1 and server.task(task)["timings"]
        )
    )
    until(lambda: server.metric("output_bytes") == 0)
    server.cancel(task)
    until(lambda: server.metric("lost_replicas_total", stage="reader") > lost)
    assert server.result(server.submit()).json()["seen"] == [1]


def test_a_slow_stage_fills_the_queue_which_then_answers_429(server, tmp_path):
    tasks = []
    while (
        response := server.http.post("/v1/tasks", json={"until": str(tmp_path / "go")})
    ).status_code == 202:
        tasks.append(response.json()["id"])
        until(lambda: server.metric("running_requests", stage="maker") == 0)
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    assert len(tasks) == 2 + 3 + 4  # The reader's batch, its queue and the maker's queue.
    assert server.http.get(f"/v1/tasks/{tasks[0]}/result").status_code == 409
    (tmp_path / "go").touch()
    assert max(server.result(task).json()["company"] for task in tasks) == 2


def test_the_server_exits_when_no_worker_can_be_started_any_more(running):
    psutil.Process(running.process.pid).children()[0].kill()
    assert running.process.wait(20) == 1
    assert "parent process ended" in running.log()


def test_replicas_scale_under_torchrun_and_drain_before_they_stop(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    flags = ["--stages=reader=1-2", "--dispatch=pull", "--idle-seconds=0.3"]
    with serving(
        PROBE, *flags, launcher=launcher, env=os.environ | {"ROLLMESH_TOKEN": "test"}
    ) as server:
        assert server.metric("replicas", stage="reader") == 1
        first = occupy(server)
        last = server.submit(until=str(tmp_path / "go"))
        newcomer = until(lambda: server.task(last)["progress"])
        assert newcomer != server.task(first[0])["progress"]
        for task in first:
            server.cancel(task)
        until(
            lambda: (
                newcomer not in {server.result(server.submit()).json()["reader"] for _ in range(6)}
            )
        )
        assert server.metric("replicas", stage="reader") == 2
        (tmp_path / "go").touch()
        assert server.result(last).json()["reader"] == newcomer
        until(lambda: not psutil.pid_exists(newcomer))
        assert (server.metric("replicas", stage="reader"), server.metric("replays_total")) == (1, 0)
