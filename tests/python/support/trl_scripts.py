"""Rows and settings for scripts that run under both `trl` and `rollmesh.trl`."""

import os
import random

import datasets

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use otherwise

ON_CPU = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False}


def make_rows(count, *columns, chat=False):
    """Returns a data set with random words in each column. `messages` is a whole conversation."""
    generator = random.Random(count)

    def text():
        return "".join(generator.choices("abcdefgh ", k=generator.randint(3, 12))) + ":"

    def cell(column):
        if column == "messages":
            return [{"role": role, "content": text()} for role in ("user", "assistant") * 2]
        role = "user" if column == "prompt" else "assistant"
        return [{"role": role, "content": text()}] if chat else text()

    return datasets.Dataset.from_list(
        [{each: cell(each) for each in columns} for _ in range(count)]
    )


def sum_of_ids(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]
