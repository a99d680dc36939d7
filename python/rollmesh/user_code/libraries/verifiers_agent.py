"""The agents that play an environment of the verifiers library, in its classic or its v1 form."""

import contextlib
import copy
import importlib.util
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh.errors import InputError

Fields = dict[str, Any]
# These errors are the policy's doing, so the rubric's score of such a rollout stands.
_POLICY_ERRORS = ("EmptyModelResponseError", "ToolParseError", "ToolCallError")


def open_verifiers_agent(name: str, args: Fields) -> Callable[..., Any]:
    """`name` is that of an installed environment, with or without its owner, or a .py file."""
    import tqdm  # type: ignore[import-untyped]

    # The thread that watches a progress bar of `datasets` would keep hosts from being forked.
    tqdm.tqdm.monitor_interval = 0
    module = _import_file(Path(name)) if name.endswith(".py") else _import_installed(name)
    if hasattr(module, "load_environment"):
        return _ClassicAgent(module.load_environment(**args))
    if not hasattr(module, "__all__"):
        raise InputError(
            f"environment {name} has no `load_environment`, and exports no taskset in `__all__`. "
            "Add one of them."
        )
    return _TasksetAgent(module.__name__, args)


def _import_file(path: Path) -> ModuleType:
    """Imports the file under its own name, by which verifiers looks a taskset up."""
    if not path.is_file():
        raise InputError(
            f"`agent.verifiers` names {path}, but there is no such file. Correct the path."
        )
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise InputError(f"`agent.verifiers`: another module is called {path.stem}. Rename {path}.")
    return module


def _import_installed(name: str) -> ModuleType:
    module = name.rpartition("/")[2].partition("@")[0].replace("-", "_")
    if not importlib.util.find_spec(module.partition(".")[0]):
        raise InputError(
            f"`agent.verifiers` is {name}, but there is no module {module}. Install the "
            "environment, or give its file.py."
        )
    return importlib.import_module(module)


class _ClassicAgent:
    def __init__(self, environment: Any) -> None:
        if environment.requires_group_rollouts:
            raise InputError(
                "the environment's rubric scores a row's rollouts together, but each episode runs "
                "by itself. Move that function to the recipe's `reward`."
            )
        self._environment = environment
        self._wrap_client = _define_client()

    def list_rows(self, split: str) -> list[Fields]:
        environment = self._environment
        rows = environment.build_dataset() if split == "train" else environment.build_eval_dataset()
        if rows is None:
            raise InputError(f"has none. Name other rows in `data.{split}`.")
        return list(rows)

    async def __call__(self, base_url: str, api_key: str, model: str, **row: Any) -> Fields:
        from rollmesh.user_code.libraries.model_client import open_client

        sampling = copy.deepcopy(self._environment.sampling_args)
        async with open_client(base_url, api_key) as client:
            output = await self._environment.run_rollout(
                {"example_id": 0, **row}, self._wrap_client(client), model, sampling
            )
        if (error := output.get("error")) and error["error"] not in _POLICY_ERRORS:
            raise RuntimeError(error["error_chain_repr"])
        return _make_result(output["reward"], output.get("metrics") or {})


def _define_client() -> Any:
    """Returns a client class that reports the recipe's limits as a prompt that is too long, for
    which verifiers ends a rollout and scores it."""
    import openai
    import verifiers

    from rollmesh.user_code.libraries.model_client import LIMIT_CODES

    class Client(verifiers.OpenAIChatCompletionsClient):  # type: ignore[misc]
        async def get_native_response(self, *arguments: Any, **options: Any) -> Any:
            try:
                return await super().get_native_response(*arguments, **options)
            except openai.BadRequestError as error:
                if error.code in LIMIT_CODES:
                    raise verifiers.OverlongPromptError from error
                raise

    return Client


class _TasksetAgent:
    def __init__(self, taskset: str, args: Fields) -> None:
        from verifiers.v1.configs.agent import AgentConfig
        from verifiers.v1.utils import loaders

        settings = args | {"taskset": {**args.get("taskset", {}), "id": taskset}}
        for role, config in loaders.resolve_env_config(settings):
            if isinstance(config, AgentConfig):
                settings[role] = _keep_local(taskset, role, config, settings.get(role, {}))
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
        return _make_result(sum(trace.reward for trace in traces) / len(traces), metrics)


def _keep_local(taskset: str, role: str, config: Any, given: Fields) -> Fields:
    """Returns a role's settings without the defaults of verifiers, which would rent a remote
    sandbox and give the model a shell in it."""
    from verifiers.v1.utils import loaders

    harness = config.harness.id if config.harness else loaders.default_harness_id(taskset)
    if not config.harness and harness != taskset:
        harness, given = "null", given | {"harness": {"id": "null"}}
    if "runtime" in given or config.runtime.type != "prime":
        return given
    if loaders.harness_class(harness).EXECUTES_CODE:
        raise InputError(
            f"the harness `{harness}` runs code that the model writes. Say where, as with "
            f"`agent.args.{role}.runtime: {{type: docker}}`."
        )
    return given | {"runtime": {"type": "subprocess"}}


def _make_result(reward: float, metrics: Fields) -> Fields:
    """The prefix keeps a rubric's function called `score` from being taken for the reward."""
    return {"reward": reward} | {f"rubric/{name}": value for name, value in metrics.items()}


@contextlib.contextmanager
def _in_variable(key: str) -> Iterator[str]:
    """Yields the name of an environment variable with the key, which is how verifiers takes one."""
    name = f"ROLLMESH_API_KEY_{uuid.uuid4().hex}"
    os.environ[name] = key
    try:
        yield name
    finally:
        del os.environ[name]
