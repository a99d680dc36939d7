"""Holds the options of `rollmesh serve`, and parses its `--stages` and `--lora` flags."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from rollmesh.config.placement import MAX_WORKERS
from rollmesh.config.quantization import QuantizationChoice
from rollmesh.config.recipe import Settings
from rollmesh.errors import InputError, suggest

_STAGE = re.compile(r"(\w+)=(\d{1,5})(?:-(\d{1,5}))?((?::(?:tp|pp|ep|batch)=\d{1,5})*)", re.ASCII)
_CLUSTER_FLAGS = {
    "cluster.interface": "--interface",
    "cluster.join_timeout": "--join-timeout",
    "cluster.ray_address": "--ray-address",
    "cluster.timeout": "--worker-timeout",
}


def name_flags(message: str) -> str:
    """Turns the recipe's keys in a message of the launchers into the server's flags."""
    for key, flag in _CLUSTER_FLAGS.items():
        message = message.replace(f"`{key}`", flag).replace(key, flag)
    return message


@dataclasses.dataclass(frozen=True)
class StageOptions:
    """One entry of `--stages`. `batch` is None where the deployment chooses the batch size."""

    name: str
    min_replicas: int = 1
    max_replicas: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    batch: int | None = None

    @property
    def workers_per_replica(self) -> int:
        return self.ep * self.tp * self.pp


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """The flags of `rollmesh serve`. `settings` has those that it shares with training recipes."""

    settings: Settings
    name: str
    host: str
    port: int
    api_key: str | None
    stages: str
    tp: int
    pp: int
    ep: int
    lora: Sequence[str]
    max_context: int | None
    cache_tokens: int | None
    max_pixels: int
    max_body_mib: float
    queue: int
    dispatch: Literal["central", "pull"]
    buffer_mib: float
    replays: int
    timeout: float
    step_timeout: float
    idle_seconds: float
    max_images: int = 0  # in one request
    image_host: Sequence[str] = ()
    image_folder: Path | None = None
    return_tokens_as_token_ids: bool = False
    quantization: QuantizationChoice | None = None

    @property
    def _sizes(self) -> dict[str, int]:
        return {"tp": self.tp, "pp": self.pp, "ep": self.ep}

    def read_stages(self) -> dict[str, StageOptions]:
        """Parses `--stages`. A stage that the flag does not name is not in the result."""
        configs = {}
        for entry in filter(None, "".join(self.stages.split()).split(",")):
            found = _STAGE.fullmatch(entry)
            if not found:
                raise InputError(
                    f"--stages has `{entry}`. Write name=replicas or name=least-most, and then any "
                    "of :tp=N, :pp=N, :ep=N and :batch=N, as in prefill=1:tp=2,decode=1-4."
                )
            name, min_replicas, max_replicas = found[1], int(found[2]), int(found[3] or found[2])
            sizes = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", found[4])}
            if not 1 <= min_replicas <= max_replicas or 0 in sizes.values() or name in configs:
                raise InputError(
                    f"--stages has `{entry}`. Name a stage once, with numbers from 1 up, and the "
                    "least number of replicas first."
                )
            configs[name] = StageOptions(name, min_replicas, max_replicas, **self._sizes | sizes)
        return configs

    def resolve_stages(self, names: Sequence[str]) -> list[StageOptions]:
        """Returns each named stage's configuration, with defaults where `--stages` has none."""
        given = self.read_stages()
        for name in given.keys() - set(names):
            raise InputError(
                f"--stages names `{name}`, but the stages are {', '.join(names)}. "
                f"{suggest(name, names)}"
            )
        configs = [given.get(name, StageOptions(name, **self._sizes)) for name in names]
        if (
            workers := sum(config.max_replicas * config.workers_per_replica for config in configs)
        ) > MAX_WORKERS:
            raise InputError(f"the stages take {workers} workers. The most is {MAX_WORKERS}.")
        return configs

    def read_adapters(self) -> Mapping[str, str]:
        """Parses `--lora`, and returns each adapter's folder or hub name by its served name."""
        adapters: dict[str, str] = {}
        for entry in self.lora:
            name, _, source = entry.partition("=")
            if not name or not source or name in (self.name, *adapters):
                raise InputError(f"--lora is `{entry}`. Write NAME=FOLDER, with a name of its own.")
            adapters[name] = source
        return adapters
