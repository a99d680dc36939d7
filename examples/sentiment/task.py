"""Neutral openings of reviews. Run this file to write train.jsonl and test.jsonl."""

import itertools
import json
import random
from pathlib import Path

OPENINGS = (
    "{} was",
    "I thought {} was",
    "After an hour, {} felt",
    "My friends said {} is",
    "Honestly, {}",
    "Looking back, {} seemed",
    "Compared with the last one, {} is",
    "In the end {}",
)
SUBJECTS = (
    "film",
    "book",
    "hotel",
    "concert",
    "meal",
    "game",
    "album",
    "show",
    "play",
    "trip",
    "acting",
    "ending",
    "service",
    "sequel",
    "story",
    "phone",
)
HELD_OUT = 48


def main() -> None:
    prompts = [
        opening.format(f"{article} {subject}")
        for opening, article, subject in itertools.product(OPENINGS, ("the", "this"), SUBJECTS)
    ]
    random.Random(0).shuffle(prompts)
    lines = [json.dumps({"prompt": text[0].upper() + text[1:]}) + "\n" for text in prompts]
    Path(__file__).with_name("test.jsonl").write_text("".join(lines[:HELD_OUT]))
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[HELD_OUT:]))


if __name__ == "__main__":
    main()
