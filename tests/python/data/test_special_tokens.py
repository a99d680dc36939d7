"""BOS, end tokens, padding and stop strings in prompts and samples."""

import pytest

import tiny
from tiny import BOS, EOS, encode

CHAT = [{"role": "user", "content": "hi"}]
RENDERED = "user:hi\nassistant:"


def prompt_ids(project, prompt, *overrides):
    project.set_rows([{"prompt": prompt}])
    return project.train(*overrides).samples[0]["prompt_ids"]


def test_end_tokens_are_trained_on_when_they_are_also_padding(project):
    project.set_model("llama", pad="</s>")
    project.set_rows([{"prompt": "a"}])
    project.set_reward(
        "def score(completions):\n    return [2.0**i for i in range(len(completions))]"
    )
    run = project.train("batch.samples=16", "sampling.max_new_tokens=60")
    stopped = [sample for sample in run.samples if sample["finish"] == "stop"]
    assert stopped
    assert all(
        sample["completion_ids"].index(EOS) == len(sample["logprobs"]) - 1 for sample in stopped
    )
    advantages = [s["advantage"] for s in run.samples for _ in s["completion_ids"]]
    assert run.metrics[0]["loss"] == pytest.approx(-sum(advantages) / len(advantages))


def test_a_chat_has_one_bos_when_template_and_tokenizer_both_add_one(project):
    assert prompt_ids(project, CHAT) == [BOS, *encode(RENDERED)]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert prompt_ids(project, in_parts) == [BOS, *encode(RENDERED)]
    assert prompt_ids(project, "hi", "data.chat=true") == [BOS, *encode(RENDERED)]


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", "<s><s>hi"])
def test_a_plain_prompt_has_one_bos(project, prompt):
    assert prompt_ids(project, prompt) == [BOS, *encode("hi")]


def test_a_tokenizer_needs_neither_bos_nor_padding(project):
    project.set_model("llama", bos=False, pad=None)
    project.set_rows([{"prompt": "h"}])
    run = project.train()
    assert run.samples[0]["prompt_ids"] == encode("h")
    assert run.metrics[0]["grad_norm"] > 0


def test_completions_of_only_an_end_token_give_complete_metrics(project):
    project.edit_json("generation_config.json", eos_token_id=list(range(tiny.KNOWN_IDS)))
    run = project.train()
    assert {(len(s["completion_ids"]), s["finish"]) for s in run.samples} == {(1, "stop")}
    assert None not in run.metrics[0].values()


def test_a_rows_tools_and_variables_reach_the_template(project):
    project.set_model("llama", template="{{ tools[0].name }}{% if not think %}no{% endif %}")
    project.set_rows(
        [{"prompt": CHAT, "tools": [{"name": "add"}], "chat_template_kwargs": {"think": True}}]
    )
    assert project.train().samples[0]["prompt_ids"] == encode("add")


def test_a_reply_that_has_begun_is_continued(project):
    chat = [*CHAT, {"role": "assistant", "content": "so"}]
    assert prompt_ids(project, chat) == [BOS, *encode(RENDERED + "so")]


def test_every_end_id_ends_a_sample_unless_ignored(project):
    ends = {EOS, *encode("ab")}
    project.edit_json("generation_config.json", eos_token_id=encode("ab"), do_sample=True, top_k=1)
    samples = project.train("batch.samples=32").samples
    assert {s["completion_ids"][-1] for s in samples if s["finish"] == "stop"} == ends
    assert not any(ends & set(s["completion_ids"][:-1]) for s in samples)
    assert {
        len(s["completion_ids"]) for s in project.train("sampling.ignore_eos=true").samples
    } == {12}


def test_ids_that_the_tokenizer_lacks_are_never_sampled(project):
    samples = project.train("batch.samples=32", "sampling.temperature=10").samples
    assert {token for s in samples for token in s["completion_ids"]} == set(range(tiny.KNOWN_IDS))


def test_a_stop_string_ends_a_sample_where_it_is_complete(project):
    settings = ("sampling.ignore_eos=true", "sampling.max_new_tokens=30")
    free = project.train(*settings).samples
    ids = next(s["completion_ids"][4:7] for s in free if min(s["completion_ids"][4:7]) > EOS)
    stop = tiny.make_tokenizer().decode(ids)
    stopped = project.train(
        *settings, f"sampling.stop=[{stop!r}, zzzzzzzzzzzz]".replace("'", '"')
    ).samples
    for before, after in zip(free, stopped, strict=True):
        tokens = before["completion_ids"]
        end = next((n for n in range(3, 31) if tokens[n - 3 : n] == ids), None)
        assert after["completion_ids"] == tokens[:end]
        assert after["finish"] == ("stop" if end else "length")
