"""Word problems that a small model needs a calculator for. Run this file to write the data."""

import json
import random
from pathlib import Path

NAMES = ("Mia", "Tom", "Ada", "Omar", "Lena", "Raj")
THINGS = ("pens", "coins", "stamps", "shells", "cards", "beads")


def make_row(rng: random.Random) -> dict[str, object]:
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    question, answer = rng.choice(
        [
            (f"{name} has {a} {things} and finds {b} more. How many are there now?", a + b),
            (f"{name} has {a} {things} and loses {b}. How many are left?", a - b),
            (f"{name} packs {a} {things} into each of {b} boxes. How many is that?", a * b),
        ]
    )
    return {"question": question, "answer": answer}


def main() -> None:
    rng = random.Random(0)
    for name, count in (("train", 256), ("test", 64)):
        rows = "".join(f"{json.dumps(make_row(rng))}\n" for _ in range(count))
        Path(__file__).with_name(f"{name}.jsonl").write_text(rows)


if __name__ == "__main__":
    main()
