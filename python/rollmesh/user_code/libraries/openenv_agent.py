"""The agent that plays an OpenEnv environment, given as its class or as its server's URL."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rollmesh.errors import InputError
from rollmesh.user_code.libraries.mcp_tools import describe_tool, read_content

if TYPE_CHECKING:
    from rollmesh.user_code.libraries.openenv_sessions import Session, Step

Fields = dict[str, Any]
_TOOL_ACTIONS = ("CallToolAction", "ListToolsAction")
_INSTRUCTION = "Answer each observation with one action, as JSON that follows this schema: "
_INVALID = {"error": "The action is not valid."}


class OpenEnvAgent:
    """The model's answers are the environment's actions, or calls of its tools if it has any."""

    def __init__(self, environment: str | Callable[..., Any], args: Fields) -> None:
        # Importing the libraries here spares each host that is forked from this process.
        from rollmesh.user_code.libraries import model_client  # noqa: F401
        from rollmesh.user_code.libraries.openenv_sessions import (
            LocalEnvironment,
            ServedEnvironment,
        )

        if isinstance(environment, str) and args:
            raise InputError("`agent.args` are for an environment's class, not a URL. Remove them.")
        self._environment = (
            ServedEnvironment(environment)
            if isinstance(environment, str)
            else LocalEnvironment(environment, args)
        )
        schema = self._environment.action_schema
        own = {key: each for key, each in schema["properties"].items() if key != "metadata"}
        self._schema = schema | {"properties": own}
        # A server of tools may declare the base class of all actions, which has no fields.
        self._has_tools = schema["title"] in _TOOL_ACTIONS or (
            schema["title"] == "Action" and not own
        )

    async def __call__(self, base_url: str, api_key: str, model: str, **row: Any) -> float:
        """The row's `prompt` comes before the first observation, and its other columns go to
        `reset`. The reward is the sum of those of all steps."""
        import openai

        from rollmesh.user_code.libraries.model_client import LIMIT_CODES, open_client

        prompt = row.pop("prompt", None) or []
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        act = _call_tools if self._has_tools else _take_action
        async with open_client(base_url, api_key) as client, self._environment.open(row) as session:
            options = await self._begin(session, messages)
            steps = [session.first]
            while True:
                try:
                    response = await client.chat.completions.create(
                        model=model, messages=messages, **options
                    )
                except openai.BadRequestError as error:
                    if error.code not in LIMIT_CODES or len(steps) == 1:
                        raise
                    break
                choice = response.choices[0]
                messages.append(choice.message.model_dump(exclude_none=True))
                is_cut_off = choice.finish_reason == "length"
                taken = [] if is_cut_off else await act(session, choice.message, messages)
                steps += taken
                if not taken or taken[-1].is_done:
                    break
        return sum(float(step.reward or 0) for step in steps)

    async def _begin(self, session: "Session", messages: list[Any]) -> Fields:
        """Adds the first observation to the messages. Returns the options of each call."""
        first = session.first.observation
        texts = [_show(first)] if _select_shown(first) else []
        if self._has_tools:
            listed = (await session.step({"type": "list_tools"})).observation["tools"]
            tools = [describe_tool(t["name"], t["description"], t["input_schema"]) for t in listed]
            options: Fields = {"tools": tools}
        else:
            texts.insert(0, _INSTRUCTION + json.dumps(self._schema, ensure_ascii=False))
            answer = {"name": "action", "schema": self._schema}
            options = {"response_format": {"type": "json_schema", "json_schema": answer}}
        if not messages or messages[-1]["role"] != "user":
            messages.append({"role": "user", "content": "\n\n".join(texts)})
        elif isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] = "\n\n".join([content, *texts])
        else:
            content += [{"type": "text", "text": f"\n\n{text}"} for text in texts]
        return options


async def _take_action(session: "Session", answer: Any, messages: list[Any]) -> list["Step"]:
    """Adds the observation to the messages. A validator of the action's class may refuse what the
    schema allows, which the model is told."""
    from rollmesh.user_code.libraries.openenv_sessions import InvalidActionError, Step

    try:
        step = await session.step(_load_action(answer.content))
    except InvalidActionError:
        step = Step(_INVALID, None, False)
    messages.append({"role": "user", "content": _show(step.observation)})
    return [step]


def _load_action(text: str | None) -> Fields:
    from rollmesh.user_code.libraries.openenv_sessions import InvalidActionError

    try:
        return dict(json.loads(text or ""))
    except ValueError as error:  # a stop string may have ended the answer
        raise InvalidActionError from error


async def _call_tools(session: "Session", answer: Any, messages: list[Any]) -> list["Step"]:
    """Adds the tools' results to the messages."""
    steps = []
    for call in answer.tool_calls or ():
        name, arguments = call.function.name, json.loads(call.function.arguments)
        step = await session.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        steps.append(step)
        text = _show_tool_result(step.observation)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        if step.is_done:
            break
    return steps


def _select_shown(observation: Fields) -> Fields:
    """`metadata` often holds what a player must not know, so it is shown only if it is all."""
    own = {key: value for key, value in observation.items() if key != "metadata"}
    return own or observation.get("metadata") or {}


def _show(observation: Fields) -> str:
    return json.dumps(_select_shown(observation), ensure_ascii=False, default=str)


def _show_tool_result(observation: Fields) -> str:
    if error := observation.get("error"):
        return f"error: {error['message'] if isinstance(error, dict) else error}"
    if "result" not in observation:
        return _show(observation)
    result = observation["result"]
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return read_content(result["content"], result.get("structured_content"))
    return (
        result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    )
