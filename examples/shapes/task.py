"""Counts the shapes in a drawing. Run this file to draw the pictures and write the data."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many shapes are there?"
COLOURS = ("red", "green", "blue", "orange", "purple")
SIDE, CELL = 192, 64


def score(completions: list[str], answer: list[int], **_: object) -> list[float]:
    """1 if the completion is the right digit and nothing else, apart from a full stop."""
    pairs = zip(completions, answer, strict=True)
    return [float(text.strip().removesuffix(".") == str(count)) for text, count in pairs]


def draw(count: int, rng: random.Random) -> Image.Image:
    """Draws circles, squares and triangles, each in a cell of its own so that none overlap."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    centres = range(CELL // 2, SIDE, CELL)
    for x, y in rng.sample([(x, y) for x in centres for y in centres], count):
        circle = (x + rng.randint(-6, 6), y + rng.randint(-6, 6), rng.randint(16, 24))
        sides = rng.choice((3, 4, 60))
        ImageDraw.Draw(image).regular_polygon(circle, sides, fill=rng.choice(COLOURS))
    return image


def main() -> None:
    folder, rng = Path(__file__).parent, random.Random(0)
    (folder / "images").mkdir(exist_ok=True)
    lines = []
    for number in range(72):
        count, name = 1 + number % 6, f"images/{number}.png"
        draw(count, rng).save(folder / name)
        lines.append(json.dumps({"prompt": QUESTION, "image": name, "answer": count}) + "\n")
    (folder / "test.jsonl").write_text("".join(lines[:24]))
    (folder / "train.jsonl").write_text("".join(lines[24:]))


if __name__ == "__main__":
    main()
