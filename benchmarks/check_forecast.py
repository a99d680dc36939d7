"""Runs varied recipes, and compares each run's forecasts with its real time. With --placements, it
compares the placement that the planner chooses for two workers with the alternatives instead."""

import argparse
import contextlib
import io
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import rollmesh
from check_planner import PLANS
from compare import print_table
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.dry_run import run_plan

HERE = Path(__file__).resolve().parent
TASKS = HERE / "forecast_tasks.py"
# A random model writes one of these after about 32 tokens, so the lengths vary as real ones do.
STOPS = list("!#$%&*+;")
ONLINE = {
    "data": {"train": "prompts.jsonl"},
    "reward": f"{TASKS}:varied",
    "batch": {"rows": 8, "samples": 8},
    "sampling": {"max_new_tokens": 96, "stop": STOPS},
    "steps": 16,
}
OFFLINE = {"batch": {"rows": 8}, "steps": 30}
LORA = {"lora": {"rank": 8}}
# A random model calls a tool only if this format makes it.
CALL = r'<tool_call>\n\{"name": "look", "arguments": \{"word": "[a-d]{2,9}"\}\}\n</tool_call>'
RECIPES: dict[str, dict[str, Any]] = {
    "grpo": ONLINE,
    "ppo": ONLINE | {"algorithm": "ppo", "loss": {"kl": 0.01}, "steps": 10},
    "dpo": OFFLINE | {"algorithm": "dpo", "data": {"train": "pairs.jsonl"}, "steps": 20},
    "sft": OFFLINE | {"algorithm": "sft", "data": {"train": "texts.jsonl", "eval": "few.jsonl"}},
    "lora": ONLINE | LORA,
    "int8": ONLINE | LORA | {"quantization": "int8"},
    "slow-reward": ONLINE | {"reward": f"{TASKS}:slow", "steps": 12},
    "tools": ONLINE
    | {
        "tools": f"{TASKS}:look",
        "batch": {"rows": 2, "samples": 4},
        "sampling": {"max_new_tokens": 256, "max_turns": 2, "regex": CALL},
        "steps": 8,
    },
    "agent": ONLINE
    | {
        "agent": {"function": f"{TASKS}:agent", "max_context": 512},
        "reward": None,
        "batch": {"rows": 2, "samples": 4},
        "steps": 12,
    },
    "resampling": ONLINE
    | {"reward": f"{TASKS}:rare", "batch": {"rows": 8, "samples": 8, "resample": 2}, "steps": 12},
    "evaluation": ONLINE
    | {
        "data": {"train": "prompts.jsonl", "eval": "held_out.jsonl"},
        "eval": {"every": 4, "at_ends": False},
        "steps": 12,
    },
    "checkpoints": ONLINE | {"checkpoint": {"every": 4}},
    "two-workers": ONLINE | {"workers": 2},
    "stale": ONLINE
    | {
        "max_staleness": 1,
        "steps": 12,
        "placement": {"train": {"workers": [0]}, "generate": {"workers": [1]}},
    },
}
# The rest have the calls of one of these, or a placement of their own.
PLACED = ("grpo", "ppo", "dpo", "sft", "lora", "int8", "slow-reward", "resampling")


def write_model(folder: Path) -> None:
    """Writes a random Llama with 4.8 million weights, whose tokens are bytes."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {each: index for index, each in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", bos_token="<|im_start|>"
    )
    tokenizer.chat_template = (HERE.parent / "examples/agent/template.jinja").read_text()
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_rows(folder: Path) -> None:
    rng = random.Random(0)
    files = {
        "prompts": (512, ["prompt"]),
        "held_out": (12, ["prompt"]),
        "texts": (512, ["prompt", "completion"]),
        "few": (48, ["prompt", "completion"]),
        "pairs": (512, ["prompt", "chosen", "rejected"]),
    }
    for name, (count, columns) in files.items():
        rows = (
            {key: "".join(rng.choices("abcdefgh ", k=rng.randrange(16, 112))) for key in columns}
            for _ in range(count)
        )
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_recipe(folder: Path, name: str, scale: int = 1) -> Path:
    # With one seed for all, the first steps of every recipe would have the same luck.
    seed = list(RECIPES).index(name)
    common: dict[str, Any] = {"model": "model", "device": "cpu", "dtype": "float32", "seed": seed}
    settings = {key: value for key, value in (common | RECIPES[name]).items() if value is not None}
    settings["batch"] = settings["batch"] | {"rows": scale * settings["batch"]["rows"]}
    (folder / f"{name}.yaml").write_text(json.dumps(settings))
    return folder / f"{name}.yaml"


class Forecasts(rollmesh.Callback):
    """Notes the forecast of the whole run's time, before the first step and after each."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.totals: list[float] = []

    def on_train_begin(self, state: rollmesh.RunState) -> None:
        self.totals.append(time.monotonic() - self.started + state.seconds_left)

    def on_step_end(self, state: rollmesh.RunState, *_: object) -> None:
        self.on_train_begin(state)


