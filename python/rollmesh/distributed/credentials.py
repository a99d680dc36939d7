"""Defines the settings and the shared secret that a worker needs in order to join a job."""

import dataclasses
import os
import secrets
import tempfile
from pathlib import Path

from rollmesh.config.placement import ClusterConfig
from rollmesh.errors import InputError


@dataclasses.dataclass(frozen=True)
class JobCredentials:
    host: str  # the address of the job's rendezvous store
    port: int
    workers: int
    token: str = dataclasses.field(repr=False)
    cluster: ClusterConfig
    uses_gpus: bool = True  # whether the worker uses a GPU if it sees one
    ranks: tuple[int, ...] = ()  # candidate ranks; the worker claims the first that is free
    # Controllers that use one store are numbered from 1, and the worker joins this one's job. With
    # 0, it joins the newest, which is needed when the store outlives controllers, as under
    # torchrun.
    generation: int = 1
    # An elastic job keeps running when a worker dies, and a replacement takes the worker's slot.
    is_elastic: bool = False
    # On SIGTERM, the worker leaves an elastic job. Otherwise it asks the whole job to stop.
    may_leave: bool = False
    restart_count: int = 0  # how many earlier workers of this parent have held the slot
    preload: tuple[str, ...] = ()  # modules that are imported once, before the workers are forked


def new_token() -> str:
    return secrets.token_hex(32)


def shared_token() -> str:
    """Returns the job's secret for processes that an outside launcher, such as srun, starts.

    It is ROLLMESH_TOKEN, or else a file in the user's config folder that is created on first use.
    """
    if token := os.environ.get("ROLLMESH_TOKEN"):
        return token
    path = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "rollmesh/token").expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                print(new_token(), file=file, flush=True)
                os.link(file.name, path)
    except FileExistsError:
        pass  # another rank has just created the file
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Set ROLLMESH_TOKEN to one secret for all the job's "
            "processes."
        ) from None
    return path.read_text().strip()
