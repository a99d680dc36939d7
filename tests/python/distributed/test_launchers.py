"""Real training under torchrun, Ray and Slurm, and started by hand on two hosts.

Ray's cluster, which is slow to start, also serves a model.
"""

import contextlib
import importlib.util
import json
import re
import secrets
import shutil
import sys

import pytest

from hosts import Host, finish, require, terminate
from projects import PLAIN_STEP, REWARD, Run, assert_same_step
from served_llm import ENDLESS, IDS, PROMPT, assert_greedy
from servers import command, serving_on, until
from waiting import wait_for

SETTINGS = ("device=cpu", "batch.rows=5", PLAIN_STEP)
ARGUMENTS = ("-m", "rollmesh", "train", "recipe.yaml", "output=shared", *SETTINGS)
TRAIN = (sys.executable, *ARGUMENTS)


@pytest.fixture
def hosts(project):
    """Two hosts. Alpha's name resolves to loopback, as on Debian. Beta's does not resolve."""
    with (
        contextlib.closing(Host("alpha", "10.77.0.1", project.path, "127.0.1.1 alpha\n")) as alpha,
        contextlib.closing(Host("beta", "10.77.0.2", project.path, "10.77.0.1 alpha\n")) as beta,
    ):
        alpha.connect(beta)
        yield alpha, beta


def check_run(project, out, places):
    """Checks that the run equals one on a single worker, and that its workers ran at `places`."""
    run = Run(project.path / "shared", json.loads(out))
    assert_same_step(run, project.train(*SETTINGS), project.model)
    logs = [(run.path / f"logs/worker-{rank}.log").read_text() for rank in range(len(places))]
    found = [re.search(r" on (\w+)\) joined from ([\d.]+)", log).groups() for log in logs]
    assert sorted(found) == places


ALPHA, BETA = ("alpha", "10.77.0.1"), ("beta", "10.77.0.2")


def test_training_under_torchrun_matches_one_worker(project, hosts):
    out = hosts[0].run("torchrun", "--nproc-per-node", "2", *ARGUMENTS)
    check_run(project, out, [("alpha", "127.0.0.1")] * 2)


KILL_ONCE = """
import pathlib, psutil
def score_and_kill(completion_ids, **_):
    run = pathlib.Path("shared")
    if (run / "checkpoints/step-00000001").exists() and not (run / "killed").exists():
        (run / "killed").touch()
        next(p for p in psutil.process_iter() if p.name() == "rollmesh-worker").kill()
    return score(completion_ids)
"""
TWO_STAGES = ("steps=3", "checkpoint.every=1", "placement.train.pp=2")


def check_recovery(project, host, *command):
    """Checks that a run recovers when its reward kills one of the workers on `host`."""
    project.set_reward(REWARD + KILL_ONCE)
    shutil.rmtree(project.path / "shared", ignore_errors=True)
    process = host.start(*command, *TWO_STAGES, "reward=reward.py:score_and_kill")
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    assert "resuming from step 1 of 3" in err
    run, unbroken = Run(project.path / "shared", None), project.train(*SETTINGS, *TWO_STAGES)
    assert run.samples == unbroken.samples
    assert run.change(unbroken.model()).count_nonzero() == 0


def test_torchruns_restart_resumes_the_run(project, hosts):
    check_recovery(
        project, hosts[0], "torchrun", "--nproc-per-node=2", "--max-restarts=1", *ARGUMENTS
    )


def test_torchrun_nodes_may_have_different_numbers_of_workers(project, hosts):
    both = ("torchrun", "--nnodes", "2", "--master-addr", "10.77.0.1", "--nproc-per-node")
    other = hosts[1].start(*both, "2", "--node-rank", "1", *ARGUMENTS)
    out = hosts[0].run(*both, "1", "--node-rank", "0", *ARGUMENTS)
    check_run(project, out + finish(other), [ALPHA, BETA, BETA])


# This keeps the job open for the second process that claims a rank.
WAIT_FOR_REFUSAL = """
import pathlib, time
score_at_once = score
def score(completion_ids, **_):
    while not pathlib.Path(__file__).with_name("refused").exists():
        time.sleep(0.05)
    return score_at_once(completion_ids)
"""


