"""Sums with noisy demonstrations and correct preferences. Run this file to write the data."""

import itertools
import json
import random
import re
from pathlib import Path

HELD_OUT = 128
CARELESS = 0.5  # the share of demonstrations that are wrong


def score(completions: list[list[dict[str, str]]], answer: list[int]) -> list[float]:
    """Gives 1 for the right answer in the form "That makes N.", and otherwise 0."""
    found = [re.fullmatch(r"That makes (\d+)\.", turns[0]["content"]) for turns in completions]
    return [
        float(bool(match) and int(match[1]) == right)
        for match, right in zip(found, answer, strict=True)
    ]


def reply(number: int) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": f"That makes {number}."}]


def main() -> None:
    rng = random.Random(0)
    rows = []
    for a, b in itertools.product(range(10, 90), range(2, 10)):
        right, wrong = reply(a + b), reply(a + b + rng.choice([-2, -1, 1, 2]))
        rows.append(
            {
                "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
                "completion": wrong if rng.random() < CARELESS else right,
                "chosen": right,
                "rejected": wrong,
                "answer": a + b,
            }
        )
    rng.shuffle(rows)
    for name, part in (("test.jsonl", rows[:HELD_OUT]), ("train.jsonl", rows[HELD_OUT:])):
        Path(__file__).with_name(name).write_text("".join(f"{json.dumps(row)}\n" for row in part))


if __name__ == "__main__":
    main()
