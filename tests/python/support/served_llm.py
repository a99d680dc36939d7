"""The prompt and the checks that the tests of a served language model share."""

import pytest
import torch

import tiny

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "the quick brown fox jumps over the lazy dog"
IDS = [tiny.BOS, *tiny.encode(PROMPT)]
ENDLESS = {"ignore_eos": True}
POSITIONS = 4096


def adapters(folder):
    return [f"--lora={name}={folder / name}" for name in ("some", "all")]


def draw(server, seed, tokens=60):
    settings = {"n": 1 + seed % 3, "seed": seed, "max_tokens": tokens, "logprobs": 0, "top_p": 0.9}
    # A replay must also resume a grammar, and the scoring of a prompt.
    extra = {"structured_outputs": {"regex": "([a-f][0-9] ){30}"}} if seed % 4 == 2 else ENDLESS
    settings["echo"] = seed % 4 == 1
    choices = server.complete(
        PROMPT[seed % 40 :], extra, model=("m", "some", "all")[seed % 3], **settings
    ).choices
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]


def log_probs(model, prompt, tokens, temperature=1, bias=0):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] + bias
    logits[:, tiny.KNOWN_IDS :] = -torch.inf
    return (logits / temperature).log_softmax(-1)


def assert_scores_prompt(model, prompt, logprobs):
    """Checks the entries that `echo` adds to a completion's `logprobs`."""
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    rows, end = log_probs(model, prompt[:1], prompt[1:]), len(prompt)
    expected = rows[torch.arange(end - 1), torch.tensor(prompt[1:], dtype=int)].tolist()
    assert logprobs.token_logprobs[1:end] == pytest.approx(expected, abs=1e-4)
    likeliest = [max(top.values()) for top in logprobs.top_logprobs[1:end]]
    assert likeliest == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)


def assert_greedy(model, prompt, choice):
    expected = log_probs(model, prompt, choice.token_ids)
    assert choice.token_ids == expected.argmax(-1).tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
