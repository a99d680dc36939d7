"""A small table in several file formats, and a reader that collects its rows."""

import json

import pytest

from rollmesh import InputError
from rollmesh.config.data import DataConfig
from rollmesh.data.sources.reader import open_sources

TEXTS = ["prompt", "question", "problem", "text"]
ROWS = [
    {"question": 'a, b; "c"\né', "answer": 12, "code": "007"},
    {"question": "d", "answer": -3, "code": "1"},
]
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
GUESSED_WRONGLY = "prompt,answer\na,007\nb,1e3\nc,NA\n"


class Read:
    def __init__(self, *names, split="train", **settings):
        names = [str(name) for name in names]
        self.rows, self.notes = [], ""
        for source in open_sources(names, DataConfig(train=names, **settings), split, TEXTS):
            self.rows += [values for _, values in source.rows]
            self.notes += "\n".join(source.notes)

    def column(self, name="prompt"):
        return [row[name] for row in self.rows]


def refusal(*names, **settings):
    with pytest.raises(InputError) as caught:
        Read(*names, **settings)
    return str(caught.value)
