"""Gives an episode its own session of an OpenEnv environment: on its server, or as an instance."""

import asyncio
import contextlib
import inspect
import json
import random
import typing
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pydantic
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, CallToolAction, Environment, MCPEnvironment
from openenv.core.env_server.serialization import deserialize_action, serialize_observation

from rollmesh.errors import InputError

Fields = dict[str, Any]
_SCHEMA_SECONDS = 60
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 2.0


class Step(NamedTuple):
    observation: Fields
    reward: float | None
    is_done: bool


class Session(NamedTuple):
    first: Step  # what `reset` has returned
    step: Callable[[Fields], Awaitable[Step]]


class InvalidActionError(Exception):
    """The action's class refuses what the model has written."""


class ServedEnvironment:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            address = f"{url.rstrip('/')}/schema"
            with urllib.request.urlopen(address, timeout=_SCHEMA_SECONDS) as response:
                self.action_schema: Fields = json.load(response)["action"]
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(
                f"there is no OpenEnv server at {url} ({error}). Start it, or correct the URL."
            ) from None

    @contextlib.asynccontextmanager
    async def open(self, row: Fields) -> AsyncIterator[Session]:
        """Waits while the server is full. By default, it takes one session at a time."""

        async def step(action: Fields) -> Step:
            try:
                return _read_result(await client.step(action))
            except RuntimeError as error:
                if _has_code(error, "VALIDATION_ERROR"):
                    raise InvalidActionError from error
                raise

        seconds = _FIRST_RETRY_SECONDS
        while True:
            async with GenericEnvClient(base_url=self._url) as client:
                try:
                    first = _read_result(await client.reset(**row))
                except RuntimeError as error:
                    if not _has_code(error, "CAPACITY_REACHED"):
                        raise
                else:
                    yield Session(first, step)
                    return
            # The jitter leaves the global generator alone, and keeps episodes from coming together.
            await asyncio.sleep(random.SystemRandom().uniform(0, seconds))
            seconds = min(2 * seconds, _LAST_RETRY_SECONDS)


class LocalEnvironment:
    def __init__(self, environment_class: Any, args: Fields) -> None:
        self._class, self._args = environment_class, args
        self._action_class = _find_action_class(environment_class)
        self.action_schema: Fields = self._action_class.model_json_schema()
        try:
            inspect.signature(environment_class).bind(**args)
        except TypeError as error:
            raise InputError(
                f"`agent.args` do not fit {environment_class.__name__}: {error}. Correct them."
            ) from None

    @contextlib.asynccontextmanager
    async def open(self, row: Fields) -> AsyncIterator[Session]:
        """As OpenEnv's server does, this gives an instance a thread of its own, prefers the `async`
        methods that its class overrides, and keeps its MCP session open."""
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)

        async def run(name: str, /, *given: Any, **options: Any) -> Step:
            twin = f"{name}_async"
            is_async = getattr(self._class, twin) is not getattr(Environment, twin)
            method = getattr(instance, twin if is_async else name)
            parameters = inspect.signature(method).parameters
            if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
                options = {key: value for key, value in options.items() if key in parameters}
            result = serialize_observation(
                await method(*given, **options)
                if is_async
                else await loop.run_in_executor(thread, lambda: method(*given, **options))
            )
            return Step(result["observation"], result["reward"], result["done"])

        async def step(action: Fields) -> Step:
            try:
                parsed = deserialize_action(action, self._action_class)
            except pydantic.ValidationError as error:
                raise InvalidActionError from error
            return await run("step", parsed)

        async with contextlib.AsyncExitStack() as stack:
            stack.callback(thread.shutdown, wait=False)
            instance = await loop.run_in_executor(thread, lambda: self._class(**self._args))
            stack.push_async_callback(loop.run_in_executor, thread, instance.close)
            if isinstance(instance, MCPEnvironment):
                await stack.enter_async_context(instance.mcp_session())
            yield Session(await run("reset", **row), step)


def _read_result(result: Any) -> Step:
    return Step(result.observation, result.reward, result.done)


def _has_code(error: RuntimeError, code: str) -> bool:
    """OpenEnv's client gives the code of a server's error only in the message."""
    return str(error).endswith(f"(code: {code})")


def _find_action_class(environment: Any) -> Any:
    if not (inspect.isclass(environment) and issubclass(environment, Environment)):
        raise InputError(
            "`agent.openenv` names no subclass of OpenEnv's `Environment`. Give that class, or the "
            "URL of its server."
        )
    if issubclass(environment, MCPEnvironment):
        return CallToolAction
    candidates: list[Any] = []
    for name in ("step", "step_async"):
        with contextlib.suppress(NameError):  # a hint may name what only a type checker imports
            candidates.append(typing.get_type_hints(getattr(environment, name)).get("action"))
    for base in environment.__mro__:
        for generic in vars(base).get("__orig_bases__", ()):
            candidates += typing.get_args(generic)
    for each in candidates:
        if inspect.isclass(each) and issubclass(each, Action) and each is not Action:
            return each
    raise InputError(
        f"{environment.__name__} does not show the class of its actions. Annotate `action` in its "
        "`step` with that class, or give the URL of its server."
    )