def test_ranks_join_despite_bad_host_names_and_a_wrong_token_or_taken_rank_is_refused(
    project, hosts
):
    alpha, beta = hosts
    project.set_reward(REWARD + WAIT_FOR_REFUSAL)
    job = {"MASTER_ADDR": "alpha", "WORLD_SIZE": 2, "ROLLMESH_TOKEN": "ours"}
    stranger = beta.start(*TRAIN, RANK=1, **job | {"ROLLMESH_TOKEN": "theirs"})
    leader = alpha.start(*TRAIN, RANK=0, **job)
    assert "it has another token" in finish(stranger, 2)
    assert "port 29500" in finish(alpha.start(*TRAIN, RANK=0, **job), 2)
    twins = [beta.start(*TRAIN, RANK=1, **job) for _ in range(2)]
    wait_for(lambda: any(twin.poll() is not None for twin in twins), seconds=120)
    (project.path / "refused").touch()
    out = finish(leader)
    refused, admitted = sorted(twins, key=lambda twin: -twin.wait(60))
    assert re.search(r"rank 1 is held by process \d+ on beta", finish(refused, 2))
    check_run(project, out + finish(admitted), [ALPHA, BETA])


def test_ranks_that_do_not_find_each_other_say_where_they_wait(project, hosts):
    job = {"MASTER_ADDR": ALPHA[1], "WORLD_SIZE": 2}
    command = (*TRAIN, "cluster.join_timeout=2")
    processes = [
        host.start(*command, RANK=rank, MASTER_PORT=29500 + rank, **job)
        for rank, host in enumerate(hosts)
    ]
    leader, other = (finish(process, 1) for process in processes)
    assert f"waiting for the other ranks of the job at {ALPHA[1]}:29500, for up to 2 s" in leader
    assert f"the workers of the job at {ALPHA[1]}:29501, for up to 2 s" in other


def test_processes_join_by_a_host_list_in_any_order(project, hosts):
    alpha, beta = hosts
    processes = [
        host.start(*TRAIN, ROLLMESH_HOSTS="alpha,10.77.0.2,alpha") for host in (beta, alpha, alpha)
    ]
    check_run(project, "".join(map(finish, processes)), [ALPHA, ALPHA, BETA])


def test_bridged_containers_that_share_memory_train_together(project):
    job = {"MASTER_ADDR": ALPHA[1], "WORLD_SIZE": 2}
    with (
        contextlib.closing(Host(*ALPHA, project.path, "")) as alpha,
        contextlib.closing(Host(*BETA, project.path, "", beside=alpha)) as beta,
    ):
        alpha.connect(beta, bridged=True)
        # Heartbeats are rare at this timeout, so a message that fails to wake its receiver hangs.
        command = (*TRAIN, "cluster.timeout=3600")
        leader, other = alpha.start(*command, RANK=0, **job), beta.start(*command, RANK=1, **job)
        check_run(project, finish(leader) + finish(other), [ALPHA, BETA])


def test_a_network_partition_ends_the_processes_on_both_hosts(project, hosts):
    job = {"MASTER_ADDR": "10.77.0.1", "WORLD_SIZE": 2}
    command = (*TRAIN, "steps=1000000", "optimizer.lr=1e-6", "cluster.timeout=3")
    leader, other = (host.start(*command, RANK=rank, **job) for rank, host in enumerate(hosts))
    assert any(line.startswith("step       3") for line in leader.stderr)
    hosts[1].run("ip", "link", "set", "wire1", "down")
    assert re.search(r"error: worker 1 \(process \d+ on beta\)", finish(leader, 1))
    assert re.search(r"the controller \(process \d+ on alpha\)", finish(other, 1))


RAY_NODE = ("ray", "start", "--num-cpus=1", "--object-store-memory=100000000")
RAY_HEAD = f"{ALPHA[1]}:6379"


@pytest.fixture
def ray_hosts(project, monkeypatch):
    """Three hosts for a Ray cluster."""
    require(importlib.util.find_spec("ray"), "Ray")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    # By default, Ray takes about 20 s to notice a dead node.
    monkeypatch.setenv("RAY_health_check_period_ms", "300")
    monkeypatch.setenv("RAY_health_check_timeout_ms", "1000")
    with contextlib.ExitStack() as stack:
        alpha, *others = (
            stack.enter_context(contextlib.closing(Host(*each, project.path, "")))
            for each in (ALPHA, BETA, ("gamma", "10.77.0.3"))
        )
        for other in others:
            alpha.connect(other, bridged=True)
        yield alpha, *others


