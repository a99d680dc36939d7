"""Finds the order number in a customer's message. Run this file to write the data."""

import json
import random
from pathlib import Path

MESSAGES = (
    "I got {count} broken cups in order {order}.",
    "Order {order} is {count} days late.",
    "Please add {count} lamps to order {order}.",
)


def score(completions: list[str], answer: list[int], **_: object) -> list[float]:
    """1 if the completion is the order number and nothing else."""
    pairs = zip(completions, answer, strict=True)
    return [float(text.strip() == str(order)) for text, order in pairs]


def main() -> None:
    rng = random.Random(0)
    lines = []
    for order in rng.sample(range(100, 1000), 232):
        message = rng.choice(MESSAGES).format(count=rng.randrange(2, 10), order=order)
        row = {"prompt": f"Message: {message}\nOrder number:", "answer": order}
        lines.append(json.dumps(row) + "\n")
    Path(__file__).with_name("test.jsonl").write_text("".join(lines[:32]))
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[32:]))


if __name__ == "__main__":
    main()
