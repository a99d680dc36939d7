"""The files of a folder, or of a repository on the hub."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors

from rollmesh.errors import InputError, first_line
from rollmesh.system import files

# What transformers reads of a model, beside its weights.
SMALL_FILES = (
    "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja", "vocab.json", "merges.txt", "vocab.txt",
    "tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "sentencepiece.model",
    "sentencepiece.bpe.model", "bpe.codes", "dict.txt",
)  # fmt: skip
_WEIGHTS = "model.safetensors"
_INDEX_ENDING = ".safetensors.index.json"
_INDEX = f"model{_INDEX_ENDING}"
# The hub's client has retries of its own for some faults. They count towards this time.
_RETRY_SECONDS = 10


class HubDownError(InputError):
    """The hub has not said whether a file exists, so the file must not be taken for absent."""


def locate(name: str) -> str:
    """Of a name on the command line. Here a folder is known by its absolute path."""
    path = Path(name).expanduser()
    if not path.exists() and ":" not in name and (name.count("/") > 1 or name[0] in "./~"):
        raise InputError(f"there is no folder {path.absolute()}. Correct the path.")
    return str(path.absolute()) if path.exists() else name


class ModelFiles:
    """All the files of a hub model are read at one commit: the one that `revision` first gave."""

    def __init__(
        self, name: str, kind: str = "model", first: str = "config.json", revision: str = "main"
    ) -> None:
        """`first` is a file that every one of its kind has."""
        self.name, self._kind, self._first = name, kind, first
        self._is_local = Path(name).is_absolute()
        self._revision = revision
        self._snapshot: Path | None = None  # the commit's folder in the hub's cache
        self._found: dict[str, Path | None] = {}

    @property
    def commit(self) -> str | None:
        """None for a folder."""
        if not self._is_local and not self._snapshot:
            self.find(self._first)
        return self._snapshot.name if self._snapshot else None

    def folder(self) -> str:
        """A local folder with the config and the tokenizer, to give to transformers. Given a hub
        name, it would take a file that the hub fails to deliver for an absent one."""
        if self._is_local:
            return self.name
        for filename in (self._first, *SMALL_FILES):
            self.find(filename)
        if not self._snapshot:
            raise InputError(f"there is no {self._first}. Give a model's folder or hub name.")
        return str(self._snapshot)

    def checksums(self) -> dict[str, str]:
        """Of a folder's config, tokenizer and weights. A hub model is known by its commit."""
        if not self._is_local:
            return {}
        paths = [path for name in SMALL_FILES if (path := self.find(name))]
        with contextlib.suppress(InputError):  # whatever loads the weights reports that
            paths += self.weight_files()
        return {str(path.relative_to(self.name)): files.checksum(path) for path in paths}

    def weight_files(self) -> list[Path]:
        """Those that transformers would read, fetched if need be."""
        named = (self.read_json("config.json") or {}).get("transformers_weights")
        if named is not None and not str(named).endswith((".safetensors", _INDEX_ENDING)):
            raise InputError(
                f"config.json: `transformers_weights` is {named}, which is no safetensors file or "
                "index. Correct it."
            )
        name = named or next(filter(self.find, (_WEIGHTS, _INDEX)), None)
        if name is None:
            raise InputError(
                f"there is no {_WEIGHTS} or {_INDEX}. Pickled weights are not read: load them with "
                "transformers and call `save_pretrained`."
            )
        path = self._find_listed(name, "config.json's `transformers_weights`")
        if not name.endswith(_INDEX_ENDING):
            return [path]
        shards = (self.read_json(name) or {}).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"{name} has no `weight_map`. Fetch it again.")
        return [self._find_listed(each, name) for each in sorted(set(map(str, shards.values())))]

    def has(self, filename: str) -> bool:
        with self.prefixing_errors():
            try:
                return self.find(filename) is not None
            except HubDownError:
                raise
            except InputError:
                return False

    @contextlib.contextmanager
    def prefixing_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            kind = HubDownError if isinstance(error, HubDownError) else InputError
            raise kind(f"{self._kind} {self.name}: {error}") from None

    def find(self, filename: str) -> Path | None:
        """None only if the model certainly has no such file."""
        if self._is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if filename not in self._found:
            self._found[filename] = self._download_patiently(filename)
        return self._found[filename]

    def _find_listed(self, filename: str, lister: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise InputError(f"{lister} names {filename}, outside the model's folder. Correct it.")
        if not (path := self.find(filename)):
            raise InputError(f"{lister} names {filename}, which is missing. Copy it in.")
        return path

    def _download_patiently(self, filename: str) -> Path | None:
        deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.5
        while True:
            try:
                return self._download(filename)
            except Exception as error:  # each version of the client has its own HTTP library
                if not _may_pass(error):
                    at = "" if self._revision == "main" else f" at revision {self._revision}"
                    raise InputError(
                        f"it is no folder, and the hub has no {filename} for it{at} "
                        f"({first_line(error.__cause__ or error)}). Check the name and the "
                        "network, and run `hf auth login` if the model is gated."
                    ) from None
                if time.monotonic() + pause > deadline:
                    raise HubDownError(
                        f"it is no folder, and the hub did not deliver {filename} after several "
                        f"tries ({first_line(error.__cause__ or error)}). Try again later, or set "
                        "HF_HUB_OFFLINE=1 if the whole model is in the cache."
                    ) from None
            time.sleep(pause)
            pause *= 2

    def _download(self, filename: str) -> Path | None:
        revision = self._snapshot.name if self._snapshot else self._revision
        cached = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=revision)
        is_known_absent = cached is huggingface_hub._CACHED_NO_EXIST
        if is_known_absent and self._snapshot:
            return None
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, filename, revision=revision))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except huggingface_hub.errors.LocalEntryNotFoundError as error:
            # A mirror may answer with a bare 404, which the client does not recognise. In offline
            # mode, the user vouches that the cache has the whole model.
            is_absent = is_known_absent or _read_status(error) == 404
            if filename != self._first and (is_absent or huggingface_hub.constants.HF_HUB_OFFLINE):
                return None
            raise
        self._snapshot = path.parents[filename.count("/")]
        return path

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise InputError(f"{filename} is not a JSON object: {error}. Correct it.") from None


def _read_status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the client, if the server has answered."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _may_pass(error: BaseException) -> bool:
    """Whether it is a fault of the network or the server, and not an answer."""
    if isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if huggingface_hub.constants.HF_HUB_OFFLINE or isinstance(error, ValueError):
        return False
    if status := _read_status(error):
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        raise error  # of the cache's disk
    return True
