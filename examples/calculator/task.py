"""Multiplications that a small model needs a tool for. Run this file to write the data."""

import json
import random
import re
from pathlib import Path

SYSTEM = {"role": "system", "content": "You may call multiply(a, b)."}
# This fraction of the demonstrations call the tool, and the rest guess. So SFT teaches the format
# of a tool call, but leaves it to RL to make the model use one.
SHOWN_WITH_TOOL = 0.25


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def score(completions: list[list[dict[str, str]]], answer: list[int]) -> list[float]:
    """Gives 1 if the last number in the model's last turn is the answer, and otherwise 0."""
    said = [
        [each["content"] for each in turns if each["role"] == "assistant"] for turns in completions
    ]
    return [
        float(re.findall(r"\d+", texts[-1])[-1:] == [str(right)])
        for texts, right in zip(said, answer, strict=True)
    ]


def make_row(rng: random.Random) -> dict[str, object]:
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    turns = [("assistant", f"It is {round(a * b, -2)}.")]
    if rng.random() < SHOWN_WITH_TOOL:
        call = json.dumps({"name": "multiply", "arguments": {"a": a, "b": b}})
        turns = [("assistant", call), ("tool", str(a * b)), ("assistant", f"It is {a * b}.")]
    return {
        "prompt": [SYSTEM, {"role": "user", "content": f"What is {a} times {b}?"}],
        "completion": [{"role": role, "content": content} for role, content in turns],
        "answer": a * b,
    }


def main() -> None:
    rng = random.Random(0)
    for name, count in (("demonstrations", 320), ("train", 256), ("test", 64)):
        rows = "".join(f"{json.dumps(make_row(rng))}\n" for _ in range(count))
        Path(__file__).with_name(f"{name}.jsonl").write_text(rows)


if __name__ == "__main__":
    main()
