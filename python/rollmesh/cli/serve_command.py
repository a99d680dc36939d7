"""The flags of `rollmesh serve`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rollmesh.config.images import MAX_PIXELS, ImagesConfig
from rollmesh.config.placement import ClusterConfig
from rollmesh.config.quantization import QuantizationChoice
from rollmesh.config.recipe import Device, Dtype, Launcher, ModelImpl, Settings
from rollmesh.distributed.launch_env import find_launch_env
from rollmesh.distributed.local_launcher import join_as_worker_quietly
from rollmesh.errors import InputError, WorkerError, exit_on_errors
from rollmesh.models.model_files import locate
from rollmesh.serving.options import ServerOptions, name_flags

_CLUSTER = ClusterConfig()


def _flag(panel: str, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **limits)


def _count(panel: str, text: str, least: int = 1) -> Any:
    return _flag(panel, text, min=least, max=2**30, metavar="N")


def _amount(panel: str, text: str, least: float = 0.001) -> Any:
    return _flag(panel, text, min=least, max=2**24, metavar="X")


@contextlib.contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except (InputError, WorkerError) as error:
        raise type(error)(name_flags(str(error))) from None


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model, an adapter, a run's folder or file.py:function."
        ),
    ],
    host: Annotated[str, _flag("HTTP", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, _flag("HTTP", "The port. 0 takes a free one.", min=0, max=65535, metavar="N")
    ] = 8000,
    api_key: Annotated[
        str | None,
        _flag(
            "HTTP", "The key that every route except /health requires.", envvar="ROLLMESH_API_KEY"
        ),
    ] = None,
    name: Annotated[
        str | None, _flag("HTTP", "The model's name in requests. The default is MODEL.")
    ] = None,
    stages: Annotated[
        str,
        _flag("Placement", "Each stage's replicas, such as prefill=1:tp=2,decode=1-4."),
    ] = "",
    tp: Annotated[int, _count("Placement", "The tensor-parallel size.")] = 1,
    pp: Annotated[int, _count("Placement", "The pipeline-parallel size.")] = 1,
    ep: Annotated[int, _count("Placement", "The expert-parallel size.")] = 1,
    device: Annotated[Device, _flag("Placement", "auto is the GPU if there is one.")] = "auto",
    dtype: Annotated[
        Dtype, _flag("Placement", "auto is whichever is faster on the device.")
    ] = "auto",
    kernels: Annotated[str, _flag("Placement", "The set of kernels, as in a recipe.")] = "auto",
    launcher: Annotated[
        Launcher, _flag("Placement", "What starts the workers, as in a recipe.")
    ] = "auto",
    ray_address: Annotated[
        str | None, _flag("Placement", "The Ray cluster's head. The default is RAY_ADDRESS.")
    ] = None,
    interface: Annotated[
        str | None, _flag("Placement", "The network interface between workers.")
    ] = None,
    dispatch: Annotated[
        Literal["central", "pull"], _flag("Placement", "How requests find a replica.")
    ] = "central",
    idle_seconds: Annotated[
        float, _amount("Placement", "Seconds before an idle spare replica is stopped.")
    ] = 60,
    model_impl: Annotated[
        ModelImpl, _flag("Language models", "What computes the model, as in a recipe.")
    ] = "auto",
    trust_remote_code: Annotated[
        bool, _flag("Language models", "Run the Python code in the model's files.")
    ] = False,
    lora: Annotated[
        list[str] | None,
        _flag("Language models", "An adapter, as NAME=FOLDER. It may be repeated."),
    ] = None,
    quantization: Annotated[
        QuantizationChoice | None,
        _flag(
            "Language models",
            "The weights' format. The default is the one that the adapters were trained on.",
        ),
    ] = None,
    max_context: Annotated[
        int | None,
        _count("Language models", "The most tokens in a prompt and its answer together.", 2),
    ] = None,
    cache_tokens: Annotated[
        int | None, _count("Language models", "The tokens in a replica's KV cache.")
    ] = None,
    return_tokens_as_token_ids: Annotated[
        bool,
        typer.Option(
            "--return-tokens-as-token-ids",
            help="Write each token in `logprobs` as token_id:N, unless a request says otherwise.",
            rich_help_panel="Language models",
        ),
    ] = False,
    max_images: Annotated[
        int,
        _flag(
            "Language models",
            "The most images in a chat. 0 loads no vision tower.",
            min=0,
            max=2**16,
            metavar="N",
        ),
    ] = 32,
    reserved_pixels: Annotated[
        int,
        _flag(
            "Language models",
            "The image size to leave memory for. An image that needs more is scaled down.",
            min=1,
            max=MAX_PIXELS,
            metavar="N",
        ),
    ] = ImagesConfig().reserved_pixels,
    image_host: Annotated[
        list[str] | None,
        _flag("Language models", "A HOST or HOST:PORT to fetch images from. It may be repeated."),
    ] = None,
    image_folder: Annotated[
        Path | None,
        _flag("Language models", "A folder whose images a chat may name.", file_okay=False),
    ] = None,
    queue: Annotated[
        int, _count("Limits", "The most requests that wait. Further ones get 429.", 0)
    ] = 1024,
    max_body_mib: Annotated[float, _amount("Limits", "The largest request body.")] = 16,
    max_pixels: Annotated[
        int, _count("Limits", "The most pixels in an input or output image or frame.")
    ] = 2**24,
    buffer_mib: Annotated[
        float, _amount("Limits", "The memory for a replica's inputs. Its outputs get as much.")
    ] = 4096,
    timeout: Annotated[
        float, _amount("Limits", "The time limit for a request, in seconds.")
    ] = 3600,
    step_timeout: Annotated[
        float, _amount("Limits", "The time limit for one step of a stage, in seconds.", 2)
    ] = 900,
    worker_timeout: Annotated[
        float, _amount("Limits", "Seconds of silence after which a worker counts as frozen.", 1)
    ] = _CLUSTER.timeout,
    join_timeout: Annotated[
        float, _amount("Limits", "The time limit for the workers to start and join, in seconds.", 1)
    ] = _CLUSTER.join_timeout,
    replays: Annotated[
        int, _count("Limits", "How often a request is replayed when its replica is lost.", 0)
    ] = 5,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs. Its address is printed once it is ready."""
    flags = dict(locals())
    with exit_on_errors(), _naming_flags():
        for key, value in flags.items():
            if (value == "" and key != "stages") or (
                isinstance(value, float) and math.isnan(value)
            ):
                raise InputError(
                    f"{'MODEL' if key == 'model' else '--' + key.replace('_', '-')} is empty. Give "
                    "it a value."
                )
        if ray_address and launcher != "ray":
            raise InputError("--ray-address is for Ray. Add --launcher ray, or remove it.")
        cluster = ClusterConfig(
            timeout=worker_timeout,
            join_timeout=join_timeout,
            interface=interface,
            ray_address=ray_address,
        )
        settings = Settings(
            model=model,
            model_impl=model_impl,
            trust_remote_code=trust_remote_code,
            device=device,
            dtype=dtype,
            kernels=kernels,
            launcher=launcher,
            cluster=cluster,
            images=ImagesConfig(
                max_mib=min(max_body_mib, 1024),
                max_pixels=min(max_pixels, MAX_PIXELS),
                max_count=max(1, max_images),
                reserved_pixels=reserved_pixels,
            ),
        )
        flags |= {"settings": settings, "name": name or model, "lora": lora or []}
        flags["image_host"] = image_host or []
        options = ServerOptions(
            **{field.name: flags[field.name] for field in dataclasses.fields(ServerOptions)}
        )
        options.read_stages()
        if (launch_env := find_launch_env(settings)) and not launch_env.is_rank_zero:
            join_as_worker_quietly(dataclasses.replace(launch_env.credentials, is_elastic=True))
            return
        # Only rank 0 needs these paths, and other hosts may lack them.
        settings = settings.model_copy(update={"model": locate(model)})
        if image_folder and not image_folder.exists():
            raise InputError(f"--image-folder is {image_folder}, but there is no such folder.")
        # The server is imported only after the flags are validated, since torch loads slowly.
        from rollmesh.serving import server

        server.serve(dataclasses.replace(options, settings=settings), launch_env)
