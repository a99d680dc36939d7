"""Makes an instance of the user's environment, and turns requests into calls of its methods."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.invocations import Calls, describe_tool
from rollmesh.user_code.protocol import EnvironmentTraits, EpisodeRequest, Observation, Result
from rollmesh.user_code.results import read_reset, read_reward, read_step, read_tool_result

CLOSE_SECONDS = 60  # the time limit for closing an episode that is open when its pool closes
_NO_RESET = "has no `reset` method. Give it one, which starts an episode from a row's columns."


def list_reset_parameters(name: str, make: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of `reset`, and refuses a class that lacks that method.

    A factory function gives an empty list, since its class is unknown until it runs.
    """
    if (kind := _find_class(make)) and not _has_method(kind, "reset"):
        raise InputError(f"environment {name} {_NO_RESET}")
    reset = inspect.getattr_static(_unwrap(make), "reset", None)
    return (
        list(inspect.signature(reset).parameters.values())[1:] if inspect.isfunction(reset) else []
    )


class EnvironmentInstance:
    """One instance, which the first request that needs it makes."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.value: Any = None
        self._make = make
        self._has_steps = False

    def answer(self, request: EpisodeRequest) -> Calls[Result]:
        match request.method:
            case "describe":
                return (yield from self._describe(request))
            case "reset":
                return (yield from self._reset(request))
            case "step":
                return read_step((yield functools.partial(self.value.step, request.text)))
            case "tool":
                tool = getattr(self.value, request.text)
                return read_tool_result((yield functools.partial(tool, **request.arguments)))
            case "get_reward":
                return read_reward((yield self.value.get_reward))
            case "close":
                # In an environment of tools, a method called `close` is one of the model's tools.
                if self._has_steps and hasattr(self.value, "close"):
                    yield self.value.close
                return Observation()

    def _create(self, request: EpisodeRequest) -> Calls[Any]:
        if self.value is None:
            self.value = yield functools.partial(self._make, **request.args)
        return self.value

    def _describe(self, request: EpisodeRequest) -> Calls[Result]:
        """Makes the instance only if the style or the tools cannot be known without it."""
        subject = _find_class(self._make)
        if subject is None and request.style != "steps":
            subject = yield from self._create(request)
            if not _has_method(subject, "reset"):
                raise InputError(_NO_RESET)
        has_step = subject is None or _has_method(subject, "step")
        if request.style == "steps" and not has_step:
            raise InputError(
                "has no `step` method. Give it a `step(text)` that returns (observation, reward, "
                "done), or remove `environment.style` to make its methods the model's tools."
            )
        if request.style != "tools" and has_step:
            self._has_steps = True
            return EnvironmentTraits("steps", [], has_reward=True)
        instance = yield from self._create(request)
        return EnvironmentTraits(
            "tools", _describe_methods(instance), has_reward=_has_method(instance, "get_reward")
        )

    def _reset(self, request: EpisodeRequest) -> Calls[Result]:
        self._has_steps = request.style == "steps"
        instance = yield from self._create(request)
        parameters = inspect.signature(instance.reset).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        columns = {
            name: value
            for name, value in request.arguments.items()
            if takes_any or name in parameters
        }
        with contextlib.nullcontext() if request.seed is None else _seeded(request.seed):
            result = yield functools.partial(instance.reset, **columns)
        if isinstance(result, list) and not self._has_steps:
            raise InputError("returned a list from `reset`. Return text or None.")
        return read_reset(result)


def _unwrap(make: Callable[..., Any]) -> Callable[..., Any]:
    return make.func if isinstance(make, functools.partial) else make


def _find_class(make: Callable[..., Any]) -> object:
    """Returns the environment's class, or None if only an instance can show its methods."""
    make = _unwrap(make)
    return make if inspect.isclass(make) and not hasattr(make, "__getattr__") else None


def _has_method(owner: object, name: str) -> bool:
    return callable(getattr(owner, name, None))


def _describe_methods(instance: object) -> list[dict[str, Any]]:
    """Returns the schemas of the public methods. They are listed on the class, since listing them
    on the instance would evaluate its properties."""
    schemas = []
    for name, _ in inspect.getmembers(type(instance), inspect.isfunction):
        if name.startswith("_") or name in ("reset", "get_reward"):
            continue
        try:
            schema = describe_tool(getattr(instance, name))
        except InputError as error:
            raise InputError(
                f"has the method `{name}`, which {error} If it is no tool, call it `_{name}`."
            ) from None
        schema["function"]["name"] = name  # a decorator or an alias may hide it
        schemas.append(schema)
    return schemas


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators of Python and NumPy, and puts their states back afterwards."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
