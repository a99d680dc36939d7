"""An evaluation's pass@k and confidence intervals."""

import itertools
import random
import statistics

import pytest

from rollmesh.trainer.eval_metrics import summarise


def test_pass_at_k_is_the_fraction_of_subsets_with_a_pass():
    rewards = [[1, 0, 0, 0.5, 0], [0, 0, None, 0, 0], [1, 2, 0, 1, 0]]
    result = summarise(rewards, pass_reward=1)
    for k in (1, 2, 4, 5):
        subsets = [subset for row in rewards for subset in itertools.combinations(row, k)]
        assert result[f"pass@{k}"] == pytest.approx(
            statistics.fmean(any((r or 0) >= 1 for r in s) for s in subsets)
        )
    assert result["unscored_samples"] == 1


def test_each_row_counts_once_in_the_mean_however_many_of_its_samples_are_scored():
    assert summarise([[1, None, None], [0, 0, 0], [None] * 3], pass_reward=1)["reward"] == 0.5


@pytest.mark.parametrize("scale", [1, 2.5])
def test_intervals_cover_the_truth_when_a_rows_samples_agree(scale):
    chance = random.Random(0)
    trials = ([[scale * (chance.random() < 0.3)] * 4 for _ in range(80)] for _ in range(400))
    intervals = [summarise(rewards, 1)["reward_interval"] for rewards in trials]
    assert 0.92 < statistics.fmean(low < 0.3 * scale < high for low, high in intervals) < 0.98


def test_the_interval_has_a_width_when_no_sample_passes():
    assert summarise([[0]] * 10, 1)["pass@1_interval"] == pytest.approx([0, 0.2775], abs=1e-4)
