"""`/v1/images/generations`."""

import asyncio
import secrets
import time
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field

from rollmesh.serving.engine_client import Gateway
from rollmesh.serving.errors import Body, check_model, read_form
from rollmesh.serving.http import BodyReader
from rollmesh.serving.responses import DataUrl, respond
from rollmesh.stages import payloads
from rollmesh.stages.pipeline import Pipeline


class _Images(Body, extra="allow"):
    """The other fields are the pipeline's."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=10)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png"] = "png"
    quality: Literal["auto", "standard"] = "auto"
    stream: Literal[False] = False
    user: Any = None
    safety_identifier: Any = None


def add_image_route(
    app: fastapi.FastAPI, gateway: Gateway, bodies: BodyReader, pipeline: Pipeline, names: list[str]
) -> None:
    @app.post("/v1/images/generations")
    async def generate(request: fastapi.Request) -> fastapi.Response:
        form = await bodies.read(request, lambda fields: read_form(_Images, fields))
        check_model(form.model, names)
        seed = secrets.randbits(32) if form.seed is None else form.seed
        fields = [
            (form.model_extra or {}) | {"seed": (seed + index) % 2**63} for index in range(form.n)
        ]
        requests = await asyncio.to_thread(
            lambda: [payloads.pack(pipeline.prepare(each)) for each in fields]
        )
        images: list[dict[str, Any]] = [{"seed": each["seed"]} for each in fields]
        with await gateway.open(requests) as channel:
            while not channel.is_done:
                index, kind, outputs = await channel.next()
                if kind != "done":
                    continue
                file = outputs["file"]
                images[index][form.response_format] = (
                    DataUrl("image/png", file) if form.response_format == "url" else file
                )
                images[index]["revised_prompt"] = outputs.get("revised_prompt")
        return respond({"created": int(time.time()), "data": images})
