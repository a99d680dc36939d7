"""Agents that are written with the official clients train exactly."""

import itertools
import json

import pytest
import transformers

from step_checks import LARGE_STEP, assert_gradient_of_autograd
from thinkers import use_thinker

SETTINGS = ("batch={rows: 2, samples: 4}", "sampling.max_new_tokens=80", LARGE_STEP)


@pytest.fixture
def train_agent(project, thinker, workers):
    use_thinker(project, thinker)

    def train(name, *settings, **args):
        module, _, function = name.rpartition(":")
        project.set_agent(f"from {module or 'client_agents'} import {function} as run")
        return project.train(*SETTINGS, f"agent.args={json.dumps(args)}", *settings, on=workers)

    return train


def assert_exact(project, run):
    (metrics,) = run.metrics
    assert (metrics["logprob_gap"], metrics["failed_episodes"]) == (0, 0)
    _, norm = assert_gradient_of_autograd(project, run, known_ids=project.model.config.vocab_size)
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert norm > 0


def list_shapes(run):
    """Returns, for each episode, the number of calls in each of its sequences."""
    episodes = itertools.groupby(run.samples, lambda line: (line["row"], line["sample"]))
    return [[len(line["calls"]) for line in lines] for _, lines in episodes]


def most_common(values):
    return max(values, key=values.count)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("chat", {}),
        ("streamed_chat", {}),
        ("sdk_agent:run", {"api": "responses"}),
        ("anthropic_agent:run", {}),
    ],
)
def test_a_conversation_is_one_sequence_with_the_gradient_of_autograd(
    project, train_agent, name, args
):
    run = train_agent(name, **args)
    assert_exact(project, run)
    shapes = list_shapes(run)
    assert most_common(shapes) == [2]
    assert all(len(shape) == 1 for shape in shapes)
    line = next(line for line in run.samples if len(line["calls"]) == 2)
    assert [(each["role"], each.get("sampled", False)) for each in line["messages"]] == [
        ("user", False),
        ("assistant", True),
        ("tool", False),
        ("assistant", True),
    ]


@pytest.mark.parametrize(
    ("name", "args"), [("chat", {"keeps_reasoning": False}), ("sdk_agent:run", {"api": "chat"})]
)
def test_a_history_without_its_reasoning_starts_a_new_sequence(project, train_agent, name, args):
    run = train_agent(name, **args)
    assert_exact(project, run)
    assert most_common(list_shapes(run)) == [1, 1]
    second = next(line for line in run.samples if line["sequence"] == 1)
    assert "<tool_call>" in second["prompt"]
    assert "<think>" not in second["prompt"]


def test_parallel_calls_train_their_common_call_once(project, train_agent):
    run = train_agent("branching")
    assert_exact(project, run)
    assert list_shapes(run) == [[2, 1, 1]] * 8
    first, *branches = run.samples[:3]
    start = len(first["prompt_ids"]) + first["calls"][1]["start"]
    context = (first["prompt_ids"] + first["completion_ids"])[:start]
    assert [each["prompt_ids"] for each in branches] == [context] * 2
    assert len({line["advantage"] for line in run.samples[:3]}) == 1


@pytest.mark.parametrize(
    "placement",
    [
        {"train": {"dp": 2, "pp": 2, "micro_batch_tokens": 256}, "generate": {"dp": 3}},
        {"train": {"workers": [0, 1], "tp": 2}, "generate": {"workers": [2, 3], "tp": 2}},
    ],
)
def test_episodes_train_exactly_in_any_layout(project, train_agent, placement):
    run = train_agent("branching", "agent.max_context=256", f"placement={json.dumps(placement)}")
    assert_exact(project, run)
    assert list_shapes(run) == [[2, 1, 1]] * 8


def test_a_continued_answer_keeps_ids_that_its_text_does_not_encode_to(
    project, thinker, train_agent
):
    run = train_agent("branching", "sampling={temperature: 4, max_new_tokens: 12}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(thinker)

    def is_canonical(ids):
        return tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) == ids

    firsts = [line for line in run.samples if line["sequence"] == 0]
    assert [len(line["calls"]) for line in firsts] == [2] * 8
    assert not all(is_canonical(line["completion_ids"]) for line in firsts)
    assert_exact(project, run)
