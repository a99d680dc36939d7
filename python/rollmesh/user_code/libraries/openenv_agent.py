"""The agent that plays an OpenEnv environment, given as its class or as its server's URL."""

import asyncio
import contextlib
import inspect
import json
import typing
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rollmesh.errors import InputError
from rollmesh.user_code.libraries.mcp_tools import describe_tool

Fields = dict[str, Any]
_TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_LIMITS = ("context_length_exceeded", "max_calls_exceeded")
_SCHEMA_SECONDS = 60
_INSTRUCTION = "Answer each observation with one action, as JSON that follows this schema: "


class _Step(NamedTuple):
    observation: Fields
    reward: float | None
    is_done: bool


class _Episode(NamedTuple):
    reset: Callable[[Fields], Awaitable[_Step]]
    step: Callable[[Fields], Awaitable[_Step]]


class OpenEnvAgent:
    """The model's answers are the environment's actions, or calls of its tools if it has any."""

    def __init__(self, environment: str | Callable[..., Any], args: Fields) -> None:
        import openai  # noqa: F401 - the hosts that are forked from this process need it

        self._environment, self._args = environment, args
        if not isinstance(environment, str):
            self._action = _find_action_class(environment)
            self._schema: Fields = self._action.model_json_schema()
            return
        if args:
            raise InputError("`agent.args` are for an environment's class, not a URL. Remove them.")
        try:
            address = f"{environment.rstrip('/')}/schema"
            with urllib.request.urlopen(address, timeout=_SCHEMA_SECONDS) as response:
                self._schema = json.load(response)["action"]
        except (KeyError, OSError, ValueError) as error:
            raise InputError(f"there is no OpenEnv server at {environment} ({error}).") from None

    async def __call__(self, base_url: str, api_key: str, model: str, **row: Any) -> float | None:
        """The row's `prompt` comes before the first observation, and its other columns go to
        `reset`. The reward is the sum of those of all steps."""
        import openai

        prompt = row.pop("prompt", None) or []
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None)
        async with client, self._open() as episode:
            options, first = await self._begin(episode, row, messages)
            rewards = [first.reward]
            while True:
                try:
                    response = await client.chat.completions.create(
                        model=model, messages=messages, **options
                    )
                except openai.BadRequestError as error:
                    if error.code not in _LIMITS or len(rewards) == 1:
                        raise
                    break
                choice = response.choices[0]
                messages.append(choice.message.model_dump(exclude_none=True))
                steps = await self._act(episode, choice, messages, has_tools="tools" in options)
                rewards += [step.reward for step in steps]
                if not steps or steps[-1].is_done:
                    break
        return sum(float(reward or 0) for reward in rewards)

    async def _begin(
        self, episode: _Episode, row: Fields, messages: list[Any]
    ) -> tuple[Fields, _Step]:
        """Resets the environment and adds the first message. Returns the options of each call."""
        first = await episode.reset(row)
        texts = [_show(first.observation)] if first.observation else []
        if self._schema.get("title") in _TOOL_ACTIONS:
            listed = (await episode.step({"type": "list_tools"})).observation["tools"]
            tools = [describe_tool(t["name"], t["description"], t["input_schema"]) for t in listed]
            options: Fields = {"tools": tools}
        else:
            properties = dict(self._schema.get("properties", {}))
            properties.pop("metadata", None)
            schema = self._schema | {"properties": properties}
            texts.insert(0, _INSTRUCTION + json.dumps(schema, ensure_ascii=False))
            answer = {"name": "action", "schema": schema}
            options = {"response_format": {"type": "json_schema", "json_schema": answer}}
        if messages and messages[-1]["role"] == "user":
            texts.insert(0, messages.pop()["content"])
        messages.append({"role": "user", "content": "\n\n".join(texts)})
        return options, first

    async def _act(
        self, episode: _Episode, choice: Any, messages: list[Any], *, has_tools: bool
    ) -> list[_Step]:
        """Carries out an answer, and adds the observations. An answer that is cut off, or that
        calls no tool, gives no step and so ends the episode."""
        if choice.finish_reason == "length":
            return []
        if not has_tools:
            step = await episode.step(json.loads(choice.message.content))
            messages.append({"role": "user", "content": _show(step.observation)})
            return [step]
        steps: list[_Step] = []
        for call in choice.message.tool_calls or ():
            arguments = json.loads(call.function.arguments)
            action = {"type": "call_tool", "tool_name": call.function.name, "arguments": arguments}
            steps.append(await episode.step(action))
            text = _show_tool_result(steps[-1].observation)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            if steps[-1].is_done:
                break
        return steps

    def _open(self) -> contextlib.AbstractAsyncContextManager[_Episode]:
        if isinstance(self._environment, str):
            return _connect(self._environment)
        return _instantiate(self._environment, self._args, self._action)


def _find_action_class(environment: Any) -> Any:
    from openenv.core.env_server import Action, CallToolAction, MCPEnvironment

    if inspect.isclass(environment) and issubclass(environment, MCPEnvironment):
        return CallToolAction
    hints = typing.get_type_hints(environment.step) if hasattr(environment, "step") else {}
    action = hints.get("action")
    if not (inspect.isclass(action) and issubclass(action, Action)):
        raise InputError(
            "`agent.openenv` must be a class whose `step` annotates `action` with a subclass of "
            "OpenEnv's `Action`. Give that class, or the URL of its server."
        )
    return action


@contextlib.asynccontextmanager
async def _connect(url: str) -> AsyncIterator[_Episode]:
    from openenv.core import GenericEnvClient

    def read(result: Any) -> _Step:
        return _Step(result.observation, result.reward, result.done)

    async def reset(row: Fields) -> _Step:
        return read(await client.reset(**row))

    async def step(action: Fields) -> _Step:
        return read(await client.step(action))

    async with GenericEnvClient(base_url=url) as client:
        yield _Episode(reset, step)


@contextlib.asynccontextmanager
async def _instantiate(make: Any, args: Fields, action_class: Any) -> AsyncIterator[_Episode]:
    """As OpenEnv's server does, this gives an instance a thread of its own, and prefers the `async`
    methods that its class overrides."""
    from openenv.core.env_server import Environment
    from openenv.core.env_server.serialization import deserialize_action, serialize_observation

    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)

    async def run(name: str, /, *given: Any, **options: Any) -> _Step:
        is_async = getattr(make, f"{name}_async", None) not in (
            None,
            getattr(Environment, f"{name}_async"),
        )
        method = getattr(instance, f"{name}_async" if is_async else name)
        parameters = inspect.signature(method).parameters
        if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
            options = {key: value for key, value in options.items() if key in parameters}
        result = serialize_observation(
            await method(*given, **options)
            if is_async
            else await loop.run_in_executor(thread, lambda: method(*given, **options))
        )
        return _Step(result["observation"], result["reward"], result["done"])

    with contextlib.ExitStack() as stack:
        stack.callback(thread.shutdown, wait=False)
        instance = await loop.run_in_executor(thread, lambda: make(**args))
        stack.callback(thread.submit, instance.close)
        yield _Episode(
            lambda row: run("reset", **row),
            lambda action: run("step", deserialize_action(action, action_class)),
        )


def _show(observation: Fields) -> str:
    shown = {key: value for key, value in observation.items() if key != "metadata" or value}
    return json.dumps(shown, ensure_ascii=False, default=str)


def _show_tool_result(observation: Fields) -> str:
    if error := observation.get("error"):
        return f"error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    return result if isinstance(result, str) else json.dumps(result, default=str)
