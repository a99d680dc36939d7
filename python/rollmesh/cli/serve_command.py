"""The flags of `rollmesh serve`."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import typer

from rollmesh.config.placement import ClusterConfig
from rollmesh.config.recipe import Device, Dtype, Launcher, Settings
from rollmesh.distributed.launch_env import find_launch_env
from rollmesh.distributed.local_launcher import join_as_worker_quietly
from rollmesh.errors import InputError, exit_on_errors
from rollmesh.models.model_files import locate
from rollmesh.serving.options import ServerOptions

_CLUSTER = ClusterConfig()


def _flag(panel: str, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **limits)


def _count(panel: str, text: str, least: int = 1) -> Any:
    return _flag(panel, text, min=least, max=2**30, metavar="N")


def _amount(panel: str, text: str, least: float = 0.001) -> Any:
    return _flag(panel, text, min=least, max=2**24, metavar="X")


def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or file.py:function.")
    ],
    host: Annotated[str, _flag("HTTP", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, _flag("HTTP", "0 takes a free one.", min=0, max=65535, metavar="N")
    ] = 8000,
    api_key: Annotated[
        str | None, _flag("HTTP", "Guards all but /health.", envvar="ROLLMESH_API_KEY")
    ] = None,
    name: Annotated[
        str | None, _flag("HTTP", "The model's name in requests. Unless set, MODEL.")
    ] = None,
    stages: Annotated[str, _flag("Placement", "Such as prefill=1:tp=2,decode=1-4:batch=32.")] = "",
    tp: Annotated[int, _count("Placement", "Workers that split each layer.")] = 1,
    pp: Annotated[int, _count("Placement", "Workers that split the layers.")] = 1,
    device: Annotated[Device, _flag("Placement", "auto is the GPU, if any.")] = "auto",
    dtype: Annotated[Dtype, _flag("Placement", "auto is the faster.")] = "auto",
    kernels: Annotated[str, _flag("Placement", "As in a recipe.")] = "auto",
    launcher: Annotated[Launcher, _flag("Placement", "As in a recipe.")] = "auto",
    interface: Annotated[
        str | None, _flag("Placement", "The network interface between workers.")
    ] = None,
    dispatch: Annotated[
        Literal["central", "pull"], _flag("Placement", "How requests find a replica.")
    ] = "central",
    idle_seconds: Annotated[float, _amount("Placement", "Before a spare replica is let go.")] = 60,
    lora: Annotated[
        list[str] | None, _flag("Language models", "NAME=FOLDER of an adapter; repeatable.")
    ] = None,
    max_context: Annotated[
        int | None, _count("Language models", "Tokens of prompt and answer.", 2)
    ] = None,
    cache_tokens: Annotated[
        int | None, _count("Language models", "The size of a replica's KV cache.")
    ] = None,
    queue: Annotated[
        int, _count("Limits", "Requests that may wait. Further ones get 429.", 0)
    ] = 1024,
    max_body_mib: Annotated[float, _amount("Limits", "Of a request's body.")] = 16,
    max_pixels: Annotated[int, _count("Limits", "Of an image or a frame, in or out.")] = 2**24,
    buffer_mib: Annotated[
        float, _amount("Limits", "For a replica's inputs, and again for its outputs.")
    ] = 4096,
    timeout: Annotated[float, _amount("Limits", "Seconds for a request.")] = 3600,
    step_timeout: Annotated[float, _amount("Limits", "Seconds for one step of a stage.", 2)] = 900,
    worker_timeout: Annotated[
        float, _amount("Limits", "Seconds of silence before a worker is frozen.", 1)
    ] = _CLUSTER.timeout,
    replays: Annotated[int, _count("Limits", "Of a request whose replicas are lost.", 0)] = 5,
) -> None:
    """Serve a model over OpenAI's API. Its address is printed once it is ready."""
    flags = dict(locals())
    with exit_on_errors():
        for key, value in flags.items():
            if (value == "" and key != "stages") or (
                isinstance(value, float) and math.isnan(value)
            ):
                raise InputError(
                    f"{'MODEL' if key == 'model' else '--' + key.replace('_', '-')} is empty. Give "
                    "it a value."
                )
        cluster = ClusterConfig(timeout=worker_timeout, interface=interface)
        settings = Settings(
            model=locate(model),
            device=device,
            dtype=dtype,
            kernels=kernels,
            launcher=launcher,
            cluster=cluster,
        )
        flags |= {"settings": settings, "name": name or model, "lora": lora or []}
        options = ServerOptions(
            **{field.name: flags[field.name] for field in dataclasses.fields(ServerOptions)}
        )
        options.read_stages()
        if (launch_env := find_launch_env(settings)) and not launch_env.is_rank_zero:
            join_as_worker_quietly(dataclasses.replace(launch_env.credentials, is_elastic=True))
            return
        # Only now, since torch takes seconds to load.
        from rollmesh.serving import server

        server.serve(options, launch_env)
