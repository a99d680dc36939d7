"""What a run has measured about itself. plan.json stores it, and later forecasts start from it."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from rollmesh.config.placement import PlacementConfig
from rollmesh.errors import InputError
from rollmesh.system import run_files

_Amount = Annotated[float, Field(ge=0, le=2**60)]
_Positive = Annotated[float, Field(gt=0, le=2**60)]
_Count = Annotated[int, Field(ge=1, le=2**31)]


class StepWork(BaseModel):
    """The work of a step. The lengths are means, in tokens."""

    model_config = ConfigDict(frozen=True)

    rows: _Count
    samples: _Count
    prompt_tokens: _Positive
    completion_tokens: _Positive
    completion_stddev: _Amount | None = None
    # Resampling raises this above 1, and an epoch's short last batch lowers it.
    batches: _Positive = 1

    @property
    def all_samples(self) -> float:
        return self.rows * self.samples * self.batches

    @property
    def tokens(self) -> float:
        """A row's prompt counts once."""
        return self.rows * self.batches * self.prompt_tokens + (
            self.all_samples * self.completion_tokens
        )


class Measurements(BaseModel):
    model_config = ConfigDict(frozen=True)

    step: _Count  # the last step that was measured
    seconds: _Amount  # the run's time up to then, over all its starts
    work: StepWork  # of a usual step
    # The part of such a step that the models' calls do not explain: rewards, tools, agents, logs.
    waiting_seconds: _Amount
    write_bytes_per_second: _Positive | None = None

    # The remaining times hold only for the same models on the same workers, which `setup` names.
    setup: str
    placement: PlacementConfig
    compute_seconds: _Positive  # the rest of a usual step
    generate_seconds: _Amount
    start_seconds: _Amount  # until the models were loaded
    warmup_seconds: _Amount  # what the first step took beyond a usual one
    evaluation_seconds_per_sample: _Amount | None = None
    checkpoint_seconds: _Amount | None = None
    finish_seconds: _Amount | None = None  # to write the model and the report


def find_measurements(run: Path) -> Measurements | None:
    """Returns None if the run's plan.json has none, or cannot be read."""
    with contextlib.suppress(KeyError, OSError, RecursionError, TypeError, ValueError):
        plan = json.loads((run / run_files.PLAN).read_bytes())
        return Measurements.model_validate(plan["measured"])
    return None


def read_other_run(run: Path) -> Measurements:
    """Returns the measurements of a run, for another run to start from."""
    if not (found := find_measurements(run)):
        raise InputError(
            f"`plan.from_run` is {run}, which has no {run_files.PLAN} with measurements. Name the "
            "`output` of a run that has taken three steps or saved a checkpoint, or remove the key."
        )
    return found.model_copy(update={"seconds": 0})
