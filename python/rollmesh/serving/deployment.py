"""Defines the interface between the HTTP server and the model or pipeline that it serves."""

from collections.abc import Sequence
from typing import Protocol

import fastapi

from rollmesh._engine import core
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.http import BodyReader
from rollmesh.serving.options import StageOptions


class Deployment(Protocol):
    """A language model or a pipeline. Constructing one validates it, but loads no weights."""

    @property
    def stage_options(self) -> Sequence[StageOptions]:
        """The replica counts and parallelism of each stage, in the order that requests follow."""

    @property
    def preload(self) -> Sequence[str]:
        """The Python modules to import once, before the worker processes are forked."""

    @property
    def names(self) -> Sequence[str]:
        """The model names that `/v1/models` lists and that a request may ask for."""

    def configure(self, devices: core.DeviceCapabilities) -> list[core.StageConfig]:
        """Chooses the dtype and the batch sizes for these devices, and returns the router's
        settings for each stage. The server calls this once, before any `load`.
        """

    def describe(self) -> str:
        """Returns a phrase about the model for the start-up log. Call it after `configure`."""

    def load(self, pool: core.WorkerPool, stage: int, mesh: list[int]) -> core.StageProgram:
        """Loads one replica of a stage on the workers whose ranks are `mesh`."""

    def add_routes(
        self, app: fastapi.FastAPI, engine_client: EngineClient, body_reader: BodyReader
    ) -> None: ...
