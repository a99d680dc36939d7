"""What an agent's settings, prompts and results do to a step."""

import gc
import statistics
import sys
from types import FunctionType

import pytest
import torch

import rollmesh
import tiny
import truth
from http_agents import write_agent
from projects import PROMPTS, finish
from rollmesh.agents.episodes import AgentEpisode
from step_checks import LARGE_STEP, assert_gradient_of_autograd

PAGE_TOKENS = 16
TWO_CALLS = """
    first = complete(prompt)
    second = complete(prompt + first["text"] + " and")
    return score(first) + score(second)
"""


@pytest.fixture
def train_agent(project, workers):
    def train(body, *settings):
        project.set_agent(write_agent(body))
        return project.train("agent.processes=4", *settings, on=workers)

    return train


def assert_exact(project, run, **settings):
    assert (run.metrics[0]["logprob_gap"], run.metrics[0]["failed_episodes"]) == (0, 0)
    assert assert_gradient_of_autograd(project, run, **settings)[1] > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_next"])
def test_a_longer_prompt_continues_a_completion(project, train_agent, family):
    project.set_model(family)
    run = train_agent(TWO_CALLS, LARGE_STEP, "sampling.ignore_eos=true")
    assert [len(calls) for calls in run.column("calls")] == [2] * 16
    assert_exact(project, run)


def test_a_continued_call_finds_the_earlier_answer_in_the_cache(train_agent):
    body = """
    first = complete(prompt, ignore_eos=True)
    usage = complete(prompt + first["text"] + " and", max_tokens=1)["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    """
    run = train_agent(body, "sampling.max_new_tokens=70", "batch={rows: 1, samples: 2}")
    assert [0 < reward <= PAGE_TOKENS + len(" and") for reward in run.column("reward")] == [
        True
    ] * 2


def count_bytes(root):
    """Returns the size of all objects that `root` reaches, other than through code."""
    sizes, waiting = {}, [root]
    while waiting:
        if id(each := waiting.pop()) not in sizes and not isinstance(each, type | FunctionType):
            sizes[id(each)] = sys.getsizeof(each)
            waiting += gc.get_referents(each)
    return sum(sizes.values())


@pytest.mark.parametrize(
    "body",
    [
        """
    text = "abc " * 900
    for _ in range(8):
        text += complete(text)["text"] + " and"
    return 1
    """,
        """
    chat = [{"role": "user", "content": f"{number} " + "abc " * 15} for number in range(50)]
    for _ in range(8):
        chat += [post("chat/completions", messages=chat)["message"], chat[0]]
    return 1
    """,
    ],
    ids=["text", "chat"],
)
def test_the_calls_of_an_episode_store_their_conversation_once(
    project, train_agent, monkeypatch, body
):
    describe, kept = AgentEpisode.describe_calls, []
    monkeypatch.setattr(
        AgentEpisode, "describe_calls", lambda each: kept.append(describe(each)) or kept[-1]
    )
    project.set_model("llama", {"max_position_embeddings": 8192})
    run = train_agent(
        body, "batch={rows: 1, samples: 2}", "sampling.max_new_tokens=2", "agent.max_context=4608"
    )
    assert [len(calls) for calls in run.column("calls")] == [8] * 2
    assert count_bytes(kept[0]) < 2 * count_bytes(kept[0][0])


def test_each_call_is_trained_at_its_own_temperature(project, train_agent):
    body = """
    first = complete(prompt, temperature=0.5, top_k=9, max_tokens=3)
    second = complete(prompt + first["text"] + " and", temperature=1.5, top_k=9, max_tokens=99)
    complete("a judge", temperature=0)
    return score(first) + score(second)
    """
    run = train_agent(body, LARGE_STEP, "sampling.ignore_eos=true")
    assert [
        [(call["temperature"], call["end"] - call["start"]) for call in calls]
        for calls in run.column("calls")
    ] == [[(0.5, 3), (1.5, 12)]] * 16
    assert_exact(project, run, sampling={"top_k": 9})


def test_sub_agents_may_have_no_token_in_common(project, train_agent):
    body = """
    return sum(score(complete(ids)) for ids in ([5, 6], [7], [5, 6, 8]))
    """
    run = train_agent(body, LARGE_STEP)
    assert {tuple(ids) for ids in run.column("prompt_ids")} >= {(7,), (5, 6)}
    assert_exact(project, run)


def test_a_call_has_its_own_reward_besides_its_episode(project, train_agent):
    body = """
    first = complete(prompt)
    second = complete(prompt + first["text"] + " and")
    return {"reward": score(second), "call_rewards": {first["id"]: score(first)}, "score": 99}
    """
    run = train_agent(body, LARGE_STEP)
    assert any(len(set(each)) > 2 for each in run.column("advantages"))
    assert [value for name, value in run.metrics[0].items() if name.endswith("/score")] == [99]
    assert max(run.column("reward")) < 7
    assert_exact(project, run)


