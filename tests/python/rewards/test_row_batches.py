"""Rewards that score a whole batch per call, and rewards in the calling process."""

import threading

import pytest

from rollmesh.system.json_lines import read_log
from trainers import make_trainer

ROWS = [{"prompt": "ab"[number % 2] * (1 + number), "tags": [number]} for number in range(7)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_staleness": 1}, {"batch": {"rows": 3, "samples": 2, "resample": 2}}],
    ids=["on-policy", "stale", "resampled"],
)
def test_a_batched_reward_gets_each_batch_once_in_row_order(project, settings):
    calls = []

    def score(tags, completion_ids, log_extra):
        calls.append([tag.pop() for tag in tags])
        log_extra("row_seen", calls[-1])
        # Even rows have equal rewards, so that resampling asks for more batches.
        return [row % 2 * sum(ids) for row, ids in zip(calls[-1], completion_ids, strict=True)]

    defaults = {"steps": 4, "batch": {"rows": 3, "samples": 2}, "data": {"shuffle": False}}
    trainer = make_trainer(
        project,
        train_data=ROWS,
        eval_data=ROWS[:5],
        reward=[{"function": score, "per": "batch"}, lambda prompts: [len(prompts)] * 2],
        reward_processes=0,
        sampling={"max_new_tokens": 20, "stop": list("aeiou")},  # groups end out of order
        **defaults | settings,
    )
    trainer.train()
    samples = list(read_log(trainer.output / "samples.jsonl"))
    epoch = [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4, 5, 5], [6, 6]]
    held_out = [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4]]
    assert sorted(calls[:2]) == sorted(calls[-2:]) == held_out
    assert calls[2:-2] == (epoch * 4)[: len(calls) - 4]
    assert sum(map(len, calls[2:-2])) == len(samples)
    for sample in samples:
        assert sample["row_seen"] == sample["row"]
        assert sample["reward"] == sample["row"] % 2 * sum(sample["completion_ids"]) + 2


def test_a_reward_in_the_calling_process_sees_no_sample_twice_after_a_failure(project):
    seen, lock = [], threading.Lock()

    def score(prompts):
        with lock:
            seen.append(prompts[0])
        return [1 / (len(seen) - 3)] * len(prompts)

    trainer = make_trainer(project, reward=score, reward_processes=0)
    trainer.train()
    assert len(seen) == len(set(seen)) == 4
    assert trainer.history[0]["failed_rewards"] == 4


def test_a_reward_model_cannot_be_batched(project):
    assert "`per` is for a function" in project.refusal("reward={model: judge, per: batch}")
