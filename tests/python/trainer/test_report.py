"""The HTML report of one or more runs."""

import html.parser
import importlib.resources
import json
import re
import tarfile

import pytest

from locations import SUPPORT
from rollmesh import InputError
from rollmesh.trainer.report.page import write_report
from stored_runs import read_data, report, store_run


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


def list_charts(data):
    return {
        (group["title"], chart["title"]): [line["name"] for line in chart["lines"]]
        for group in data["groups"]
        for chart in group["charts"]
    }


def test_the_report_is_self_contained_and_escapes_sampled_text(project):
    first, second = project.train("steps=2"), project.train("seed=1")
    attack = "</script><script>alert(1)</script><!--@script@"
    (first.path / "samples.jsonl").write_text(
        "".join(f"{json.dumps(s | {'completion': attack})}\n" for s in first.samples)
    )
    write_report([first.path, second.path], project.path / "both.html")
    page = Scripts((project.path / "both.html").read_text())
    assert [tag for tag, _ in page.tags].count("script") == 3
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    runs = json.loads(page.data)["runs"]
    assert [run["outcome"] for run in runs] == [
        "The run finished its 2 steps.",
        "The run finished its 1 step.",
    ]
    assert runs[0]["samples"][1]["groups"][0]["samples"][0]["completion"] == attack
    assert (second.path / "report.html").is_file()
    with pytest.raises(InputError, match="has no step"):
        write_report([project.path], project.path / "none.html")


def test_the_reports_script_parses_no_text_as_markup():
    script = (importlib.resources.files("rollmesh.trainer.report") / "page.js").read_text()
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", script)


def test_the_report_has_the_warnings_that_the_run_printed(project, capsys):
    project.set_reward(
        "def score(completions):\n    return [1, 1, 1, None] * (len(completions) // 4)"
    )
    run = project.train("steps=2", "batch.rows=50")
    lines = capsys.readouterr().err.partition("step 2/2")[2].splitlines()
    printed = [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
    assert printed[0].startswith("25% of recent samples got no reward")
    warnings = read_data(run.path / "report.html")["runs"][0]["warnings"]
    assert warnings == [{"text": text, "steps": [2]} for text in printed]


def test_a_number_that_was_not_finite_is_warned_of_and_left_out_of_the_curves(tmp_path):
    metrics = [{"step": step, "loss": None, "logprob_gap": None} for step in range(1, 61)]
    data = report(store_run(tmp_path / "a", metrics=[*metrics, {"step": 61, "loss": 2}]))
    (warning,) = data["runs"][0]["warnings"]
    assert "differ from the sampler's" in warning["text"]
    assert warning["steps"] == [1, 51]
    assert data["groups"][0]["charts"][0]["lines"][0]["x"] == [61]


@pytest.mark.parametrize(
    ("key", "name", "best"),
    [("reward", "reward", "step 2, with 0.900"), ("divergence", "KL", "step 4, with 0.100")],
)
def test_the_report_opens_with_an_early_stop_and_the_best_step(tmp_path, key, name, best):
    values = {0: 0.5, 2: 0.9, 4: 0.1, 6: 0.6}
    run = store_run(
        tmp_path / "a",
        f"epochs: 3\neval: {{best: {key}}}",
        model_step=2,
        metrics=[{"step": n, "epoch": n / 7, key: n, "step_seconds": 50} for n in range(1, 7)],
        eval=[
            {"step": step, key: value, "rows": 9, f"x/{key}": 2 * value, "x/rows": 4}
            for step, value in values.items()
        ],
    )
    (summary,) = report(run)["runs"]
    assert summary["outcome"] == (
        f"The run stopped early, after 6 of 21 steps. Held-out {name} went from 0.500 at step 0 to "
        f"0.600 at step 6. It was best at {best}. The saved model is that of step 2."
    )
    assert {each["name"]: each["value"] for each in summary["figures"]} == {
        f"Held-out {name}": "0.500 → 0.600",
        f"x: {name}": "1.000 → 1.200",
        f"Training {name}": "1.000 → 6.000",
        "Time in steps": "5 min",
    }


def test_metrics_share_grouped_charts_and_constant_ones_are_folded_away(tmp_path):
    def store(name, lr):
        moving = ("loss", "reward/a", "reward/b", "mine")
        metrics = [
            {"step": n, "reward": 0, "lr": lr, "clipped": 0, **dict.fromkeys(moving, n % 2)}
            for n in range(1, 801)
        ]
        result = {"step": 0, "reward": 0, "rows": 9, "x/reward": 0, "x/rows": 4, "x/pass@1": 0}
        return store_run(tmp_path / name, metrics=metrics, eval=[result])

    first, second = store("first", 0.1), store("second", 0.2)
    data = report(first)
    assert data["runs"][0]["outcome"] == "The run finished its 800 steps."
    assert list_charts(data) == {
        ("Learning", "Reward"): ["reward", "held-out reward"],
        ("Learning", "Each reward"): ["reward/a", "reward/b"],
        ("Learning", "Held-out reward of each part"): ["x"],
        ("Optimisation", "Loss"): ["loss"],
        ("Other metrics", "mine"): ["mine"],
    }
    assert data["groups"][-1]["charts"][0]["lines"][0]["y"] == [0.5] * 400
    data = report(first, second)
    assert list_charts(data)["Learning", "Each reward: reward/b"] == ["first", "second"]
    assert data["constants"] == [["clipped", [0, 0]], ["lr", [0.1, 0.2]]]


def test_a_sample_has_the_right_answer_and_each_reward(tmp_path):
    sample = {"step": 1, "row": 3, "prompt": "6 x 7?", "completion": "41", "ground_truth": 42}
    sample |= {"reward": 0.1, "rewards": {"correct": 0, "format": 0.1, "judge": None}}
    logs = {"metrics": [{"step": 1}], "eval": [{"step": 1}], "eval_samples": [sample]}
    (run,) = report(store_run(tmp_path / "a", samples=[sample], **logs))["runs"]
    assert run["outcome"] == "The run has taken 1 of 100 steps, and is unfinished."
    assert [each["step"] for each in run["samples"]] == ["1", "1, held-out"]
    (group,) = run["samples"][0]["groups"]
    assert group["ground_truth"] == "42"
    rewards = {"reward/correct": 0, "reward/format": 0.1, "reward/judge": None}
    assert rewards.items() < group["samples"][0].items()


def test_runs_of_format_1_get_a_report(tmp_path):
    with tarfile.open(SUPPORT / "format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    data = report(*sorted(path.parent for path in tmp_path.rglob("metrics.jsonl")))
    assert [run["outcome"] for run in data["runs"]] == ["The run finished its 2 steps."] * 2
    assert [len(run["samples"]) for run in data["runs"]] == [0, 2]
    assert list_charts(data)["Learning", "Reward"] == ["lora"]


@pytest.mark.parametrize("limit", ["epochs: 0.7", "steps: 9\noptimizer: {max_updates: 3}"])
def test_a_run_that_reaches_its_limit_has_not_stopped_early(tmp_path, limit):
    metrics = [{"step": step, "epoch": step / 3} for step in (1, 2, 3)]
    (run,) = report(store_run(tmp_path / "a", limit, model_step=3, metrics=metrics))["runs"]
    assert run["outcome"] == "The run finished its 3 steps."
