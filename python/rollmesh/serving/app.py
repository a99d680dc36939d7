"""Builds the FastAPI application, with the health, metrics and model-list routes."""

import re
import time
from collections.abc import Callable, Sequence

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.types import Scope

from rollmesh._engine import core
from rollmesh.serving.deployment import Deployment
from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.errors import ApiError, check_model
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.http import BodyReader, RequestMiddleware, has_key
from rollmesh.serving.metrics import ServerMetrics
from rollmesh.serving.options import ServerOptions
from rollmesh.serving.responses import respond, respond_to_error


def make_base_app(
    names: Sequence[str],
    authorize: Callable[[Scope], None],
    max_body_bytes: int,
    metrics: ServerMetrics,
    slicer: TimeSlicer,
) -> fastapi.FastAPI:
    """Returns an application that lists the models `names`, and has no other route yet."""
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequestMiddleware, authorize, max_body_bytes, metrics, slicer)
    models = {
        name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "rollmesh"}
        for name in names
    }

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(
        request: fastapi.Request, error: HTTPException
    ) -> fastapi.Response:
        routes = [
            f"{method} {re.sub('{.*}', 'ID', route.path)}"
            for route in app.routes
            if isinstance(route, fastapi.routing.APIRoute)
            for method in route.methods or ()
        ]
        message = f"{error.detail}. This model's routes are {', '.join(routes)}."
        return respond_to_error(ApiError(error.status_code, message), request.scope)

    @app.get("/v1/models")
    async def list_models() -> fastapi.Response:
        return respond({"object": "list", "data": list(models.values())})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> fastapi.Response:
        check_model(name, list(models))
        return respond(models[name])

    return app


def make_app(
    options: ServerOptions,
    deployment: Deployment,
    service: core.RouterService,
    engine_client: EngineClient,
) -> fastapi.FastAPI:
    """Returns a server's application, with the routes that `deployment` adds for its own API."""

    def authorize(scope: Scope) -> None:
        if options.api_key is not None and not has_key(scope, options.api_key):
            raise ApiError(
                401,
                "send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
                code="invalid_api_key",
            )

    max_body_bytes = int(options.max_body_mib * 2**20)
    app = make_base_app(
        deployment.names, authorize, max_body_bytes, engine_client.metrics, engine_client.slicer
    )

    @app.get("/health")
    async def health() -> fastapi.Response:
        replicas = {
            config.name: len(status.meshes)
            for config, status in zip(deployment.stage_options, service.status(), strict=True)
        }
        is_ready = all(replicas.values())
        return respond(
            {"status": "ok" if is_ready else "recovering", "replicas": replicas},
            200 if is_ready else 503,
        )

    @app.get("/metrics")
    async def metrics() -> fastapi.Response:
        return fastapi.Response(
            engine_client.metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    deployment.add_routes(app, engine_client, BodyReader(max_body_bytes))
    return app
