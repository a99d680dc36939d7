"""Uploads a model's folder to the Hugging Face Hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import huggingface_hub.errors

from rollmesh.errors import InputError, first_line, print_stderr
from rollmesh.models.model_files import ADAPTER_CONFIG, ADAPTER_STEM

# Loaders might prefer these files of an earlier upload to the new weights.
_STALE_FILES = [
    "config.json", "model.safetensors", "model.safetensors.index.json",
    "model-?????-of-?????.safetensors", ADAPTER_CONFIG, f"{ADAPTER_STEM}.safetensors",
]  # fmt: skip


def open_repo(
    repo: str, *, private: bool | None, token: str | None = None
) -> tuple[str, list[str]]:
    """Creates the repository if needed. Returns its full name, and the files that it holds.

    A repository that exists keeps its visibility, so a public one is refused if `private` is set.
    With None, a new repository is private, and one that exists may be either.
    """
    api = huggingface_hub.HfApi(token=token)
    with _explaining_errors(repo):
        name = api.create_repo(repo, private=private is not False, exist_ok=True).repo_id
        info = api.model_info(name)
    if private and not info.private:
        raise InputError(
            f"{name} on the hub is public, but the upload is private. Choose another name, or ask "
            "for a public upload."
        )
    names = (each.rfilename for each in info.siblings or ())
    return name, [each for each in names if each != ".gitattributes"]


def push_folder(
    folder: Path,
    repo: str,
    *,
    private: bool | None,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
    keeps_base: bool = False,
) -> str:
    """Uploads the folder to the branch `revision`, and returns the repository's URL. The model
    replaces any that the branch holds, but with `keeps_base` an adapter replaces no whole model."""
    name, held = open_repo(repo, private=private, token=token)
    if keeps_base and not revision and "config.json" in held and (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{name} on the hub holds a whole model, which the adapter would replace. Choose "
            "another name."
        )
    api = huggingface_hub.HfApi(token=token)
    with _explaining_errors(name):
        if revision and not revision.startswith("refs/"):
            api.create_branch(name, branch=revision, exist_ok=True)
        api.upload_folder(
            repo_id=name,
            folder_path=folder,
            revision=revision,
            commit_message=message or "Upload with Rollmesh",
            delete_patterns=_STALE_FILES if any(folder.glob("*.safetensors")) else None,
        )
        if private is False and api.model_info(name).private:
            print_stderr(f"warning: {name} was private before, and stays so until you publish it.")
    return f"{api.endpoint}/{name}"


@contextlib.contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except huggingface_hub.errors.HFValidationError as error:
        raise InputError(f"{first_line(error)}. Give a name such as team/model.") from None
    except huggingface_hub.errors.HfHubHTTPError as error:
        status = error.response.status_code
        fault = f"the hub answered {status} for {repo} ({error.server_message or 'no reason'})."
        if status >= 500 or status in (408, 429):
            raise ConnectionError(f"{fault} Try again later.") from None
        raise InputError(
            f"{fault} Check the name, and run `hf auth login` with a token that may write there."
        ) from None
    except Exception as error:  # the exception types depend on huggingface_hub's version
        raise ConnectionError(
            f"the upload to {repo} failed ({first_line(error)}). Check the network, and try again."
        ) from None
