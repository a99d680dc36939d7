"""Local workers ignore a cluster's network variables, and survive a blocked UCX queue."""

import psutil

from jobs import Job
from ucx import CLUSTER_PROFILE, find_queues, leave_half_written


def test_a_local_run_ignores_a_clusters_network_and_survives_a_half_written_message(
    project, monkeypatch
):
    for name, value in CLUSTER_PROFILE.items():
        monkeypatch.setenv(name, value)
    with Job(project, "workers=2", "steps=1000000", "checkpoint.every=0") as job:
        job.read_until("step       3")
        victim = job.worker(1)
        members = [psutil.Process(job.process.pid), job.worker(0), victim]
        addresses = {each.laddr.ip for member in members for each in member.net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert "WARN" not in (job.output / "logs/worker-0.log").read_text()

        queues = find_queues(victim)
        assert len(queues) >= len(members)
        for member in members:
            member.suspend()
        for queue in queues:
            leave_half_written(queue)
        victim.kill()
        for member in members[:2]:
            member.resume()
        job.read_until("step       1")
        assert job.worker(1) != victim
