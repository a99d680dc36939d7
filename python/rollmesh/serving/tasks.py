"""Implements `/v1/tasks`, where a client submits a long request and polls for its result."""

import asyncio
import dataclasses
import json
import re
import time
import uuid
from typing import Any

import fastapi
import torch

from rollmesh.serving.engine_client import EngineClient, RequestStream
from rollmesh.serving.errors import ApiError, check_model
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.http import BodyReader
from rollmesh.serving.responses import respond, write_json
from rollmesh.stages import payloads
from rollmesh.stages.pipeline import Pipeline

# These limit the ended tasks that the server remembers. Beyond either, it drops the oldest.
_MAX_ENDED_BYTES = 2**30
_MAX_ENDED_TASKS = 10_000


@dataclasses.dataclass
class _Task:
    id: str
    created: int
    status: str = "queued"
    progress: Any = None
    timings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    result: dict[str, Any] | None = None  # the outputs other than bytes and tensors
    error: ApiError | None = None
    content: fastapi.Response | None = None  # what the `result` route returns
    watcher: asyncio.Task[None] | None = None  # it updates this task from the router's events

    def describe(self) -> dict[str, Any]:
        fields = {
            key: getattr(self, key)
            for key in ("id", "created", "status", "progress", "timings", "result")
        }
        return fields | {"object": "task", "error": self.error and self.error.describe()}

    async def complete(self, outputs: dict[str, Any], slicer: TimeSlicer) -> None:
        if isinstance(outputs.get("file"), bytes):
            self.content = _respond_with_file(outputs["file"], str(outputs.get("media_type")))
        else:
            blocks = []
            for block in write_json(outputs):
                blocks.append(block)
                await slicer.pause()
            self.content = fastapi.Response(b"".join(blocks), media_type="application/json")
        self.result = {
            key: value
            for key, value in outputs.items()
            if not isinstance(value, bytes | torch.Tensor)
        }


def _respond_with_file(file: bytes, kind: str) -> fastapi.Response:
    is_valid = re.fullmatch(r"[\w.+-]+/[\w.+-]+", kind, re.ASCII)
    return fastapi.Response(
        file,
        media_type=kind if is_valid else "application/octet-stream",
        # These headers keep a browser from running scripts in a file that a model generated.
        headers={"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"},
    )


def _check_integer(text: str) -> None:
    if not -(2**63) <= int(text) < 2**64:
        raise ApiError(400, f"{text:.30} does not fit 64 bits. Send it as a string.")


class _TaskStore:
    def __init__(self, engine_client: EngineClient) -> None:
        self._engine_client = engine_client
        self._open: dict[str, tuple[_Task, RequestStream]] = {}
        self._ended: dict[str, _Task] = {}
        self._bytes = 0

    def add(self, stream: RequestStream) -> _Task:
        task = _Task(f"task-{uuid.uuid4().hex}", int(time.time()))
        self._open[task.id] = task, stream
        task.watcher = asyncio.create_task(self._watch(task, stream))
        return task

    def find(self, name: str) -> _Task:
        if task := self._open[name][0] if name in self._open else self._ended.get(name):
            return task
        raise ApiError(
            404,
            "there is no such task. Those that have ended are kept only while there is room.",
            code="task_not_found",
        )

    def cancel(self, task: _Task) -> None:
        if task.watcher and task.id in self._open:
            task.watcher.cancel()
            task.status = "cancelled"
            self._end(task)

    async def _watch(self, task: _Task, stream: RequestStream) -> None:
        try:
            while not stream.is_done:
                _, kind, value = await stream.next()
                task.status = "running"
                if kind == "report":
                    task.progress = value[1]  # a report is [stage name, value]
                elif kind == "timing":
                    task.timings.append(value)
                elif kind == "done":
                    await task.complete(value, self._engine_client.slicer)
        except ApiError as error:
            task.status, task.error = "failed", error.with_traceback(None)
        except (TypeError, ValueError) as error:
            task.status, task.error = "failed", ApiError(500, f"the result is no JSON: {error}.")
        else:
            task.status = "completed"
        self._end(task)

    def _end(self, task: _Task) -> None:
        self._engine_client.close(self._open.pop(task.id)[1])
        task.watcher = None
        self._ended[task.id] = task
        self._bytes += len(task.content.body) if task.content else 0
        while len(self._ended) > 1 and (
            self._bytes > _MAX_ENDED_BYTES or len(self._ended) > _MAX_ENDED_TASKS
        ):
            oldest = self._ended.pop(next(iter(self._ended)))
            self._bytes -= len(oldest.content.body) if oldest.content else 0


def add_task_routes(
    app: fastapi.FastAPI,
    engine_client: EngineClient,
    body_reader: BodyReader,
    pipeline: Pipeline,
    names: list[str],
) -> None:
    tasks = _TaskStore(engine_client)

    def check(fields: dict[str, Any]) -> dict[str, Any]:
        json.loads(json.dumps(fields), parse_int=_check_integer)
        model = fields.pop("model", None)
        check_model(None if model is None else str(model), names)
        return fields

    @app.post("/v1/tasks")
    async def submit(request: fastapi.Request) -> fastapi.Response:
        fields = await body_reader.read(request, check)
        # The user's `prepare` may block, so it must not run on the body reader's threads.
        inputs = await asyncio.to_thread(lambda: payloads.pack(pipeline.prepare(fields)))
        return respond(tasks.add(await engine_client.open([inputs])).describe(), 202)

    @app.get("/v1/tasks/{name}")
    async def status(name: str) -> fastapi.Response:
        return respond(tasks.find(name).describe())

    @app.get("/v1/tasks/{name}/result")
    async def result(name: str) -> fastapi.Response:
        task = tasks.find(name)
        if task.error:
            raise ApiError(task.error.status, str(task.error), code=task.error.code)
        if task.content is None:
            raise ApiError(409, f"the task is {task.status}, and has no result.", code=task.status)
        return task.content

    @app.post("/v1/tasks/{name}/cancel")
    async def cancel(name: str) -> fastapi.Response:
        tasks.cancel(task := tasks.find(name))
        return respond(task.describe())
