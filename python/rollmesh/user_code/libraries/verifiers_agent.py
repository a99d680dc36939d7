"""The agents that play an environment of the verifiers library, in its classic or its v1 form."""

import contextlib
import importlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError

Fields = dict[str, Any]


def open_verifiers_agent(name: str, args: Fields) -> Callable[..., Any]:
    """`name` is that of an installed environment, with or without its owner, or a .py file."""
    if name.endswith(".py"):
        sys.path.insert(0, str(Path(name).parent))
        name = Path(name).stem
    module = importlib.import_module(name.rpartition("/")[2].partition("@")[0].replace("-", "_"))
    if hasattr(module, "load_environment"):
        return _ClassicAgent(module.load_environment(**args))
    return _TasksetAgent(module.__name__, args)


class _ClassicAgent:
    def __init__(self, environment: Any) -> None:
        if environment.requires_group_rollouts:
            raise InputError(
                "the environment's rubric scores a row's rollouts together, but each episode runs "
                "by itself. Move that function to the recipe's `reward`."
            )
        self._environment = environment

    def list_rows(self, split: str) -> list[Fields]:
        environment = self._environment
        rows = environment.get_dataset() if split == "train" else environment.build_eval_dataset()
        if rows is None:
            raise InputError("has none. Name other rows in `data.eval`.")
        return list(rows)

    async def __call__(self, base_url: str, api_key: str, model: str, **row: Any) -> Fields:
        import openai
        import verifiers

        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None) as client:
            output = await self._environment.run_rollout(
                {"example_id": 0, **row}, verifiers.OpenAIChatCompletionsClient(client), model, {}
            )
        # An empty answer is the policy's doing, and the rubric has scored it.
        if (error := output.get("error")) and "EmptyModelResponse" not in str(error):
            raise RuntimeError(error.get("error_chain_repr") or str(error))
        return {**(output.get("metrics") or {}), "reward": output["reward"]}


class _TasksetAgent:
    def __init__(self, taskset: str, args: Fields) -> None:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils import loaders

        settings = args | {"taskset": {**args.get("taskset", {}), "id": taskset}}
        # By default, verifiers would rent a remote sandbox, and give the model a shell in it.
        local: Fields = {"runtime": {"type": "subprocess"}}
        if loaders.default_harness_id(taskset) != taskset:
            local["harness"] = {"id": "null"}
        for role in agent_config_fields(loaders.resolve_env_config(settings)):
            settings[role] = local | settings.get(role, {})
        self._config = loaders.resolve_env_config(settings)
        self._open = loaders.load_environment
        tasks = self._open(self._config).taskset
        if tasks.INFINITE:
            raise InputError("the environment's tasks never end. Limit them in `agent.args`.")
        self._tasks = list(tasks)

    def list_rows(self, split: str) -> list[Fields]:
        if split != "train":
            raise InputError('has none. Hold tasks out with rows such as {"task": 7}.')
        return [
            {"task": at, "prompt": task.data.prompt_text} for at, task in enumerate(self._tasks)
        ]

    async def __call__(self, task: int, base_url: str, api_key: str, model: str) -> Fields:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        # A serving environment keeps a client for each address that it has seen.
        environment = self._open(self._config)
        with _in_variable(api_key) as variable:
            context = ModelContext(model, EvalClientConfig(base_url=base_url, api_key_var=variable))
            async with environment.serving():
                episode = await environment.run_episode(self._tasks[task], context)
        if not episode.ok:
            errors = [episode.last_error, *(trace.last_error for trace in episode.traces)]
            raise RuntimeError(next((each.message for each in errors if each), "it has failed"))
        traces = [trace for trace in episode.traces if trace.agent.trainable]
        metrics = {key: value for trace in traces for key, value in trace.metrics.items()}
        return metrics | {"reward": sum(trace.reward for trace in traces) / len(traces)}


@contextlib.contextmanager
def _in_variable(key: str) -> Iterator[str]:
    """Yields the name of an environment variable with the key, which is how verifiers takes one."""
    name = f"ROLLMESH_API_KEY_{uuid.uuid4().hex}"
    os.environ[name] = key
    try:
        yield name
    finally:
        del os.environ[name]
