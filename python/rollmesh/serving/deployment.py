"""What a server needs to know of the thing that it serves."""

from collections.abc import Sequence
from typing import Protocol

import fastapi

from rollmesh._engine import core
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.http import BodyReader
from rollmesh.serving.options import StageConfig


class Deployment(Protocol):
    """Making one checks the model and the settings, but loads no weights."""

    @property
    def plans(self) -> Sequence[StageConfig]: ...

    @property
    def preload(self) -> Sequence[str]:
        """Modules that its workers need."""

    @property
    def names(self) -> Sequence[str]:
        """For `/v1/models`."""

    def fit(self, devices: core.Devices) -> list[core.StageRules]:
        """Before any load."""

    def describe(self) -> str:
        """After `fit`, for the log."""

    def load(self, pool: core.Pool, stage: int, mesh: list[int]) -> core.Program: ...

    def add_routes(
        self, app: fastapi.FastAPI, engine_client: EngineClient, bodies: BodyReader
    ) -> None: ...
