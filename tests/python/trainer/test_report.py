"""Evaluation's statistics, the warnings, the loggers and the report."""

import html.parser
import itertools
import json
import random
import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from locations import REPOSITORY
from rollmesh import InputError
from rollmesh.recipe_reference import reference_page
from rollmesh.trainer.eval_metrics import summarise
from rollmesh.trainer.health import HealthMonitor
from rollmesh.trainer.report.page import write_report


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    rewards = [[1, 0, 0, 0.5, 0], [0, 0, None, 0, 0], [1, 2, 0, 1, 0]]
    result = summarise(rewards, pass_reward=1)
    for k in (1, 2, 4, 5):
        subsets = [subset for row in rewards for subset in itertools.combinations(row, k)]
        assert result[f"pass@{k}"] == pytest.approx(
            statistics.fmean(any((r or 0) >= 1 for r in s) for s in subsets)
        )
    assert result["unscored_samples"] == 1


@pytest.mark.parametrize("scale", [1, 2.5])
def test_intervals_cover_the_truth_when_a_rows_samples_agree(scale):
    chance = random.Random(0)
    trials = ([[scale * (chance.random() < 0.3)] * 4 for _ in range(80)] for _ in range(400))
    intervals = [summarise(rewards, 1)["reward_interval"] for rewards in trials]
    assert 0.92 < statistics.fmean(low < 0.3 * scale < high for low, high in intervals) < 0.98


def test_no_pass_still_leaves_room_for_some():
    assert summarise([[0]] * 10, 1)["pass@1_interval"] == pytest.approx([0, 0.2775], abs=1e-4)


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
        ({"unscored_samples": 32, "flat_groups": 1}, "gave None"),
        ({"entropy": 0.1}, "entropy has fallen"),
        ({"logprob_gap": 0.5}, "off-policy"),
        ({"skipped_updates": 1}, "not finite"),
    ],
)
def test_trouble_is_named_once(trouble, words):
    health = HealthMonitor("float32", samples_per_step=32, last_step=100)
    assert not [text for step in range(1, 11) for text in health.review(HEALTHY | {"step": step})]
    (warning,) = [
        text for step in range(11, 41) for text in health.review(HEALTHY | trouble | {"step": step})
    ]
    assert words in warning


def test_any_gap_is_a_fault_on_exact_kernels():
    for is_exact in (False, True):
        health = HealthMonitor("float32", samples_per_step=32, last_step=100, is_exact=is_exact)
        warnings = list(health.review(HEALTHY | {"step": 1, "logprob_gap": 1e-7}))
        assert ["should agree exactly" in text for text in warnings] == [True] * is_exact


def test_loggers_and_the_timeline(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (project.path / "held_out.jsonl").write_text('{"prompt": "b"}\n')
    run = project.train(
        "steps=3",
        "trace=true",
        "loggers=[tensorboard, wandb]",
        f"data.eval={project.path / 'held_out.jsonl'}",
    )
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == [
        step["reward"] for step in run.metrics
    ]
    assert [event.step for event in events.Scalars("eval/pass@4")] == [0, 3]
    (record,) = run.path.glob("wandb/offline-*/*.wandb")
    assert b"logprob_gap" in record.read_bytes()

    spans = [
        event for event in json.loads((run.path / "trace.json").read_text()) if event["ph"] == "X"
    ]
    assert {"generate", "reward", "train", "checkpoint"} <= {span["name"] for span in spans}
    traced = (
        sum(span["dur"] for span in spans if span["name"] in ("train", "reduce", "update")) / 1e6
    )
    assert traced >= 0.99 * sum(step["train_seconds"] for step in run.metrics)


class Scripts(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.data = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][1].get("id") == "data":
            self.data += data


def test_the_report_stands_alone_and_keeps_text_as_text(project):
    first, second = project.train("steps=2"), project.train("seed=1")
    attack = "</script><script>alert(1)</script><!--@script@"
    (first.path / "samples.jsonl").write_text(
        "".join(f"{json.dumps(s | {'completion': attack})}\n" for s in first.samples)
    )
    write_report([first.path, second.path], project.path / "both.html")
    page = Scripts((project.path / "both.html").read_text())
    assert [tag for tag, _ in page.tags].count("script") == 3
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    runs = json.loads(page.data)
    assert [run["steps"] for run in runs] == [2, 1]
    assert runs[0]["groups"]["2"][0]["samples"][0]["text"] == attack
    assert (second.path / "report.html").is_file()
    with pytest.raises(InputError, match="has no step"):
        write_report([project.path], project.path / "none.html")


def test_the_reference_page_is_up_to_date():
    page = REPOSITORY / "docs/reference/keys.md"
    assert page.read_text().strip() == reference_page()
