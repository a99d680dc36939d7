"""Large JSON responses, which are written in blocks."""

import base64
import json

import torch

from rollmesh.serving.responses import DataUrl, write_json


def test_json_that_is_written_in_blocks_is_the_same_json():
    data, text = bytes(range(256)) * 1000, 'naïve "🦊"\n' * 20_000
    plain = {"text": text, "mixed": [1, [], {}, None, "a", [0.5] * 5000], "": list(range(5000))}
    tensors = [torch.rand(shape) for shape in ([], [0, 3], [5000], [3, 3000], [700, 2, 3])]
    value = plain | {"lazy": iter(range(50)), "none": iter([]), "tensors": tensors, "bytes": data}
    encoded = base64.b64encode(data).decode()
    assert json.loads(b"".join(write_json(value | {"url": DataUrl("a/b", data)}))) == plain | {
        "lazy": list(range(50)),
        "none": [],
        "tensors": [tensor.tolist() for tensor in tensors],
        "bytes": encoded,
        "url": f"data:a/b;base64,{encoded}",
    }
