"""Rollouts in which an environment answers each turn of the model."""

import re

import pytest
import torch

import tiny
import truth
from tiny import encode
from turns import split_turns

ENVIRONMENT = """
import pathlib, time

class Game:
    def __init__(self, turns=3):
        self.left = turns

    def reset(self, level):
        self.level = level
        return f" {level}"

    def step(self, text):
        self.left -= 1
        %s
        return f"got {len(text)}", len(text), self.left == 0
"""


@pytest.fixture
def with_game(project):
    def set_up(body=""):
        (project.path / "game.py").write_text(ENVIRONMENT % body)
        project.set_rows([{"prompt": "go", "level": level} for level in range(3)])
        return (
            f"environment={project.path / 'game.py'}:Game",
            "reward=null",
            "sampling={max_new_tokens: 90, stop: [a, e, i]}",
            "placement.train.micro_batch_tokens=200",
        )

    return set_up


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings", [[], ["sampling.top_k=20", "placement.generate.cache_tokens=208"]], ids=" ".join
)
def test_training_on_an_environments_turns_matches_torch(project, train, with_game, settings):
    run = train(*with_game(), "steps=2", "optimizer={name: sgd, lr: 0.3}", *settings)
    tokenizer = tiny.make_tokenizer()
    for sample in (sample for sample in run.samples if sample["finish"] == "stop"):
        turns = split_turns(sample, tokenizer)
        lengths = [
            len(tokenizer.decode(tokenizer(turn).input_ids, skip_special_tokens=True))
            for turn in turns[::2]
        ]
        assert turns[1::2] == [f"got {length}" for length in lengths[:2]]
        assert sample["reward"] == sum(lengths)
        assert sample["prompt"] == f"<s>go {sample['row']}"
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    truth.replay(
        run,
        project.model,
        torch.optim.SGD(project.model.parameters()),
        sampling={"top_k": 20} if settings else {},
    )


def test_turns_are_the_same_in_any_layout(project, workers, with_game):
    settings = with_game("time.sleep(0.01 * self.level)")
    alone = project.train(*settings, "sampling.top_k=8")
    run = project.train(
        *settings, "sampling.top_k=8", "placement.generate={dp: 2, tp: 2, pp: 2}", on=workers
    )
    assert run.column("completion_ids") == alone.column("completion_ids")


def test_a_sampled_turn_is_never_rewritten(project, with_game):
    template = tiny.TEMPLATE.replace("m.content }}", "m.content.split('b')[-1] }}{{ eos_token }}")
    project.set_model("llama", template=template)
    run = project.train(*with_game(), "data.chat=true", "optimizer={name: sgd, lr: 0.3}")
    given = [
        split_turns(sample, tiny.make_tokenizer())[1]
        for sample in run.samples
        if not all(sample["mask"])
    ]
    assert given
    assert all(text.removeprefix("</s>").startswith("\nuser:got") for text in given)
    assert any(
        encode("b")[0] in sample["completion_ids"][: sample["mask"].index(False)]
        for sample in run.samples
        if not all(sample["mask"])
    )
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()))


@pytest.mark.parametrize(
    "fault", ["1 / 0", "time.sleep(600)", "__import__('os')._exit(1)", "return '', 1e999, True"]
)
def test_an_environment_that_fails_leaves_its_sample_out(project, with_game, fault):
    timeout = 2 if "sleep" in fault else 60
    run = project.train(
        *with_game(f"if self.level == 1: {fault}"), f"environment.timeout={timeout}"
    )
    assert all((sample["reward"] is None) == (sample["row"] == 1) for sample in run.samples)
    assert run.metrics[0]["failed_rewards"] == 4


def test_an_environment_that_never_works_ends_the_run(project, with_game):
    assert "Return (observation, reward, done)" in project.refusal(*with_game("return 1"))


def test_a_missing_column_that_reset_takes_is_refused(project, with_game):
    settings = with_game()
    project.set_rows([{"prompt": "go"}])
    assert "`reset` takes `level`, but" in project.refusal(*settings)


def test_each_turn_follows_the_format_in_sampling(project, with_game):
    run = project.train(*with_game(), "sampling.stop=[]", "sampling.regex='x[0-9]{1,3}'")
    for sample in run.samples:
        turns = split_turns(sample, tiny.make_tokenizer())[::2]
        assert [bool(re.fullmatch("x[0-9]{1,3}</s>", turn)) for turn in turns] == [True] * 3
    assert run.metrics[0]["logprob_gap"] == 0
