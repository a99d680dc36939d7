"""Implements OpenAI's `/v1/images/generations` route on top of a pipeline."""

import asyncio
import secrets
import time
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field

from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.errors import RequestBody, check_model, parse_body
from rollmesh.serving.http import BodyReader
from rollmesh.serving.responses import DataUrl, respond
from rollmesh.stages import payloads
from rollmesh.stages.pipeline import Pipeline


class _ImageGenerationRequest(RequestBody, extra="allow"):
    """The fields that the route handles itself. Other fields go to the pipeline's `prepare`."""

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
    app: fastapi.FastAPI,
    engine_client: EngineClient,
    body_reader: BodyReader,
    pipeline: Pipeline,
    names: list[str],
) -> None:
    @app.post("/v1/images/generations")
    async def generate(request: fastapi.Request) -> fastapi.Response:
        body = await body_reader.read(
            request, lambda fields: parse_body(_ImageGenerationRequest, fields)
        )
        check_model(body.model, names)
        seed = secrets.randbits(32) if body.seed is None else body.seed
        fields = [
            (body.model_extra or {}) | {"seed": (seed + index) % 2**63} for index in range(body.n)
        ]
        requests = await asyncio.to_thread(
            lambda: [payloads.pack(pipeline.prepare(each)) for each in fields]
        )
        images: list[dict[str, Any]] = [{"seed": each["seed"]} for each in fields]
        with await engine_client.open(requests) as stream:
            while not stream.is_done:
                index, kind, outputs = await stream.next()
                if kind != "done":
                    continue
                file = outputs["file"]
                images[index][body.response_format] = (
                    DataUrl("image/png", file) if body.response_format == "url" else file
                )
                images[index]["revised_prompt"] = outputs.get("revised_prompt")
        return respond({"created": int(time.time()), "data": images})
