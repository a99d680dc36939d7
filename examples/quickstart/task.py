"""Word problems with a checkable answer. Run this file to write train.jsonl and test.jsonl."""

import itertools
import json
import random
import re
from pathlib import Path

QUESTIONS = {
    "I have {a} {things} and get {b} more. How many do I have now?": lambda a, b: a + b,
    "I have {a} {things} and lose {b}. How many do I have now?": lambda a, b: a - b,
}
THINGS = ("apples", "books", "coins", "eggs", "pens", "stamps")
HELD_OUT = 128


def score(completions: list[str], answer: list[int], **_: object) -> list[float]:
    """Gives 1 if the completion's last number is the answer, and otherwise 0."""
    numbers = [re.findall(r"\d+", completion) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def main() -> None:
    rng = random.Random(0)
    # Each calculation appears in only one row, so the held-out ones are never trained on.
    rows = [
        {
            "prompt": f"Question: {question.format(a=a, b=b, things=rng.choice(THINGS))}\nAnswer:",
            "answer": solve(a, b),
        }
        for a, b in itertools.product(range(10, 50), range(2, 10))
        for question, solve in QUESTIONS.items()
    ]
    rng.shuffle(rows)
    for name, part in (("test.jsonl", rows[:HELD_OUT]), ("train.jsonl", rows[HELD_OUT:])):
        Path(__file__).with_name(name).write_text("".join(f"{json.dumps(row)}\n" for row in part))


if __name__ == "__main__":
    main()