def start_ray_node(host):
    return host.start(*RAY_NODE, f"--address={RAY_HEAD}", f"--node-ip-address={host.address}")


def check_serving_on_ray(project, alpha, beta, gamma):
    """Serves on two nodes, scales onto a third, gives that back, and then moves to it."""
    flags = ("--stages=prefill=1,decode=1-2:batch=1", "--idle-seconds=0.5", "--launcher=ray")
    serve = (sys.executable, *command("model", *flags, f"--ray-address={RAY_HEAD}"))
    with serving_on(alpha, *serve) as server:
        third = start_ray_node(gamma)

        def answer():
            return server.complete(PROMPT, ENDLESS, temperature=0, logprobs=0).choices[0]

        def places():
            return re.findall(r"is ready on worker \d \(process \d+ on (\w+)", server.log())

        first = answer()
        assert_greedy(project.model, IDS, first)
        assert sorted(places()) == ["alpha", "beta"]
        assert server.metric("stage_seconds_sum", stage="decode", phase="transfer") > 0
        finish(third)

        # Requests pile up before a suspended decoder, and take no core from the one that starts.
        is_on_alpha = re.search(r"`decode` is ready on .* on alpha", server.log())
        (decoder,) = (alpha if is_on_alpha else beta).workers()
        decoder.suspend()
        with server.complete([PROMPT] * 2, ENDLESS, stream=True):
            assert until(lambda: places()[2:]) == ["gamma"]
            decoder.resume()
        until(lambda: "no longer needed" in server.log())

        # The lost replica fits only if the spare one has given its node back.
        beta.close()
        assert until(lambda: places()[3:]) == ["gamma"]
        assert answer() == first
        terminate(server.process)
        finish(server.process)


def test_ray_trains_recovers_serves_and_scales_on_several_nodes(project, ray_hosts):
    alpha, beta, _ = ray_hosts
    head = (
        "--head",
        "--include-dashboard=false",
        "--disable-usage-stats",
        "--temp-dir=/dev/shm/ray",
    )
    on_ray = (*TRAIN, "launcher=ray", f"cluster.ray_address={RAY_HEAD}")
    assert "no Ray cluster answers" in finish(alpha.start(*on_ray), 2)
    alpha.run(*RAY_NODE, *head, f"--node-ip-address={alpha.address}")
    finish(start_ray_node(beta))
    check_run(project, alpha.run(*on_ray), [ALPHA, BETA])
    check_recovery(project, alpha, *on_ray)
    crowd = alpha.start(*on_ray, "workers=3", "cluster.join_timeout=2")
    assert "Ray found no room for 3 workers" in finish(crowd, 1)
    check_serving_on_ray(project, *ray_hosts)


SLURM_CONF = """
ClusterName=test
SlurmctldHost=alpha(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=alpha NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=alpha Default=YES
"""


def test_slurm_trains_and_a_second_srun_resumes(project, hosts, tmp_path_factory):
    require(shutil.which("slurmd") and shutil.which("srun"), "slurmd, slurmctld and slurm-client")
    alpha, folder = hosts[0], tmp_path_factory.mktemp("slurm")
    conf = folder / "slurm.conf"
    conf.write_text(SLURM_CONF.format(folder=folder))
    # With cgroup v2, slurmd would ask systemd for a scope, though no plugin here uses cgroups.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for daemon in ("slurmctld", "slurmd"):
        alpha.run(daemon, SLURM_CONF=conf)
    wait_for(lambda: "idle" in alpha.start("sinfo", SLURM_CONF=conf).communicate()[0])
    out = alpha.run("srun", "--ntasks=2", *TRAIN, SLURM_CONF=conf)
    check_run(project, out, [("alpha", "127.0.0.1")] * 2)
    retry = ("bash", "-c", 'srun --ntasks=2 "$@" || srun --ntasks=2 "$@"', "-")
    check_recovery(project, alpha, "env", f"SLURM_CONF={conf}", *retry, *TRAIN)
