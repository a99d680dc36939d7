"""Records and compares what a run reads besides its recipe: models, data, the date and user
code."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rollmesh.config.objects import describe
from rollmesh.config.recipe import Recipe
from rollmesh.models.tensor_files import checksum_on_workers
from rollmesh.planning.job import Job
from rollmesh.system import files
from rollmesh.trainer.algorithms.base import Algorithm
from rollmesh.user_code.callables import fingerprint, list_callables


class ModelInput(BaseModel):
    name: str
    # The checksums of a local model's files; a hub model has a commit instead.
    files: dict[str, str]


class RunInputs(BaseModel):
    """The inputs that must not change when a run resumes. A run of format 1 has only `started` and
    `dtype`."""

    started: datetime.datetime  # the date that chat templates see
    dtype: str
    model_impl: Literal["native", "transformers"] = "native"
    models: list[ModelInput] = []  # the policy, the reward models, and any teacher and reference
    commits: dict[str, str] = {}  # each hub model's commit, which a resumed run reads again
    chat_template: str | None = None  # the template's checksum
    data: dict[str, str] = {}  # the digests of `train` and `eval`
    sequence_limit: int | None = None  # decides LongRoPE's frequencies


class CodeVersion(BaseModel):
    from_step: int
    files: list[tuple[str, str]]  # the name and the checksum of each source file or callable


def read_model(job: Job, name: str) -> ModelInput:
    paths = job.list_local_files(name)
    checksum_on_workers(job.pool, paths.values())
    return ModelInput(name=name, files={key: files.checksum(path) for key, path in paths.items()})


def read_inputs(algorithm: Algorithm[Any]) -> RunInputs:
    job, recipe = algorithm.job, algorithm.recipe
    rewards = [each.model for each in recipe.reward if each.model and recipe.is_online]
    names = [recipe.model, *rewards, *recipe.other_models.values()]
    template = job.tokenizer.template.source
    return RunInputs(
        started=job.started,
        dtype=job.dtype,
        model_impl=job.pretrained.model_impl,
        models=[read_model(job, name) for name in names],
        commits=job.list_commits(),
        chat_template=files.Hash(str(template).encode()).hexdigest(),
        data={key: data.content_digest for key, data in algorithm.data.items()},
        sequence_limit=job.sequence_limit,
    )


def compare_models(before: ModelInput, now: ModelInput) -> Iterator[str]:
    changed = [
        name for name in before.files | now.files if before.files.get(name) != now.files.get(name)
    ]
    if changed:
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        yield f"the files of model {now.name} have changed ({', '.join(changed[:3])}{more})"


def compare_inputs(before: RunInputs, now: RunInputs, recipe: Recipe) -> list[str]:
    """Returns a clause for an error message about each input that has changed."""
    changes = [
        change
        for pair in zip(before.models, now.models, strict=False)
        for change in compare_models(*pair)
    ]
    if not changes and before.chat_template not in (None, now.chat_template):
        changes.append(f"the chat template of {recipe.chat_template or recipe.model} has changed")
    return changes + [
        f"the rows of `data.{key}` have changed ({', '.join(map(str, getattr(recipe.data, key)))})"
        for key, digest in now.data.items()
        if before.data.get(key, digest) != digest
    ]


def read_code(algorithm: Algorithm[Any], from_step: int) -> CodeVersion:
    """Returns the checksums of the user's source files and callables, in use from `from_step` on.

    Files are recorded by name and not by path, since the project's folder may move.
    """
    paths: set[Path] = set(algorithm.source_files())
    found = sorted((path.name, files.checksum(path)) for path in paths if path.is_file())
    found += [(describe(each), fingerprint(each)) for each in list_callables(algorithm.recipe)]
    return CodeVersion(from_step=from_step, files=found)


def list_edited(versions: list[CodeVersion], now: CodeVersion) -> list[str]:
    """Returns the names of the code that differs from the latest recorded version, if there is
    one."""
    return sorted({name for last in versions[-1:] for name, _ in set(last.files) ^ set(now.files)})


def add_version(versions: list[CodeVersion], now: CodeVersion) -> list[CodeVersion]:
    """Returns the versions with `now` added, and without those whose steps the resumed run will
    repeat."""
    kept = [version for version in versions if version.from_step < now.from_step]
    return kept if kept and kept[-1].files == now.files else [*kept, now]
