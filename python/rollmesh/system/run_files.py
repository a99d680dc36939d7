"""The names of the files and folders that a run writes in its `output` folder."""

from pathlib import Path

MANIFEST = "rollmesh.json"
RECIPE = "recipe.yaml"
PLAN = "plan.json"
SAMPLES = "samples.jsonl"
METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
REFERENCE = "reference.jsonl"  # the reference model's log-probabilities, for DPO
TRACE = "trace.json"
REPORT = "report.html"

MODEL = "model"
ADAPTER = "adapter"
CHECKPOINTS = "checkpoints"
ANY_CHECKPOINT = f"{CHECKPOINTS}/step-{'[0-9]' * 8}"  # a glob pattern
CHECKPOINT_STATE = "state.json"
WORKER_LOGS = "logs"

# Each line of these logs starts with its step.
STEP_LOGS = (SAMPLES, METRICS, EVALUATIONS, EVAL_SAMPLES)
# The top-level files that the manifest lists.
LISTED = (*STEP_LOGS, REFERENCE, RECIPE, PLAN, TRACE)


def name_checkpoint(step: int) -> str:
    """Returns the path of a step's checkpoint within its run."""
    return f"{CHECKPOINTS}/step-{step:08}"


def read_step(checkpoint: Path) -> int | None:
    """Returns the step in a checkpoint's path, or None for any other path."""
    return int(checkpoint.name[-8:]) if checkpoint.match(ANY_CHECKPOINT) else None


def list_checkpoints(run: Path) -> list[Path]:
    """Returns the run's checkpoint folders, oldest first."""
    return sorted(path.parent for path in run.glob(f"{ANY_CHECKPOINT}/{CHECKPOINT_STATE}"))
