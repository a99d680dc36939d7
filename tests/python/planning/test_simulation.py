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


def test_selective_recomputation_frees_exactly_the_attention_scores(tmp_path):
    unfused = TRAINING | {"attention": "unfused"}
    rows = predict(tmp_path, TRAINING, unfused, unfused | {"recompute": "selective"})
    fused, kept, selective = (float(row["predicted_mem_gib"]) for row in rows)
    # One of the 32 layers has its scores while it is differentiated.
    assert selective - fused == pytest.approx((kept - fused) / 32, rel=0.02)


def test_interleaving_trades_memory_for_a_shorter_bubble(tmp_path):
    run = TRAINING | {"pp": 8, "global_batch": 16}
    plain, interleaved = predict(tmp_path, run, run | {"interleave": 2})
    assert float(interleaved["predicted_time_s"]) < float(plain["predicted_time_s"])
    assert float(interleaved["predicted_mem_gib"]) > float(plain["predicted_mem_gib"])


def test_a_pipeline_crosses_the_nodes_and_its_replicas_do_not(tmp_path):
    def find_cost_of_slow_network(batch):
        run = TRAINING | {"pp": 2, "global_batch": batch}
        slow, fast = predict(tmp_path, *(run | {"inter_node_gbit_per_node": n} for n in (8, 3200)))
        return float(slow["predicted_time_s"]) - float(fast["predicted_time_s"])

    # Activations are sent for each micro-batch, but gradients would be sent once in a step.
    assert find_cost_of_slow_network(256) > 1.8 * find_cost_of_slow_network(128)


def test_torchtitan_splits_sequences_unless_the_row_says_otherwise(tmp_path):
    run = TRAINING | {"framework": "torchtitan"}
    rows = predict(tmp_path, run, run | {"sequence_parallel": 1}, run | {"sequence_parallel": 0})
    default, split, whole = (float(row["predicted_mem_gib"]) for row in rows)
    assert default == split < whole


def test_simulated_decoding_is_bound_by_reading_the_weights(tmp_path):
    (row,) = predict(tmp_path, RUN | {"n_gpus": 1, "batch": 1, "prompt_len": 8, "gen_len": 100})
    assert 1 < float(row["predicted_time_s"]) / (100 * 15e9 / 3350e9) < 2


def test_a_row_that_cannot_be_simulated_is_named(tmp_path):
    with pytest.raises(InputError, match=r"runs\.csv.*3.*`hidden` is many"):
        predict(tmp_path, TRAINING, TRAINING | {"hidden": "many"})
    with pytest.raises(InputError, match="take 32 GPUs"):
        predict(tmp_path, TRAINING | {"dp": 16})
