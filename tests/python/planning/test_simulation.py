"""`rollmesh simulate`, which forecasts the runs that a CSV file describes."""

import csv
import io

import pytest

from rollmesh import InputError
from rollmesh.planning.simulation import simulate

RUN = {
    "framework": "nobody's 0.1",
    "layers": 32,
    "hidden": 4096,
    "heads": 32,
    "kv_heads": 8,
    "ffn": 14336,
    "vocab": 128256,
    "gated": 1,
    "gpu": "H100",
    "n_gpus": 16,
}
TRAINING = RUN | {"seq_len": 4096, "global_batch": 128, "tp": 2, "zero_stage": 1}


def predict(folder, *rows):
    path = folder / "runs.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
    return list(csv.DictReader(io.StringIO(simulate(path))))


def test_simulated_training_is_plausible_and_ignores_measured_columns(tmp_path):
    plain, measured, recomputed, whole = predict(
        tmp_path,
        TRAINING,
        TRAINING | {"step_time_s": 1e-3, "peak_mem_gib": 1},
        TRAINING | {"recompute": "full"},
        TRAINING | {"tp": 1, "zero_stage": 0},
    )
    assert plain["framework"] == RUN["framework"]
    at_peak = 6 * 8e9 * 4096 * 128 / (16 * 989e12)
    assert 0.25 < at_peak / float(plain["predicted_time_s"]) < 0.65
    assert measured["predicted_time_s"] == plain["predicted_time_s"]
    assert 1.2 < float(recomputed["predicted_time_s"]) / float(plain["predicted_time_s"]) < 1.4
    assert float(recomputed["predicted_mem_gib"]) < float(plain["predicted_mem_gib"])
    assert (plain["predicted_fits"], whole["predicted_fits"]) == ("1", "0")


def test_simulated_decoding_is_bound_by_reading_the_weights(tmp_path):
    (row,) = predict(tmp_path, RUN | {"n_gpus": 1, "batch": 1, "prompt_len": 8, "gen_len": 100})
    assert 1 < float(row["predicted_time_s"]) / (100 * 15e9 / 3350e9) < 2


def test_a_row_that_cannot_be_simulated_is_named(tmp_path):
    with pytest.raises(InputError, match=r"runs\.csv.*3.*`hidden` is many"):
        predict(tmp_path, TRAINING, TRAINING | {"hidden": "many"})
    with pytest.raises(InputError, match="take 32 GPUs"):
        predict(tmp_path, TRAINING | {"dp": 16})
