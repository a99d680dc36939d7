"""What a worker is told in order to join a job."""

import dataclasses
import os
import secrets
import tempfile
from pathlib import Path

from rollmesh.config.placement import ClusterConfig
from rollmesh.errors import InputError


@dataclasses.dataclass(frozen=True)
class JobCredentials:
    host: str  # of the job's store
    port: int
    workers: int
    token: str = dataclasses.field(repr=False)
    cluster: ClusterConfig
    uses_gpus: bool = True  # if it finds any
    ranks: tuple[int, ...] = ()  # it takes the first that is free
    generation: int = 1  # 0 where the store outlives controllers: then it joins the newest
    # The job outlives its workers: when one ends, another takes its slot.
    is_elastic: bool = False
    restart_count: int = 0
    preload: tuple[str, ...] = ()  # modules that are imported once, before the workers are forked


def new_token() -> str:
    return secrets.token_hex(32)


def shared_token() -> str:
    """For processes that somebody else starts: ROLLMESH_TOKEN, or a secret in the user's home."""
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
        pass  # another rank was quicker
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Set ROLLMESH_TOKEN to one secret for all the job's "
            "processes."
        ) from None
    return path.read_text().strip()
