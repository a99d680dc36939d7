"""The files of a folder, or of a repository on the hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub.errors

from rollmesh.errors import InputError, first_line


def locate(name: str) -> str:
    """Of a name on the command line. Here a folder is known by its absolute path."""
    path = Path(name).expanduser()
    if not path.exists() and ":" not in name and (name.count("/") > 1 or name[0] in "./~"):
        raise InputError(f"there is no folder {path.absolute()}. Correct the path.")
    return str(path.absolute()) if path.exists() else name


class ModelFiles:
    def __init__(self, name: str, kind: str = "model", first: str = "config.json") -> None:
        """`first` is a file that every one of its kind has."""
        self.name, self._kind, self._first = name, kind, first
        self._is_local = Path(name).is_absolute()

    def has(self, filename: str) -> bool:
        try:
            return self.find(filename) is not None
        except InputError:
            return False

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._kind} {self.name}: {error}") from None

    def find(self, filename: str) -> Path | None:
        if self._is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            # Offline, a file that the model never had looks the same as a model never fetched.
            if filename != self._first and isinstance(error, FileNotFoundError):
                return None
            raise InputError(
                f"it is no folder, and the hub has no {filename} for it ({first_line(error)}). "
                "Check the name and the network, and run `hf auth login` if the model is gated."
            ) from None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise InputError(f"{filename} is not a JSON object: {error}. Correct it.") from None
