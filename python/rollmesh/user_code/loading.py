"""Loads a user's function in the process that runs it: by its name, from its pickle or as given."""

import functools
import importlib
import importlib.util
import inspect
import os
import pickle
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rollmesh.errors import InputError, suggest
from rollmesh.user_code import builtin_rewards, user_files
from rollmesh.user_code.libraries import require_library
from rollmesh.user_code.protocol import LibraryAgent, PickledFunction

if TYPE_CHECKING:  # a pool's processes start faster without pydantic
    from rollmesh.config.objects import PythonFunction

_PACKAGE = f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = [*site.getsitepackages(), site.getusersitepackages()]


def users_traceback(error: BaseException) -> str:
    """Formats the error's traceback without the frames of Rollmesh and of importlib."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(_PACKAGE) and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()


def find_folder(name: str) -> Path | None:
    """Returns the folder of a `file.py:function`, or None for a module's function or a built-in."""
    source = name if name.endswith(".py") else name.rpartition(":")[0]
    return Path(source).absolute().parent if source.endswith(".py") else None


def list_users_files() -> list[Path]:
    """Returns the files of the imported modules, except the standard library, installed packages
    and Rollmesh."""
    others = (f"{_STANDARD_LIBRARY}/", _PACKAGE, *(f"{folder}/" for folder in _INSTALLED))
    # The lookup is static, since a lazy module imports others when it is asked for an attribute.
    files = (inspect.getattr_static(each, "__file__", None) for each in list(sys.modules.values()))
    return [
        Path(file)
        for file in files
        if isinstance(file, str) and not file.startswith(others) and os.path.isfile(file)
    ]


def _add_folder_to_path(path: Path) -> None:
    """Puts the file's folder first on `sys.path`, behind only the standard library, which other
    libraries rely on."""
    ahead = [
        entry
        for entry in sys.path
        if entry.startswith(_STANDARD_LIBRARY) and not entry.startswith(tuple(_INSTALLED))
    ]
    installed = PathFinder.find_spec(path.stem, _INSTALLED)
    # A user's math_verify.py must import the installed package of that name, and not itself.
    if installed and installed.origin:
        ahead += [entry for entry in sys.path if entry in _INSTALLED]
    sys.path[:] = dict.fromkeys([*ahead, str(path.parent), *sys.path])


def _import_file(path: Path) -> ModuleType:
    name = f"{user_files.__name__}.{path.stem.replace('.', '_')}"
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return sys.modules[name]
    _add_folder_to_path(path)
    user_files.__path__[:] = dict.fromkeys([str(path.parent), *user_files.__path__])
    os.environ[user_files.FOLDER_VARIABLE] = str(path.parent)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _expand_reward_name(name: str) -> str:
    if name == "math_verify" and not importlib.util.find_spec(name):
        raise InputError("reward math_verify needs a package. Run `pip install math-verify`.")
    if name in builtin_rewards.NAMES:
        return f"{builtin_rewards.__name__}:{name}"
    return f"{name}:compute_score" if name.endswith(".py") else name


def load_function(
    kind: str, source: "str | PickledFunction | PythonFunction | LibraryAgent"
) -> Callable[..., Any]:
    if isinstance(source, LibraryAgent):
        return _open_library_agent(source)
    if isinstance(source, str):
        function = _import_function(kind, source)
    elif isinstance(source, PickledFunction):
        function = _unpickle(kind, source)
    else:
        function = source.function
    if kind == "environment":
        return function
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise InputError(
            f"{kind} {source} does not show its parameters. Wrap it in a function of your own."
        ) from None
    if isinstance(source, str) or inspect.isroutine(function):
        return function
    return _as_plain_function(function, source.name, signature)


def _open_library_agent(source: LibraryAgent) -> Callable[..., Any]:
    from rollmesh.user_code.libraries.openenv_agent import OpenEnvAgent
    from rollmesh.user_code.libraries.verifiers_agent import open_verifiers_agent

    require_library(source.library)
    name, args = source.environment, source.args
    try:
        if source.library == "verifiers":
            return open_verifiers_agent(str(name), args)
        if isinstance(name, str) and name.startswith(("http://", "https://")):
            return OpenEnvAgent(name, args)
        return OpenEnvAgent(load_function("environment", name), args)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"environment {name} cannot be loaded:\n{users_traceback(error)}"
        ) from None


def _unpickle(kind: str, source: PickledFunction) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pickle.loads(source.pickle)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{kind} {source} cannot be loaded in the process that runs it. Define it, and what it "
            "uses, in your main program or in a module on `sys.path`.\n"
            f"{users_traceback(error)}"
        ) from None
    return function


def _as_plain_function(
    function: Callable[..., Any], name: str, signature: inspect.Signature
) -> Callable[..., Any]:
    """Gives a partial or a callable object the name, docstring and hints that a function has.

    A partial's keywords are removed from the signature, so that neither a data column nor a model's
    tool call can override them.
    """
    bound = function.keywords if isinstance(function, functools.partial) else {}
    inner: Any = function.func if isinstance(function, functools.partial) else function
    method = inner if inspect.isroutine(inner) else inner.__call__

    def call_plain(**arguments: object) -> Any:
        return function(**(arguments | bound))

    async def call_async(**arguments: object) -> Any:
        return await function(**(arguments | bound))

    chosen: Callable[..., Any] = call_async if inspect.iscoroutinefunction(method) else call_plain
    call = functools.wraps(method, updated=())(chosen)
    free = [each for each in signature.parameters.values() if each.name not in bound]
    call.__dict__["__signature__"] = signature.replace(parameters=free)
    kept = {"return", *(each.name for each in free)}
    call.__annotations__ = {key: hint for key, hint in call.__annotations__.items() if key in kept}
    call.__name__, call.__doc__ = name, method.__doc__ or inner.__doc__
    return call


def _import_function(kind: str, name: str) -> Callable[..., Any]:
    key = "tools" if kind == "tool" else kind
    if kind == "reward":
        name = _expand_reward_name(name)
    source, _, function = name.rpartition(":")
    if not source or not function:
        others = (
            f", {{model: name}} or one of {', '.join(builtin_rewards.NAMES)}"
            if kind == "reward"
            else ""
        )
        raise InputError(f"`{key}` is {name}. Write file.py:function, module:function{others}.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"`{key}` names {source}, but there is no such file. Correct the path.")
    try:
        module = (
            _import_file(Path(source).absolute()) if is_file else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"{kind} {name} cannot be imported:\n{users_traceback(error)}") from None
    functions: dict[str, Callable[..., Any]] = dict(inspect.getmembers(module, callable))
    if function not in functions:
        raise InputError(
            f"`{key}`: {source} has no function `{function}`. {suggest(function, functions)}"
        )
    return functions[function]
