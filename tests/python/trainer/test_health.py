"""The warnings about a run that is not learning."""

import pytest

from rollmesh.trainer.health import HealthMonitor

HEALTHY = {
    "skipped_updates": 0,
    "logprob_gap": 0,
    "unscored_samples": 0,
    "flat_groups": 0.3,
    "cut_off": 0.1,
    "entropy": 2,
}


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"flat_groups": 1}, "same reward"),
        ({"cut_off": 0.9}, "cut off"),
        ({"unscored_samples": 8, "failed_rewards": 8}, "raised or timed out"),
        ({"unscored_samples": 8, "failed_rewards": 8, "failed_episodes": 8}, "The agent raised"),
        ({"unscored_samples": 8, "failed_rewards": 8, "failed_episodes": 1}, "The reward raised"),
        ({"unscored_samples": 32, "flat_groups": 1}, "gave None"),
        ({"entropy": 0.1}, "entropy has fallen"),
        ({"logprob_gap": 0.5}, "off-policy"),
        ({"skipped_updates": 1}, "not finite"),
    ],
)
def test_each_problem_gets_one_warning(trouble, words):
    health = HealthMonitor("float32", samples_per_step=32, last_step=100)
    assert not [text for step in range(1, 11) for text in health.review(HEALTHY | {"step": step})]
    (warning,) = [
        text for step in range(11, 41) for text in health.review(HEALTHY | trouble | {"step": step})
    ]
    assert words in warning.text


def test_any_logprob_gap_gets_a_warning_on_exact_kernels():
    for is_exact in (False, True):
        health = HealthMonitor("float32", samples_per_step=32, last_step=100, is_exact=is_exact)
        warnings = list(health.review(HEALTHY | {"step": 1, "logprob_gap": 1e-7}))
        assert ["should agree exactly" in each.text for each in warnings] == [True] * is_exact


def test_a_run_without_a_reward_gets_no_warning_about_lengths_or_exploring():
    health = HealthMonitor("float32", samples_per_step=32, last_step=100)
    steps = [
        {"step": step, "skipped_updates": 0, "entropy": 2 / step**2, "cut_off": 1}
        for step in range(1, 30)
    ]
    assert [each for metrics in steps for each in health.review(metrics)] == []
