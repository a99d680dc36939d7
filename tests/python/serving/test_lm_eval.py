"""lm-evaluation-harness gives the same scores through the server as through transformers."""

import datasets
import pytest

from served_llm import PROMPT
from servers import KEY

WORDS = PROMPT.split()
ROWS = [
    {"text": " ".join(WORDS[: at + 1]), "choices": WORDS[at % 3 :: 3], "label": at % 3}
    for at in range(len(WORDS))
]


def make_task(kind, metric, **fields):
    return {
        "task": kind,
        "output_type": kind,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(ROWS)},
        "test_split": "test",
        "doc_to_text": "text",
        "metric_list": [{"metric": metric}],
    } | fields


def evaluate(kind, **arguments):
    """Returns the scores, and what the model has answered to each request."""
    import lm_eval.tasks

    until = {"until": [":"], "max_gen_toks": 12, "do_sample": False}
    tasks = [
        make_task("multiple_choice", "acc", doc_to_choice="choices", doc_to_target="label"),
        make_task("generate_until", "exact_match", doc_to_target="text", generation_kwargs=until),
        make_task("loglikelihood_rolling", "byte_perplexity", doc_to_text="", doc_to_target="text"),
    ]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    output = lm_eval.simple_evaluate(
        kind, arguments, tasks, batch_size=4, device="cpu", bootstrap_iters=0, task_manager=manager
    )
    scores = {
        key: value
        for task in output["results"].values()
        for key, value in task.items()
        if isinstance(value, float)
    }
    answers = [each["filtered_resps"] for task in output["samples"].values() for each in task]
    return scores, list(flatten(answers))


def flatten(value):
    if isinstance(value, list | tuple):
        for each in value:
            yield from flatten(each)
    else:
        yield value


def test_local_completions_scores_as_the_hf_model_does(thinking, thinker, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    same = {"add_bos_token": False, "max_length": 128}
    expected = evaluate("hf", pretrained=str(thinker), dtype="float32", **same)
    url = f"{thinking.url}/v1/completions"
    found = evaluate("local-completions", model="m", base_url=url, tokenizer=str(thinker), **same)
    assert len(expected[0]) == 3
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert found[1] == [
        pytest.approx(each, rel=1e-4) if isinstance(each, float) else each for each in expected[1]
    ]
