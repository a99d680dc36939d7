"""Everyday questions, without answers. Run this file to write train.jsonl and test.jsonl."""

import json
import random
from pathlib import Path

QUESTIONS = (
    "Explain {} to a child.",
    "Tell me one surprising fact about {}.",
    "Write a short poem about {}.",
    "Why should anyone care about {}?",
    "Begin a story about {}.",
    "What do people get wrong about {}?",
    "Suggest a title for a book about {}.",
    "Describe {} in one sentence.",
)
TOPICS = (
    "bees",
    "bicycles",
    "bread",
    "bridges",
    "chess",
    "clouds",
    "deserts",
    "glaciers",
    "libraries",
    "lighthouses",
    "magnets",
    "maps",
    "owls",
    "rivers",
    "sleep",
    "tea",
    "the moon",
    "trains",
    "violins",
    "volcanoes",
)
HELD_OUT_TOPICS = ("clocks", "whales")


def list_prompts(topics: tuple[str, ...]) -> list[list[dict[str, str]]]:
    questions = [question.format(topic) for topic in topics for question in QUESTIONS]
    random.Random(0).shuffle(questions)
    return [[{"role": "user", "content": question}] for question in questions]


def main() -> None:
    for name, topics in (("train", TOPICS), ("test", HELD_OUT_TOPICS)):
        lines = [json.dumps({"prompt": prompt}) + "\n" for prompt in list_prompts(topics)]
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
