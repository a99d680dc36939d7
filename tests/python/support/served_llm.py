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


def log_probs(model, prompt, tokens, temperature=1, bias=0):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] + bias
    logits[:, tiny.KNOWN_IDS :] = -torch.inf
    return (logits / temperature).log_softmax(-1)


def assert_greedy(model, prompt, choice):
    expected = log_probs(model, prompt, choice.token_ids)
    assert choice.token_ids == expected.argmax(-1).tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
