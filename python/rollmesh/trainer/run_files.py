"""The names of the files and folders that a run writes in its `output` folder."""

MANIFEST = "rollmesh.json"
RECIPE = "recipe.yaml"
PLAN = "plan.json"
SAMPLES = "samples.jsonl"
METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"
REFERENCE = "reference.jsonl"  # the starting model's log-probabilities, for DPO
TRACE = "trace.json"
REPORT = "report.html"

MODEL = "model"
ADAPTER = "adapter"
CHECKPOINTS = "checkpoints"
WORKER_LOGS = "logs"

# Each line of these logs starts with its step.
STEP_LOGS = (SAMPLES, METRICS, EVALUATIONS)
# The top-level files that the manifest lists.
LISTED = (*STEP_LOGS, REFERENCE, RECIPE, PLAN, TRACE)
