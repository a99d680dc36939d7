"""Finds a model's files in a local folder, or downloads them from the Hugging Face Hub."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors

from rollmesh.errors import InputError, first_line

# The files other than weights that transformers may read from a model's folder.
SMALL_FILES = (
    "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja", "vocab.json", "merges.txt", "vocab.txt",
    "tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "sentencepiece.model",
    "sentencepiece.bpe.model", "bpe.codes", "dict.txt",
)  # fmt: skip
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
# The further files of a multimodal model, from which transformers builds its processor.
PROCESSOR_FILES = (
    PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG, "video_preprocessor_config.json",
    "chat_template.json",
)  # fmt: skip
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_STEM = "adapter_model"
_WEIGHTS = "model.safetensors"
_INDEX_ENDING = ".safetensors.index.json"
_INDEX = f"model{_INDEX_ENDING}"
# How long a download is retried. Time spent in huggingface_hub's own retries counts too.
_RETRY_SECONDS = 10


class HubDownError(InputError):
    """The hub did not answer, so it is unknown whether the file exists. Do not assume it absent."""


def needs_trust(filename: str = "config.json") -> InputError:
    return InputError(
        f"{filename}: `auto_map` names Python code in the model's files. If you trust that code, "
        "set `trust_remote_code: true`, or pass --trust-remote-code to a server."
    )


def locate(name: str) -> str:
    """Turns a model name from the command line into an absolute path, if it is a local one.

    `ModelFiles` takes any name that is not an absolute path for a hub name.
    """
    path = Path(name).expanduser()
    if not path.exists() and ":" not in name and (name.count("/") > 1 or name[0] in "./~"):
        raise InputError(f"there is no folder {path.absolute()}. Correct the path.")
    return str(path.absolute()) if path.exists() else name


class ModelFiles:
    """The files of one model or adapter. `name` is an absolute path or a hub name.

    `revision` is resolved to a commit at the first download, and all later files come from that
    commit.
    """

    def __init__(
        self, name: str, kind: str = "model", first: str = "config.json", revision: str = "main"
    ) -> None:
        """`kind` ("model" or "adapter") goes before `name` in error messages.

        `first` names the file that must exist, such as config.json or adapter_config.json. `commit`
        and `folder` download it first, to resolve `revision` and to detect a wrong name.
        """
        self.name, self._kind, self._first = name, kind, first
        self._is_local = Path(name).is_absolute()
        self._revision = revision
        self._snapshot: Path | None = None  # the commit's folder in the hub's cache
        self._found: dict[str, Path | None] = {}

    @property
    def commit(self) -> str | None:
        """The hub commit that the files come from, or None for a local folder."""
        if not self._is_local and not self._snapshot:
            self.find(self._first)
        return self._snapshot.name if self._snapshot else None

    def folder(self) -> str:
        """Returns a local folder with the config and the tokenizer, to pass to transformers.

        Given a hub name instead, transformers would treat a failed download as a file that does not
        exist.
        """
        if self._is_local:
            return self.name
        for filename in (self._first, *SMALL_FILES):
            self.find(filename)
        if not self._snapshot:
            raise InputError(f"there is no {self._first}. Give a model's folder or hub name.")
        self.processor_files()
        return str(self._snapshot)

    def processor_files(self) -> list[Path]:
        """Returns those of `PROCESSOR_FILES` that a multimodal model has, downloading as needed."""
        if not (self.read_json("config.json") or {}).get("text_config"):
            return []
        return [path for name in PROCESSOR_FILES if (path := self.find(name))]

    def code_files(self) -> dict[str, Path]:
        """Returns the Python files that the configs' `auto_map` names, and those that they import,
        by their names in the model's folder. It downloads them as needed, and runs none."""
        waiting = []
        for config in ("config.json", "tokenizer_config.json"):
            auto_map = (self.read_json(config) or {}).get("auto_map") or {}
            references = re.findall(r'"([\w-]+(?:/[\w-]+)*)\.\w+"', json.dumps(auto_map))
            # A name with "--" is in another repository.
            waiting += [f"{each}.py" for each in references if "--" not in each]
        found: dict[str, Path] = {}
        while waiting:
            if (name := waiting.pop()) not in found and (path := self.find(name)):
                found[name] = path
                waiting += [str(Path(name).parent / each) for each in _list_imported_files(path)]
        return found

    def local_files(self) -> dict[str, Path]:
        """Returns a local model's config, tokenizer and weight files, by their names in its folder.

        A hub model has none, because its commit identifies it.
        """
        if not self._is_local:
            return {}
        paths = [path for name in (self._first, *SMALL_FILES) if (path := self.find(name))]
        with contextlib.suppress(InputError):  # loading the weights will report the error
            paths += [*self.processor_files(), *self.code_files().values(), *self.weight_files()]
        return {str(path.relative_to(self.name)): path for path in paths}

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files that transformers would load, downloading as needed."""
        if self._first == ADAPTER_CONFIG:
            if path := self.find(f"{ADAPTER_STEM}.safetensors"):
                return [path]
            raise InputError(
                f"there is no {ADAPTER_STEM}.safetensors. Pickled weights are not read."
            )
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
        """Puts the model's name in front of any `InputError` raised inside the block."""
        try:
            yield
        except InputError as error:
            kind = HubDownError if isinstance(error, HubDownError) else InputError
            raise kind(f"{self._kind} {self.name}: {error}") from None

    def find(self, filename: str) -> Path | None:
        """Returns a file's local path, or None if the model certainly has no such file."""
        if self._is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if filename not in self._found:
            self._found[filename] = self._download_with_retries(filename)
        return self._found[filename]

    def _find_listed(self, filename: str, listed_in: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise InputError(
                f"{listed_in} names {filename}, outside the model's folder. Correct it."
            )
        if not (path := self.find(filename)):
            raise InputError(f"{listed_in} names {filename}, which is missing. Copy it in.")
        return path

    def _download_with_retries(self, filename: str) -> Path | None:
        deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.5
        while True:
            try:
                return self._download(filename)
            except Exception as error:  # the exception types depend on huggingface_hub's version
                if not _is_transient(error):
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
            # A mirror may answer with a bare 404, which huggingface_hub does not recognise as a
            # missing file. In offline mode, the cache is trusted to hold the whole model.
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


def _list_imported_files(code: Path) -> list[str]:
    """Returns the files that a Python file imports from its own folder or from one below."""
    from transformers.dynamic_module_utils import get_relative_imports

    try:
        modules = get_relative_imports(code)
    except UnicodeDecodeError:  # transformers cannot load such code
        return []
    below = (each for each in modules if re.fullmatch(r"\w+(\.\w+)*", each))
    return [f"{each.replace('.', '/')}.py" for each in below]


def _read_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind a huggingface_hub error, or None if there was no response."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _is_transient(error: BaseException) -> bool:
    """Returns whether a download failed for a network or server fault, so a retry may work."""
    if isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if huggingface_hub.constants.HF_HUB_OFFLINE or isinstance(error, ValueError):
        return False
    if status := _read_status(error):
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        raise error  # a local disk error while writing the cache
    return True
