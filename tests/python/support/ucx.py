"""A cluster's network variables, and access to UCX's message queues in shared memory."""

import ctypes
from pathlib import Path

# What clusters' modules export for MPI and NCCL. No test machine has any of these devices.
CLUSTER_PROFILE = {
    "UCX_NET_DEVICES": "mlx5_0:1",
    "UCX_TLS": "rc,sm,self",
    "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm",
    "UCX_RNDV_SCHEME": "put_zcopy",
    "UCX_RNDV_THRESH": "8192",
    "UCX_MAX_RNDV_RAILS": "1",
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_IB_GID_INDEX": "3",
    "UCX_TCP_AF_PRIO": "inet6",
    "UCX_TCP_PORT_RANGE": "40000",
    "UCX_TCP_RX_SEG_SIZE": "64k",
    "GLOO_SOCKET_IFNAME": "ib0",
    "GLOO_DEVICE_TRANSPORT": "IBVERBS",
    "NCCL_SOCKET_IFNAME": "ib0",
    "NCCL_IB_HCA": "mlx5",
}
_LARGEST_QUEUE = 2**17  # The segments that hold the messages' payloads are larger.


def find_queues(process):
    """Returns the System V ids of the UCX queues that the process has mapped."""
    queues = []
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        addresses, _, _, _, number, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if name and name[0].startswith("/SYSV") and end - start <= _LARGEST_QUEUE:
            queues.append(int(number))
    return queues


def leave_half_written(queue):
    """Takes the queue's next slot and never fills it, as a sender that dies there does."""
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.POINTER(ctypes.c_uint64)
    head = libc.shmat(queue, None, 0)
    head[0] += 1
    libc.shmdt(head)
