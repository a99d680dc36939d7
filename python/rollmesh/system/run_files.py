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
CHECKPOINT_STATE = "state.json"
WORKER_LOGS = "logs"

# Each line of these logs starts with its step.
STEP_LOGS = (SAMPLES, METRICS, EVALUATIONS, EVAL_SAMPLES)
# The top-level files that the manifest lists.
LISTED = (*STEP_LOGS, REFERENCE, RECIPE, PLAN, TRACE)


def list_checkpoints(run: Path) -> list[Path]:
    """Returns the run's checkpoint folders, oldest first."""
    states = (run / CHECKPOINTS).glob(f"step-{'[0-9]' * 8}/{CHECKPOINT_STATE}")
    return sorted(path.parent for path in states)
