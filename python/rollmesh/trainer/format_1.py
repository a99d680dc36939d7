"""Opens a run folder of format 1, which has no manifest and no record of its inputs."""

import contextlib
import datetime
import json
import math
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError
from rollmesh.models.model_files import SMALL_FILES
from rollmesh.models.tensor_files import open_tensors
from rollmesh.planning.job import Job
from rollmesh.system import files, run_files
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.run_inputs import RunInputs

_ADAPTER = "adapter_model.safetensors"
_SAVED = re.compile(
    r"(critic/)?((model|optimizer)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|state\.json"
    rf"|adapter_config\.json|{'|'.join(map(re.escape, (_ADAPTER, *SMALL_FILES)))})"
)
_LEFTOVER = re.compile(r"\.(model|adapter|step-\d{8})\.(partial|removed)")
# A model's small files were written right after its weights. A file that is newer by more than this
# has been edited by the user.
_SAVING_SECONDS = 600


class Format1Run(NamedTuple):
    recipe: Recipe
    inputs: RunInputs
    workers: int
    placement: PlacementConfig | None


def read_run(folder: Path) -> Format1Run | None:
    """Returns None unless the folder's plan.json and recipe.yaml are those of a format 1 run."""
    try:
        plan = json.loads((folder / run_files.PLAN).read_bytes())
        if plan["format_version"] != 1:
            return None
        recipe = Recipe.model_validate(yaml.safe_load((folder / run_files.RECIPE).read_bytes()))
        # Format 1 did not store the date that chat templates saw. It rewrote plan.json at each
        # start, and refused a start whose date changed the prompts. So the modification time of
        # plan.json renders the same prompts as the first start did.
        started = datetime.datetime.fromtimestamp((folder / run_files.PLAN).stat().st_mtime)
        inputs = RunInputs(started=started, dtype=plan["dtype"])
        placement = None
        with contextlib.suppress(ValueError):
            placement = PlacementConfig.model_validate(plan["placement"])
        return Format1Run(recipe, inputs, plan["workers"], placement)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    except yaml.YAMLError:
        return None


def adopt_files(owned: OwnedFiles, recipe: Recipe) -> None:
    """Adds the files that a format 1 run wrote to the manifest. They are recognised by their
    names."""
    folder = owned.folder
    saved = run_files.list_checkpoints(folder)
    stored = (folder / run_files.RECIPE).read_bytes()
    dumped = yaml.safe_dump(yaml.safe_load(stored), sort_keys=False, allow_unicode=True)
    is_users = {
        run_files.RECIPE: stored != dumped.encode(),
        run_files.EVALUATIONS: not recipe.data.eval,
        run_files.EVAL_SAMPLES: True,
        run_files.REFERENCE: recipe.algorithm != "dpo",
        run_files.TRACE: not recipe.trace,
    }
    for name in run_files.LISTED:
        if not is_users.get(name):
            owned.adopt(name)
    for log in folder.glob("logs/worker-*.log"):
        owned.adopt(f"logs/{log.name}", grows=True)
    # A format 1 run wrote model/ and adapter/ only after its last checkpoint.
    results = [folder / "model", *[folder / "adapter"] * bool(recipe.lora)] if saved else []
    for path in (*saved, *results):
        for name in filter(_SAVED.fullmatch, files.list_files(path)):
            if path.name != "model" or not _is_edited(path, name, saved[-1], recipe):
                owned.adopt(str((path / name).relative_to(folder)))


def _is_edited(model: Path, name: str, checkpoint: Path, recipe: Recipe) -> bool:
    """Whether the user has edited a small file of model/. It is compared with the checkpoint's copy
    if there is one, and judged by its age otherwise."""
    if not (model / name).is_file() or name not in SMALL_FILES:
        return False
    if not recipe.lora and (name != "config.json" or recipe.save_dtype == "float32"):
        copy = checkpoint / name
        return not copy.is_file() or files.checksum(copy) != files.checksum(model / name)
    weights = [path.stat().st_mtime for path in model.glob("model*.safetensors") if path.exists()]
    return (model / name).stat().st_mtime > max(weights, default=math.inf) + _SAVING_SECONDS


def remove_leftovers(folder: Path) -> None:
    for path in (*folder.glob(".*"), *folder.glob(f"{run_files.CHECKPOINTS}/.*")):
        if _LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def has_same_files(recipe: Recipe, checkpoint: Path) -> bool:
    """Whether the training files and a local model's small files all predate the checkpoint."""
    saved = (checkpoint / "state.json").stat().st_mtime
    tokenizer = filter(Path.exists, (Path(recipe.model, name) for name in SMALL_FILES))
    return all(
        path.is_file() and path.stat().st_mtime <= saved
        for path in (*(Path(str(name)) for name in recipe.data.train), *tokenizer)
    )


def check_base(job: Job, folder: Path, *, scalar_head: bool) -> None:
    """Refuses a changed base model. A finished LoRA run's model/ is its base merged with its
    adapter/, so merging again must give the same weights."""
    merged, adapter = list(folder.glob("model/model*.safetensors")), folder / "adapter" / _ADAPTER
    if not merged or not adapter.is_file():
        return
    with job.pretrained.open_weights(scalar_head=scalar_head) as base:
        adapters, saved = open_tensors([adapter]), open_tensors(merged)
        again = core.merge_adapters(job.describe(scalar_head=scalar_head), base, adapters)
        for name in saved.shapes.keys() & again.shapes.keys():
            old, new = saved.read(name), again.read(name).float()
            rounding = 8 * torch.finfo(old.dtype).eps * float(new.abs().max())
            if old.shape != new.shape or (old.float() - new).abs().max() > rounding:
                raise InputError(
                    f"{folder} holds a run to resume, but its model/ is not its adapter/ merged "
                    f"into model {job.settings.model} ({name} differs). Put the earlier weights "
                    "back, or choose another `output`."
                )
