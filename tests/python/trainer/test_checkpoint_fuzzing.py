"""A damaged checkpoint resumes, or is refused with an error that a user can act on.

FUZZ_ROUNDS repeats each test with new seeds.
"""

import contextlib
import json
import os
import random

import pytest

import rollmesh

OTHERS = [None, True, -1, 0, 1, 3, 2**31, 2**70, 0.5, "", "x", [], {}, [[1]], {"a": 1}]


def damage_bytes(rng, data):
    at = rng.randrange(len(data))
    return rng.choice([
        data[:at],
        data[:at] + rng.randbytes(1) + data[at + 1 :],
        data[:at] + data[at + rng.randint(1, 8) :],
        data[:at] + b"[" * 100_000 + data[at:],
    ])  # fmt: skip


def damage_value(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.05:
        return rng.choice(OTHERS)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = damage_value(rng, value[key])
    return value


def damage_json(rng, data):
    if rng.random() < 0.3:
        return damage_bytes(rng, data)
    return json.dumps(damage_value(rng, json.loads(data))).encode()


def damage_tensors(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.2:
        return damage_bytes(rng, data[:end]) + data[end:]
    header = damage_json(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", "1"))))
@pytest.mark.parametrize(
    "name",
    [
        "state.json",
        "config.json",
        "optimizer.safetensors",
        "../../plan.json",
        "../../rollmesh.json",
    ],
)
def test_a_damaged_file_is_never_a_crash(project, name, seed):
    rng = random.Random(f"{name} {seed}")
    output = project.train("steps=1").path
    saved = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
    victim = (output / "checkpoints/step-00000001" / name).resolve()
    damage = damage_json if name.endswith(".json") else damage_tensors
    for _ in range(12):
        for path, data in (saved | {victim: damage(rng, saved[victim])}).items():
            path.write_bytes(data)
        with contextlib.suppress(rollmesh.InputError):
            assert rollmesh.train(project.recipe, ["steps=1", f"output={output}"])["steps"] == 1
        assert victim.exists()
