"""Imports the user's files into the run's own process, whose modules they must share."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rollmesh.config.objects import FunctionSource
from rollmesh.errors import InputError
from rollmesh.user_code import user_files
from rollmesh.user_code.loading import find_folder, list_users_files, load_function


class LocalImports:
    """Leaves the files' folders on `sys.path` until `close`, for imports inside functions.

    Several may be open at once. `user_files.__path__` then has the folders of all of them.
    """

    def __init__(self) -> None:
        self.source_files: set[Path] = set()
        self._own_path: list[str] | None = None
        self._folders: list[str] = []  # those that this object has added to `user_files`

    def load(self, kind: str, source: FunctionSource) -> Callable[..., Any]:
        if not isinstance(source, str):
            return load_function(kind, source)
        self._own_path = self._own_path or list(sys.path)
        sys.path.append(os.getcwd())
        folder, earlier = find_folder(source), set(list_users_files())
        if folder:
            if other := _find_namesake(folder, earlier):
                raise InputError(
                    f"{kind} {source} runs in the same process as {other}, which may be imported "
                    f"in place of the {other.name} beside it. Rename one of them."
                )
            if str(folder) not in user_files.__path__:
                self._folders.append(str(folder))
        function = load_function(kind, source)
        self.source_files |= {
            path for path in list_users_files() if path not in earlier or path.parent == folder
        }
        return function

    def close(self) -> None:
        if self._own_path is None:
            return
        sys.path[:] = self._own_path
        kept = [each for each in user_files.__path__ if each not in self._folders]
        user_files.__path__[:] = kept
        if kept:
            os.environ[user_files.FOLDER_VARIABLE] = kept[0]
        else:
            os.environ.pop(user_files.FOLDER_VARIABLE, None)
        # The next run in this process may have edited files, or others of the same names.
        for name in [name for name in sys.modules if name.startswith(f"{user_files.__name__}.")]:
            top = name.removeprefix(f"{user_files.__name__}.").partition(".")[0]
            if not PathFinder.find_spec(top, kept):
                del sys.modules[name]
                vars(user_files).pop(top, None)
        # A module that the program can import by itself may be in use there, and stays.
        for folder in set(self._folders) - set(map(os.path.abspath, sys.path)):
            for path in Path(folder).glob("*.py"):
                if _find_file(path.stem) == path and path.stem != "__main__":
                    del sys.modules[path.stem]


def _find_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file else None


def _find_namesake(folder: Path, imported: set[Path]) -> Path | None:
    """Returns a user's file that has the module name of one in `folder`, and either is imported
    already or lies beside another function of the run."""
    for path in sorted(set(folder.glob("*.py")) - set(folder.glob("__*__.py"))):
        module = _find_file(path.stem) or path
        others = [Path(each, path.name) for each in user_files.__path__]
        for other in [module, *others] if module in imported else others:
            if other.exists() and not other.samefile(path):
                return other
    return None
