"""Plans PPO for clusters of H100s, and prints the simulated gain over the usual layout."""

import json
import tempfile
from pathlib import Path

from compare import print_table
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.trainer.dry_run import plan_from_sizes

# Each entry has a Llama 3 model's dimensions, and the node counts to plan for.
MODELS = {
    "8B": (
        {
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
        },
        (1, 2, 8, 32, 128),
    ),
    "70B": (
        {
            "num_hidden_layers": 80,
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_attention_heads": 64,
        },
        (8, 32, 128, 1024),
    ),
}
COMMON = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
ROWS_PER_GPU = 8


def write_recipe(folder: Path, sizes: dict[str, int], gpus: int) -> Path:
    judge = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "reward"}}
    for name, own in (("policy", {}), ("judge", judge)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(COMMON | sizes | own))
    recipe = {
        "model": "policy",
        "algorithm": "ppo",
        "reward": {"model": "judge"},
        "batch": {"rows": ROWS_PER_GPU * gpus, "samples": 1},
        "sampling": {"max_new_tokens": 2048},
        "plan": {"prompt_tokens": 1024, "completion_tokens": 1024},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def main() -> None:
    lines = []
    for name, (sizes, counts) in MODELS.items():
        for nodes in counts:
            cluster = ClusterSpec(f"{nodes}x8xH100")
            with tempfile.TemporaryDirectory() as folder:
                recipe = load_recipe(write_recipe(Path(folder), sizes, cluster.size), to_plan=True)
                planner = plan_from_sizes(recipe, cluster).planner
            step = planner.forecast.timeline.step_seconds
            bound = planner.forecast.lower_bound_seconds
            others = (core.time_one_layout(planner.problem, tp) for tp in (cluster.node_size, 0))
            gains = " | ".join(
                f"{other / step - 1:+.0%}" if other else "does not fit" for other in others
            )
            lines.append(
                f"{name} | {cluster.size:,} | {step:.1f} | {bound:.1f} | {gains} "
                f"| {planner.search_seconds:.1f}"
            )
    print_table(
        "Model | GPUs | Step, s | Lower bound | Over the usual layout | Over the best single "
        "layout | Search, s",
        lines,
    )


if __name__ == "__main__":
    main()
