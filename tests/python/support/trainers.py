"""A `Trainer` with the settings of a `Project`'s recipe, made from objects."""

import rollmesh
from projects import PROMPTS

ROWS = [{"prompt": prompt} for prompt in PROMPTS]
SETTINGS = {
    "steps": 1,
    "batch": {"rows": 4, "samples": 4},
    "sampling": {"max_new_tokens": 12},
    "dtype": "float32",
    "device": "cpu",
}


def make_trainer(project, output="run", **keywords):
    # A nested function is pickled by value, so its process need not import this module.
    def score(completion_ids):
        return [sum(ids) % 7 for ids in completion_ids]

    defaults = {"train_data": ROWS, "reward": score, "output": output and project.path / output}
    return rollmesh.Trainer(project.path / "model", **(SETTINGS | defaults | keywords))


def read_results(folder):
    """Returns the bytes of a run's samples and of its final weights."""
    return [(folder / name).read_bytes() for name in ("samples.jsonl", "model/model.safetensors")]
