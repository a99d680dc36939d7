"""GRPO written plainly with transformers and autograd, one unpacked sample at a time."""

import copy
import itertools
import math

import pytest
import torch
from transformers.generation import TopKLogitsWarper, TopPLogitsWarper

import tiny


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def logits_of(model, sample, known_ids):
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    return model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1, :known_ids]


def kept_ids(model, sample, known_ids, temperature=1.0, top_k=0, top_p=1.0):
    scores = logits_of(model, sample, known_ids).detach() / temperature
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores.isfinite()


def log_probs(model, sample, kept, temperature=1.0):
    logits = logits_of(model, sample, kept.shape[1]).masked_fill(~kept, -torch.inf)
    ids = torch.tensor(sample["completion_ids"])
    return (logits / temperature).log_softmax(-1).gather(-1, ids[:, None])[:, 0]


def split_groups(samples):
    return [list(group) for _, group in itertools.groupby(samples, lambda s: (s["step"], s["row"]))]


def grpo_loss(
    model, groups, kept, *, temperature=1.0, reference=None, kl=0.0, aggregation="token-mean"
):
    """`kept` maps a sample's id() to the ids that its sampler could draw."""
    losses = []
    for group in groups:
        scored = [sample for sample in group if sample["reward"] is not None]
        rewards = torch.tensor([sample["reward"] for sample in scored], dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for sample, advantage in zip(scored, advantages.tolist(), strict=True):
            new = log_probs(model, sample, kept[id(sample)], temperature)
            ratio = (new - torch.tensor(sample["logprobs"])).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            if kl:
                difference = (
                    log_probs(reference, sample, kept[id(sample)], temperature).detach() - new
                )
                loss = loss + kl * (difference.exp() - difference - 1)
            losses.append(loss)
    if aggregation == "token-mean":
        return torch.cat(losses).mean()
    reduce = torch.mean if aggregation == "seq-mean-token-mean" else torch.sum
    return torch.stack([reduce(loss) for loss in losses]).mean()


def flatten(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def replay(run, model, optimizer, *, updates=1, max_norm=1.0, sampling=None, **loss):
    """Trains `model` on the run's samples, and checks the run's logs on the way."""
    sampling = sampling or {}
    temperature = sampling.get("temperature", 1.0)
    reference = copy.deepcopy(model)
    for metrics in run.metrics:
        samples = [sample for sample in run.samples if sample["step"] == metrics["step"]]
        kept = {id(s): kept_ids(model, s, tiny.KNOWN_IDS, **sampling) for s in samples}
        for sample in samples:
            expected = log_probs(model, sample, kept[id(sample)], temperature).tolist()
            assert sample["logprobs"] == pytest.approx(expected, abs=2e-4)
        groups = split_groups(samples)
        size = math.ceil(len(groups) / updates)
        losses = []
        optimizer.param_groups[0]["lr"] = metrics["lr"]
        for first in range(0, len(groups), size):
            optimizer.zero_grad()
            part = groups[first : first + size]
            value = grpo_loss(
                model, part, kept, temperature=temperature, reference=reference, **loss
            )
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            losses.append(value.item())
        assert metrics["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)

    expected = flatten(model) - flatten(reference)
    assert (run.change(reference) - expected).norm() < 1e-3 * expected.norm()
