"""Runs a job, and restarts it on new workers from the last checkpoint if a worker is lost."""

import time
from collections.abc import Sequence
from typing import Any

from rollmesh.config.recipe import Recipe
from rollmesh.distributed.launch import open_workers
from rollmesh.distributed.launch_env import LaunchEnv
from rollmesh.errors import LostWorkerError, WorkerError
from rollmesh.system import streams
from rollmesh.system.progress import Progress
from rollmesh.system.run_files import list_checkpoints
from rollmesh.trainer.callbacks import Callback


def run_with_restarts(
    recipe: Recipe, launch_env: LaunchEnv | None, callbacks: Sequence[Callback], *, trains: bool
) -> dict[str, Any]:
    with streams.surviving_stderr():
        return _run_until_done(recipe, launch_env, callbacks, trains=trains)


def _run_until_done(
    recipe: Recipe, launch_env: LaunchEnv | None, callbacks: Sequence[Callback], *, trains: bool
) -> dict[str, Any]:
    """Runs the job, and restarts it whenever a worker is lost, within `cluster.restarts`.

    A restart replaces all workers, since the survivors' weights are past the checkpoint, and a
    worker that waits in a collective cannot be interrupted. Under torchrun or srun, restarting is
    left to that launcher.
    """
    allowed = 0 if launch_env else recipe.cluster.restarts
    restarts, restarted_from = 0, None
    while True:
        try:
            return _run_once(recipe, launch_env, callbacks, trains=trains, is_restart=restarts > 0)
        except LostWorkerError as error:
            if not allowed:
                raise
            newest = max(list_checkpoints(recipe.output), default=None)
            restarts = 1 + (restarts if newest == restarted_from else 0)
            restarted_from = newest
            if restarts > allowed:
                raise WorkerError(
                    f"{error} Workers have been lost {restarts} times with no checkpoint in "
                    f"between, and `cluster.restarts` is {allowed}. Mend the cause, or lower "
                    "`checkpoint.every`, and run the command again."
                ) from None
            Progress().warn(f"{error} Starting new workers (try {restarts} of {allowed}).")


def _run_once(
    recipe: Recipe,
    launch_env: LaunchEnv | None,
    callbacks: Sequence[Callback],
    *,
    trains: bool,
    is_restart: bool,
) -> dict[str, Any]:
    started = time.monotonic()
    with open_workers(recipe, launch_env) as workers:
        # These imports come after the workers have started, so that those need not wait for
        # transformers to load.
        from rollmesh.trainer.evaluation import run_evaluation
        from rollmesh.trainer.training_loop import run_training

        if trains:
            return run_training(recipe, workers, callbacks, is_restart=is_restart, started=started)
        return run_evaluation(recipe, workers)
