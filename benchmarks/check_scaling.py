"""Checks that a step's time grows no faster than its arithmetic.

It multiplies the rows, the prompt's length and the answer's length by ten, one at a time. The model
has a few of SmolLM2-135M's layers and a small vocabulary, so that the costs of attention and of the
engine's own bookkeeping stand out. Its weights are random.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import transformers

import random_text
import workload
from compare import print_table, run
from step_rollmesh import write_recipe

LAYERS, VOCABULARY = 4, 4096
HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD_SIZE = 576, 1536, 9, 3, 64


class Size(NamedTuple):
    rows: int = 4
    prompt: int = 100
    answer: int = 64

    @property
    def tokens(self) -> int:
        return self.rows * (self.prompt + workload.SAMPLES * self.answer)

    @property
    def arithmetic(self) -> float:
        """The multiply-adds of one forward pass over the step's tokens."""
        pairs = self.prompt**2 / 2 + workload.SAMPLES * self.answer * (
            self.prompt + self.answer / 2
        )
        matrices = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_SIZE + 3 * INTERMEDIATE)
        head = self.rows * workload.SAMPLES * self.answer * HIDDEN * VOCABULARY
        return LAYERS * (self.tokens * matrices + self.rows * pairs * 2 * HEADS * HEAD_SIZE) + head


def save_model(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=INTERMEDIATE,
        num_hidden_layers=LAYERS, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    random_text.save_tokenizer(folder, VOCABULARY)


def measure(folder: Path, size: Size, count: int, overrides: list[str]) -> tuple[float, float]:
    """Returns the mean seconds of `count` steps after a warm-up, and the peak memory in GiB.

    The minimum would favour short steps, which can fall entirely into a moment when the machine is
    otherwise idle.
    """
    prompts = random_text.sample_prompts([size.prompt] * size.rows)
    step = workload.Step([random_text.to_text(prompt) for prompt in prompts], size.answer)
    with tempfile.TemporaryDirectory() as name:
        recipe = write_recipe(Path(name), 1 + count, step)
        _, peak = run(
            sys.executable, "-m", "rollmesh", "train", recipe, f"model={folder}", *overrides
        )
        steps = Path(name, "run/metrics.jsonl").read_text().splitlines()
    return statistics.mean(json.loads(line)["step_seconds"] for line in steps[1:]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value")
    overrides = parser.parse_args().overrides
    first = Size()
    sizes = [first, Size(rows=40), Size(prompt=1000), Size(answer=640)]
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name))
        small, large = [], []
        for size in sizes[1:]:  # alternate, so that both sizes see the same background load
            small.append(measure(Path(name), first, 8, overrides))
            large.append(measure(Path(name), size, 2, overrides))
    first_seconds, first_peak = map(statistics.mean, zip(*small, strict=True))
    results = [(first_seconds, first_peak), *large]
    print_table(
        "Rows, prompt, answer | Seconds | Growth | Arithmetic | Peak GiB | Growth | KV cache",
        [
            f"{size.rows}, {size.prompt}, {size.answer} | {seconds:.2f} | "
            f"{seconds / first_seconds:.1f}x | {size.arithmetic / first.arithmetic:.1f}x | "
            f"{peak:.2f} | {peak / first_peak:.1f}x | {size.tokens / first.tokens:.1f}x"
            for size, (seconds, peak) in zip(sizes, results, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