def train(recipe: Path, *overrides: str) -> tuple[float, list[float], list[dict[str, Any]]]:
    """Returns the run's real time, its forecasts and its metrics."""
    with tempfile.TemporaryDirectory() as output:
        forecasts = Forecasts()
        trainer = rollmesh.Trainer.from_recipe(
            recipe, [f"output={output}", *overrides], callbacks=forecasts
        )
        trainer.train()
        return time.monotonic() - forecasts.started, forecasts.totals, trainer.history


def check_total(recipe: Path, *, samples: bool) -> str:
    planned = run_plan(load_recipe(recipe), None, None, 3)["run"]["seconds"] if samples else None
    seconds, totals, _ = train(recipe)
    cells = (
        f"{each:.1f} ({each / seconds - 1:+.0%})"
        for each in (totals[0], *[planned] * samples, totals[3])
    )
    return " | ".join([recipe.stem, str(len(totals) - 1), *cells, f"{seconds:.1f}"])


def check_placements(recipe: Path, steps: int, rounds: int) -> str:
    """The placements take turns, and each one's fastest round counts."""
    is_online = "sampling" in RECIPES[recipe.stem]
    plans = {key: each for key, each in PLANS.items() if is_online or "each call" not in key}
    seconds: dict[str, float] = {}
    for name, placement in [("auto", "auto"), *plans.items()] * rounds:
        *_, history = train(recipe, "workers=2", f"steps={steps}", f"placement={placement}")
        mean = statistics.fmean(step["step_seconds"] for step in history[1:])
        seconds[name] = min(mean, seconds.get(name, mean))
    cells = []
    for names in (seconds.keys() - {"tp 2"}, seconds.keys()):
        best = min(names, key=seconds.__getitem__)
        cells.append(f"{best} | {seconds['auto'] / seconds[best] - 1:.0%}")
    return " | ".join([recipe.stem, f"{seconds['auto']:.3f}", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--sample", action="store_true", help="also run `rollmesh plan --sample 3`")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows of a batch")
    parser.add_argument("--placements", action="store_true")
    parser.add_argument("--steps", type=int, default=8, help="of each run of --placements")
    parser.add_argument("--rounds", type=int, default=2, help="how often the placements take turns")
    parser.add_argument("--verbose", action="store_true", help="show what the runs print")
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {', '.join(sorted(unknown))}")
    quiet = contextlib.nullcontext() if args.verbose else contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as name, quiet:
        folder = Path(name)
        write_model(folder / "model")
        write_rows(folder)
        train(write_recipe(folder, "grpo"), "steps=1")  # so that no recipe pays for the imports
        names = args.recipes or (PLACED if args.placements else RECIPES)
        recipes = [write_recipe(folder, each, args.scale) for each in names]
        if args.placements:
            header = "Chosen, s a step | Best without tp | Slower by | Best of all | Slower by"
            lines = [check_placements(each, args.steps, args.rounds) for each in recipes]
        else:
            sampled = "From a sample, s | " * args.sample
            header = f"Steps | Before the first step, s | {sampled}After three steps, s | Real, s"
            lines = [check_total(each, samples=args.sample) for each in recipes]
    print_table(f"Recipe | {header}", lines)


if __name__ == "__main__":
    main()
