"""Test hosts made of Linux namespaces and veth pairs, cut off from the machine's network."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

# Each host mounts its own /sys, because UCX finds network devices there.
_SET_UP = """
mount -t sysfs sysfs /sys && mount $3 /dev/shm && mount --bind "$2" /etc/hosts &&
hostname "$1" && ip link set lo up && echo ready && { sleep infinity & wait; }
"""


def require(is_there, what):
    """Skips the test if a requirement is missing. Under `.ci/run`, the test fails instead."""
    if not is_there:
        (pytest.fail if os.environ.get("ROLLMESH_TEST_LAUNCHERS") else pytest.skip)(f"needs {what}")


class Host:
    """A set of namespaces that acts as a machine. Closing the host ends every process on it."""

    def __init__(self, name, address, folder, hosts_file, beside=None):
        """The host shares memory with the host `beside`, as containers with `--ipc=host` do."""
        require(os.geteuid() == 0, "root")
        for program in ("hostname", "ip", "mount", "nsenter", "setpriv", "ss", "unshare"):
            require(shutil.which(program), f"the program `{program}`")
        self.name, self.address, self._folder = name, address, folder
        (folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n{hosts_file}")
        kinds = ("--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child")
        enter, memory = ("unshare", "--ipc"), "-t tmpfs tmpfs"
        if beside:
            enter = ("nsenter", f"--target={beside._init.pid}", "--ipc", "--mount", "unshare")
            memory = "--bind /dev/shm"
        self._init = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *enter, *kinds, "bash", "-c", _SET_UP, "-", name,
             folder / f"{name}.hosts", memory],
            stdout=subprocess.PIPE,
        )  # fmt: skip
        require(self._init.stdout.readline() == b"ready\n", "the right to make namespaces")
        self._started, self._has_address = [], False

    def connect(self, other, *, bridged=False):
        """Joins `other`'s wire1 to this host. With `bridged`, it may be connected to several."""
        wire = f"to-{other.name}"
        ends = (wire, "netns", self._init.pid, "type", "veth", "peer", "wire1", "netns")
        subprocess.run(["ip", "link", "add", *map(str, (*ends, other._init.pid))], check=True)
        for host, device in ((self, wire), (other, "wire1")):
            host.run("ip", "link", "set", device, "up")
            if not host._has_address:
                if bridged:
                    # A bridge would otherwise change its hardware address with its ports.
                    mac = f"02:00:00:00:00:{int(host.address.split('.')[-1]):02x}"
                    host.run("ip", "link", "add", "br0", "address", mac, "up", "type", "bridge")
                address = f"{host.address}/24"
                host.run("ip", "address", "add", address, "dev", "br0" if bridged else device)
                host._has_address = True
            if bridged:
                host.run("ip", "link", "set", device, "master", "br0")

    @contextlib.contextmanager
    def entered(self):
        """Makes the sockets that this thread opens belong to the host."""
        set_namespace = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._init.pid}/ns/net") as its:
            assert set_namespace(its.fileno(), 0) == 0
            try:
                yield
            finally:
                assert set_namespace(own.fileno(), 0) == 0

    def hide(self, folder):
        """Makes a folder empty on this host alone."""
        self.run("mount", "-t", "tmpfs", "tmpfs", folder)

    def start(self, *command, log=subprocess.PIPE, **variables):
        pid = self._init.pid
        enter = ("nsenter", f"--target={pid}", "--net", "--ipc", "--uts", "--mount")
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(self._folder / "config"),
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        process = subprocess.Popen(
            [*enter, f"--pid=/proc/{pid}/ns/pid_for_children", "env", "-C", self._folder, *command],
            env=environment | {name: str(value) for name, value in variables.items()},
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
        )
        self._started.append(process)
        return process

    def run(self, *command, **variables):
        return finish(self.start(*command, **variables))

    def workers(self):
        """Returns the worker processes that run on this host."""
        namespace, found = os.readlink(f"/proc/{self._init.pid}/ns/net"), []
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(OSError):  # the process has ended
                is_worker = process.info["name"] == "rollmesh-worker"
                if is_worker and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    found.append(process)
        return found

    def close(self):
        self._init.kill()
        for process in (self._init, *self._started):
            with process:
                process.kill()


def terminate(process):
    """Sends SIGTERM to what `Host.start` has started, since nsenter does not forward signals."""
    psutil.Process(process.pid).children()[0].terminate()


def finish(process, status=0):
    """Waits for the process to exit with `status`. Returns stdout for 0, and otherwise stderr."""
    out, err = process.communicate(timeout=180)
    assert process.returncode == status, err
    return err if status else out
