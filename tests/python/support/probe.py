"""A two-stage pipeline whose requests tell it to wait, fail, crash or hang."""

import os
import re
import time
from pathlib import Path

import torch

import rollmesh


class Maker(rollmesh.Stage):
    def step(self, requests):
        for request in requests:
            given = request.inputs
            values = torch.full([given.get("bytes", 8)], given.get("value", 1), dtype=torch.uint8)
            oddities = {
                "scalar": torch.tensor(0.5),
                "empty": torch.zeros(0, 3),
                "flags": torch.eye(2).bool().t(),
            }
            request.finish(values=values, maker=os.getpid(), **oddities)


class Reader(rollmesh.Stage):
    batch = 2

    def step(self, requests):
        for request in requests:
            given = request.inputs
            if given.get("does") == "refuse":
                raise rollmesh.InputError("the reader dislikes it.")
            if given.get("does") == "raise":
                raise ZeroDivisionError("by nothing")
            if given.get("does") == "crash":
                os._exit(3)
            if given.get("does") == "hang":
                re.fullmatch("(a+)+", "a" * 100 + "b")  # This never ends, and holds the GIL.
            if request.state is None:
                request.state = True
                request.report(os.getpid())
            if "until" in given and not Path(given["until"]).exists():
                time.sleep(0.002)
                continue
            oddities = {key: given[key] for key in ("scalar", "empty", "flags")}
            if "returns" in given:
                oddities["table"] = torch.arange(given["returns"]).view(-1, 2)
            request.finish(
                seen=given["values"].unique().tolist(),
                company=len(requests),
                maker=given["maker"],
                reader=os.getpid(),
                **oddities,
            )


def pipeline():
    return rollmesh.Pipeline({"maker": Maker(), "reader": Reader()})
