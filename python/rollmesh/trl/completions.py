"""Implements TRL's `log_completions`. Every sample is in the run's samples.jsonl in any case."""

import textwrap
from collections.abc import Sequence

from rollmesh.system.progress import Progress
from rollmesh.trainer.sample_tables import LoggedSample, list_episodes, to_cells
from rollmesh.trl.configs import OnlineConfig


def log_completions(args: OnlineConfig, step: int, samples: Sequence[LoggedSample]) -> None:
    """Prints a step's samples, and sends them to Weights & Biases if the run reports there."""
    episodes = list_episodes(samples)
    rows = [
        to_cells(each) for each in episodes if not (args.log_unique_prompts and each[0]["sample"])
    ]
    for row in rows[: args.num_completions_to_print]:
        cells = "\n".join(f"{name}: {value}" for name, value in row.items())
        Progress().say(f"a sample of step {step}\n{textwrap.indent(cells, '    ')}")
    if "wandb" in (args.report_to or ()):
        import wandb

        columns = list(dict.fromkeys(name for row in rows for name in row))
        table = wandb.Table([*columns], [[row.get(name) for name in columns] for row in rows])
        wandb.log({"completions": table, "train/global_step": step})
