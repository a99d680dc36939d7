"""Runs `rollmesh serve`: starts the workers and the router, loads replicas, and runs uvicorn."""

import asyncio
import contextlib
import signal
import socket
import sys
from pathlib import Path

import fastapi

from rollmesh._engine import core
from rollmesh.distributed.launch import Workers, open_workers
from rollmesh.distributed.launch_env import LaunchEnv
from rollmesh.errors import InputError, WorkerError, print_stderr
from rollmesh.models.model_files import ModelFiles
from rollmesh.serving.app import make_app
from rollmesh.serving.connections import hide_repeated_warnings
from rollmesh.serving.deployment import Deployment
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.event_loop import tune_interpreter
from rollmesh.serving.http_server import HttpServer, bind
from rollmesh.serving.llm_deployment import LanguageModelDeployment
from rollmesh.serving.metrics import ServerMetrics
from rollmesh.serving.options import ServerOptions
from rollmesh.serving.pipeline_deployment import PipelineDeployment, open_diffusers
from rollmesh.serving.replicas import ReplicaManager, list_groups, list_replicas, open_devices
from rollmesh.system.progress import Progress

_DRAIN_SECONDS = 30


def serve(options: ServerOptions, launch_env: LaunchEnv | None) -> None:
    """Serves until a signal stops the server. `launch_env` is set if this is rank 0 of many."""
    with contextlib.ExitStack() as stack:
        # Treat SIGTERM like Ctrl-C. This handler applies until uvicorn installs its own, and again
        # when uvicorn re-raises the signal after shutting down.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        listener = stack.enter_context(bind(options.host, options.port))
        deployment = _open_deployment(options)
        replicas = list_replicas(deployment)
        count = replicas[-1].slots.stop
        if launch_env and launch_env.credentials.workers != count:
            raise InputError(
                f"{launch_env.credentials.workers} processes were started, but the stages need "
                f"{count} for their most replicas. Start that many, or change --stages."
            )
        settings = options.settings.model_copy(update={"workers": count})
        workers = stack.enter_context(
            open_workers(settings, launch_env, replicas, deployment.preload)
        )
        assert workers.slots
        workers.collect_logs(None)
        pool = workers.pool
        devices = open_devices(pool, sorted(pool.live_workers()), settings.device, settings.kernels)
        if devices.warning:
            Progress().warn(devices.warning)
        workers.require_own_gpus(list_groups(deployment, "tp"), "--tp, or tp in --stages,")
        workers.require_own_gpus(list_groups(deployment, "ep"), "--ep, or ep in --stages,")
        service = stack.enter_context(
            contextlib.closing(
                core.RouterService(
                    pool, _make_router_config(options, deployment.configure(devices))
                )
            )
        )
        print_stderr(f"loading {deployment.describe()} on {devices.type}")
        outage_timeout = settings.cluster.timeout + 10
        manager = ReplicaManager(deployment, pool, workers.slots, service, devices, outage_timeout)
        stack.enter_context(contextlib.closing(manager)).start()

        engine_client = EngineClient(
            service, ServerMetrics(service, [stage.name for stage in deployment.stage_options])
        )
        app = make_app(options, deployment, service, engine_client)
        hide_repeated_warnings()
        tune_interpreter()
        with contextlib.suppress(KeyboardInterrupt):
            _Server(app, engine_client, workers, listener).run([])
        workers.check_host()


def _open_deployment(options: ServerOptions) -> Deployment:
    model = options.settings.model
    if ":" in model and not Path(model).exists():
        return PipelineDeployment(options, model, [])
    if model.endswith(".py"):
        raise InputError(
            f"MODEL is {model}. Add the function that makes its pipeline: {model}:name."
        )
    files = ModelFiles(model)
    return (
        open_diffusers(options)
        if files.has("model_index.json")
        else LanguageModelDeployment(options)
    )


def _make_router_config(
    options: ServerOptions, stages: list[core.StageConfig]
) -> core.RouterConfig:
    return core.RouterConfig(
        stages=stages,
        dispatch=getattr(core.DispatchPolicy, options.dispatch),
        max_queued=options.queue,
        buffer_bytes=int(options.buffer_mib * 2**20),
        max_replays=options.replays,
        request_timeout=options.timeout,
        step_timeout=options.step_timeout,
        transfer_timeout=2 * options.settings.cluster.timeout,
        scale_down_delay=options.idle_seconds,
    )


class _Server(HttpServer):
    def __init__(
        self,
        app: fastapi.FastAPI,
        engine_client: EngineClient,
        workers: Workers,
        listener: socket.socket,
    ) -> None:
        super().__init__(app, listener, _DRAIN_SECONDS)
        self._engine_client, self._workers = engine_client, workers

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine_client.listen()
        await super().startup(sockets)
        print(self.address, file=sys.__stdout__, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert self._workers.slots
        self._workers.slots.announce_stop()
        await super().shutdown(sockets)

    async def on_tick(self, counter: int) -> bool:
        try:
            self._workers.check_host()
        except (InputError, WorkerError):
            self.config.timeout_graceful_shutdown = 1
            return True
        # A cluster scheduler may send its SIGTERM to this process's worker instead. The pool
        # answers only once it has read all waiting messages, so the event loop must not wait.
        stop_request = await asyncio.to_thread(self._workers.pool.stop_request)
        return await super().on_tick(counter) or stop_request is not None