def test_a_reward_function_scores_the_transcript(project, train_agent):
    project.set_reward(
        "def score(completions, prompts): return [len(c) - len(prompts[0]) for c in completions]"
    )
    body = """
    return prompt + complete(prompt, ignore_eos=True, max_tokens=5)["text"].replace(" ", "")
    """
    run = train_agent(body, f"reward={project.path / 'reward.py'}:score")
    expected = [len(text.replace(" ", "")) for text in run.column("completion")]
    assert run.column("reward") == expected


def test_refused_requests_leave_the_episode_running(train_agent):
    body = """
    errors = [complete("a" * 70), complete(prompt, presence_penalty=1)]
    answers = [complete(prompt), complete(prompt)]
    errors.append(complete(prompt))
    api_key += "x"
    errors.append(complete(prompt))
    assert [(each["status"], each["code"] or each["param"]) for each in errors] == [
        (400, "context_length_exceeded"),
        (400, "presence_penalty"),
        (400, "max_calls_exceeded"),
        (401, "invalid_api_key"),
    ], errors
    return sum(map(score, answers))
    """
    (metrics,) = train_agent(body, "agent={max_context: 64, max_calls: 2}").metrics
    assert (metrics["failed_episodes"], metrics["calls"]) == (0, 2)


def test_the_key_of_an_ended_episode_is_dead(project, train_agent):
    body = """
    answer, earlier = complete(prompt), globals().get("earlier")
    globals()["earlier"] = complete
    return {"reward": score(answer), "status": earlier(prompt)["status"] if earlier else 401}
    """
    (metrics,) = train_agent(body).metrics
    assert [value for name, value in metrics.items() if name.endswith("status")] == [401]
    assert metrics["failed_episodes"] == 0


def test_ppo_with_a_reference_follows_autograd(project, train_agent):
    settings = ("algorithm=ppo", "loss.kl=0.1", "optimizer={name: sgd, lr: 0.1}", "critic.lr=0.1")
    run = train_agent(TWO_CALLS, *settings, "steps=2")
    critic = tiny.make_classifier(project.model, zero=True)
    optimizer = torch.optim.SGD(project.model.parameters())
    maths = {"baseline": "critic", "scale": "batch", "gae_lambda": 0.95, "kl": 0.1}
    truth.replay(
        run, project.model, optimizer, critic=critic, kl_in="reward", kl_estimator="k1", **maths
    )


def test_an_agent_is_distilled_without_a_reward(project, train_agent):
    teacher = tiny.make_model("llama", hidden_size=24)
    teacher.save_pretrained(project.path / "teacher")
    tiny.make_tokenizer().save_pretrained(project.path / "teacher")
    body = "    complete(prompt + complete(prompt)['text'] + ' and')"
    run = train_agent(body, LARGE_STEP, "algorithm=distill", f"teacher={project.path / 'teacher'}")
    assert_exact(project, run, teacher=teacher)


def test_a_greedy_evaluation_scores_the_answer_and_not_its_judge(project, train_agent):
    body = """
    complete("a judge reads " + prompt + complete(prompt)["text"], temperature=0)
    """
    held_out = (f"data.eval={project.path / 'rows.jsonl'}", "eval.temperature=0")
    run = train_agent(body, f"reward={project.path / 'reward.py'}:score", *held_out)
    lines = run.read("eval_samples.jsonl")
    assert [[call["temperature"] for call in line["calls"]] for line in lines] == [[0]] * 10
    assert not any("judge" in line["prompt"] for line in lines)


def test_an_agent_is_evaluated_without_training(project):
    project.set_agent(write_agent("    return complete(prompt) and len(prompt)"))
    settings = [f"data.eval={project.path / 'rows.jsonl'}", "agent.processes=2", "device=cpu"]
    result = rollmesh.evaluate(project.recipe, settings)
    assert result["reward"] == pytest.approx(statistics.mean(map(len, PROMPTS)))


def test_the_preview_shows_the_arguments_without_secrets(project):
    project.set_agent("def run(prompt, base_url, api_key, search_key): pass")
    _, out, _ = finish(project.command("data", "recipe.yaml", "agent.args.search_key=Zq81x7Pw"))
    assert '{"prompt": "a", "search_key": "<hidden>"}' in out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def run(prompt): pass", "must take `base_url` and `api_key`"),
        ("def run(question, base_url, api_key): pass", "takes `question`, but"),
        ("import no_such_module", "no_such_module"),
        ("def run(base_url, api_key): return 1", "without an answer from the model"),
    ],
)
def test_a_mistake_in_the_agent_is_named(project, source, message):
    project.set_agent(source)
    assert message in project.refusal("agent.processes=2")
