"""The online algorithms written plainly with transformers and autograd, a sample at a time."""

import copy
import dataclasses
import itertools
import math

import pytest
import torch
from transformers.generation import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tiny


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def logits_of(model, sample, known_ids):
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    return model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1, :known_ids]


def temperatures_of(sample, default):
    """Returns a column with each token's temperature, which an agent's call may set."""
    temperatures = torch.full((len(sample["completion_ids"]), 1), float(default))
    for call in sample.get("calls", ()):
        temperatures[call["start"] : call["end"]] = call["temperature"]
    return temperatures


def kept_ids(
    model, sample, known_ids, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, allowed=None
):
    """`allowed` takes the sample, and returns which tokens a grammar allows at each position."""
    scores = logits_of(model, sample, known_ids).detach() / temperatures_of(sample, temperature)
    if allowed:
        scores = scores.masked_fill(~allowed(sample), -torch.inf)
    if min_p:
        scores = MinPLogitsWarper(min_p)(None, scores)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores.isfinite()


def log_probs(model, sample, kept, temperature=1.0):
    logits = logits_of(model, sample, kept.shape[1]).masked_fill(~kept, -torch.inf)
    ids = torch.tensor(sample["completion_ids"])
    scaled = logits / temperatures_of(sample, temperature)
    return scaled.log_softmax(-1).gather(-1, ids[:, None])[:, 0]


def split_groups(samples):
    return [list(group) for _, group in itertools.groupby(samples, lambda s: (s["step"], s["row"]))]


def flatten(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def values_of(critic, sample):
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    hidden = critic.base_model(ids).last_hidden_state
    return critic.score(hidden)[0, len(sample["prompt_ids"]) - 1 : -1, 0]


def mask_of(sample):
    return torch.tensor(sample.get("mask", [True] * len(sample["completion_ids"])))


def divergence(kind, excess, ratio=1):
    k3 = (-excess).exp() + excess - 1
    return {
        "k1": excess,
        "k2": excess**2 / 2,
        "k3": k3,
        "k3-weighted": ratio * k3,
        "k3-clamped": k3.clamp(max=10),
    }[kind]


def teacher_divergences(kind, student, teacher, teacher_share=0.5):
    """Returns the divergence at each position, from the two models' logits."""
    p, q = (torch.distributions.Categorical(logits=each) for each in (student, teacher))
    kl = torch.distributions.kl_divergence
    if kind == "jensen-shannon":
        mixture = torch.distributions.Categorical(torch.lerp(p.probs, q.probs, teacher_share))
        return (1 - teacher_share) * kl(p, mixture) + teacher_share * kl(q, mixture)
    return kl(p, q) if kind == "reverse-kl" else kl(q, p)


@dataclasses.dataclass
class Maths:
    """An algorithm's settings and losses. The losses take the groups that `prepare` returns."""

    sampling: dict = dataclasses.field(default_factory=dict)
    known_ids: int = tiny.KNOWN_IDS
    max_new_tokens: int = 12
    baseline: str = "group"
    scale: str = "group"
    epsilon: float = 1e-6
    gamma: float = 1.0
    gae_lambda: float = 1.0
    overlong_tokens: int = 0
    kind: str = "clipped"
    aggregation: str = "token-mean"
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_dual: float = math.inf
    max_weight: float | None = None
    kl: float = 0.0
    kl_estimator: str = "k3"
    kl_in: str = "loss"
    entropy: float = 0.0
    value_clip: float = 0.2
    reward_clip: tuple = (-math.inf, math.inf)
    mask_cut_off: bool = False
    sapo_temperatures: tuple = (1.0, 1.05)
    teacher: torch.nn.Module | None = None
    divergence: str = "reverse-kl"
    teacher_share: float = 0.5
    distill: float = 1.0

    def log_probs(self, model, sample):
        temperature = self.sampling.get("temperature", 1.0)
        return log_probs(model, sample, sample["kept"], temperature)[mask_of(sample)]

    def divergences(self, model, sample):
        student, teacher = (
            logits_of(each, sample, self.known_ids) / self.sampling.get("temperature", 1.0)
            for each in (model, self.teacher)
        )
        every = teacher_divergences(self.divergence, student, teacher.detach(), self.teacher_share)
        return every[mask_of(sample)]

    @torch.no_grad()
    def prepare(self, samples, sampler_of, reference=None, critic=None):
        """Checks the sampled log-probs. Returns copies of the samples, grouped, with advantages."""
        samples = [dict(sample) for sample in samples]
        for sample in samples:
            sampler, mask = sampler_of(sample), mask_of(sample)
            sample["kept"] = (
                kept_ids(sampler, sample, self.known_ids, **self.sampling) | ~mask[:, None]
            )
            sample["old"] = torch.tensor(sample["logprobs"])[mask]
            torch.testing.assert_close(
                sample["old"], self.log_probs(sampler, sample), rtol=0, atol=2e-4
            )
            sample["reference"] = self.log_probs(reference, sample) if self.kl else sample["old"]
            sample["value"] = values_of(critic, sample)[mask] if critic else 0 * sample["old"]
            if self.teacher and sample["reward"] is None:
                sample["reward"] = 0
        groups = split_groups([sample for sample in samples if not sample.get("spare")])
        groups = [[sample for sample in group if sample["reward"] is not None] for group in groups]
        for group in groups:
            self._assign_advantages(group)
        if self.scale == "batch":
            every = torch.cat([sample["gain"] for group in groups for sample in group])
            for sample in itertools.chain(*groups):
                sample["gain"] = (sample["gain"] - every.mean()) / (every.var() + 1e-8).sqrt()
        elif self.scale.startswith("batch-"):
            of_rewards = self.scale == "batch-rewards"
            every = [
                self._token_rewards(sample).sum() if of_rewards else sample["gain"][0]
                for sample in itertools.chain(*groups)
            ]
            for sample in itertools.chain(*groups):
                sample["gain"] = sample["gain"] / (torch.stack(every).std() + self.epsilon)
        return groups

    def policy_loss(self, model, groups):
        samples = list(itertools.chain(*groups))
        return self._aggregate([self._token_losses(model, s) for s in samples], samples)

    def value_loss(self, critic, groups):
        losses, samples = [], list(itertools.chain(*groups))
        for sample in samples:
            new = values_of(critic, sample)[mask_of(sample)]
            bounded = new.clamp(
                sample["value"] - self.value_clip, sample["value"] + self.value_clip
            )
            losses.append(
                torch.maximum((new - sample["return"]) ** 2, (bounded - sample["return"]) ** 2) / 2
            )
        return self._aggregate(losses, samples)

    def _token_rewards(self, sample):
        weight = self.kl if self.kl_in == "reward" else 0
        rewards = -weight * divergence(
            self.kl_estimator, (sample["old"] - sample["reference"]).double()
        )
        excess = len(sample["completion_ids"]) - (self.max_new_tokens - self.overlong_tokens)
        lowest, highest = self.reward_clip
        rewards[-1] += min(max(sample["reward"], lowest), highest) - (
            excess / self.overlong_tokens if excess > 0 and self.overlong_tokens else 0
        )
        return rewards

    def _assign_to_episodes(self, group):
        """Compares an agent's episodes with each other, and likewise their calls."""

        def compare(reward, others):
            others = torch.tensor(others, dtype=torch.float64)
            return (reward - others.mean()) / (others.std() + self.epsilon)

        of_episodes = list({sample["sample"]: sample["reward"] for sample in group}.values())
        of_calls = [call.get("reward", 0) for sample in group for call in sample["calls"]]
        for sample in group:
            sample["gain"] = compare(sample["reward"], of_episodes) + torch.cat(
                [
                    compare(call.get("reward", 0), of_calls).expand(call["end"] - call["start"])
                    for call in sample["calls"]
                ]
            )

    def _assign_advantages(self, group):
        if group and "calls" in group[0] and self.baseline == "group":
            self._assign_to_episodes(group)
            return
        rewards = [self._token_rewards(sample) for sample in group]
        totals = torch.tensor([each.sum() for each in rewards])
        for sample, own in zip(group, rewards, strict=True):
            if self.baseline in ("none", "critic"):
                value = sample["value"].double()
                errors = own + self.gamma * torch.cat([value[1:], torch.zeros(1)]) - value
                decay = (self.gamma * self.gae_lambda) ** torch.arange(len(own))
                gain = torch.stack(
                    [errors[t:] @ decay[: len(own) - t].double() for t in range(len(own))]
                )
                sample["return"] = gain + value
            elif self.baseline == "leave-one-out":
                gain = own.sum() - (totals.sum() - own.sum()) / (len(group) - 1)
            else:
                gain = own.sum() - totals.mean()
            sample["gain"] = gain.expand(len(own)) / (
                totals.std() + self.epsilon if self.scale == "group" else 1
            )

    def _token_losses(self, model, sample):
        new, gain = self.log_probs(model, sample), sample["gain"]
        pool = {"gspo": torch.mean, "sequence": torch.sum}.get(self.kind, torch.clone)
        ratio = pool(new - sample["old"]).exp()
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.kind == "cispo":
            loss = -bounded.detach() * gain * new
        elif self.kind == "sapo":
            softness = torch.where(gain > 0, *self.sapo_temperatures)
            loss = -gain * (softness * (ratio - 1)).sigmoid() * 4 / softness
        elif self.max_weight:
            loss = -ratio.detach().clamp(max=self.max_weight) * gain * (new - new.detach()).exp()
        else:
            loss = -torch.minimum(ratio * gain, bounded * gain)
            loss = torch.where(gain < 0, torch.minimum(loss, gain.abs() * self.clip_dual), loss)
        if self.kind == "sequence":  # The sample has one term, which its tokens share.
            loss = loss / len(new)
        if self.teacher:
            loss = loss + self.distill * self.divergences(model, sample)
        if self.kl_in == "loss":
            own_ratio = (new - (new.detach() if self.max_weight else sample["old"])).exp()
            excess = new - sample["reference"]
            loss = loss + self.kl * divergence(self.kl_estimator, excess, own_ratio)
        if self.entropy:
            logits = logits_of(model, sample, self.known_ids).masked_fill(
                ~sample["kept"], -torch.inf
            )
            policy = torch.distributions.Categorical(
                logits=logits / self.sampling.get("temperature", 1.0)
            )
            loss = loss - self.entropy * policy.entropy()[mask_of(sample)]
        return loss

    def _aggregate(self, losses, samples):
        kept = [not self.mask_cut_off or sample["finish"] != "length" for sample in samples]
        if self.aggregation == "token-mean":
            return torch.cat(list(itertools.compress(losses, kept))).mean()
        losses = [loss * is_kept for loss, is_kept in zip(losses, kept, strict=True)]
        reduce = torch.mean if self.aggregation == "seq-mean-token-mean" else torch.sum
        divisor = self.max_new_tokens if self.aggregation.endswith("norm") else 1
        return torch.stack([reduce(loss) for loss in losses]).mean() / divisor


def descend(optimizer, loss, lr, max_norm):
    """Takes one optimiser step, and returns the loss and the gradient's norm."""
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()
    return loss.item(), norm.item()


def assert_logged(metrics, results, prefix=""):
    loss, norm = torch.tensor(results).mean(0).tolist()
    assert metrics[f"{prefix}loss"] == pytest.approx(loss, rel=1e-4, abs=1e-4)
    assert metrics[f"{prefix}grad_norm"] == pytest.approx(norm, rel=1e-3)


def assert_same_change(actual, expected, start):
    change = flatten(expected) - flatten(start)
    assert (flatten(actual) - flatten(expected)).norm() < 1e-3 * change.norm()


def merged(model):
    return (
        copy.deepcopy(model).merge_and_unload()
        if hasattr(model, "merge_and_unload")
        else copy.deepcopy(model)
    )


def split_updates(groups, updates, splits_groups):
    """Returns each update's groups."""
    if splits_groups:
        groups = [[sample] for sample in itertools.chain(*groups)]
    ends = sorted({math.ceil(len(groups) * part / updates) for part in range(updates + 1)})
    return [groups[first:end] for first, end in itertools.pairwise(ends)]


def replay(
    run,
    model,
    optimizer,
    *,
    updates=1,
    iterations=1,
    splits_groups=False,
    max_norm=1.0,
    critic=None,
    reference=None,
    **settings,
):
    """Trains `model` on the run's samples, and checks the run's logs and weights on the way."""
    maths = Maths(**settings)
    versions = [merged(model)]
    critic_optimizer = critic and type(optimizer)(critic.parameters(), weight_decay=0)
    for metrics in run.metrics:
        samples = [sample for sample in run.samples if sample["step"] == metrics["step"]]
        groups = maths.prepare(
            samples,
            lambda s: versions[s.get("versions", [-1])[0]],
            reference or versions[0],
            critic,
        )
        results, critic_results = [], []
        for part in split_updates(groups, updates, splits_groups) * iterations:
            results.append(
                descend(optimizer, maths.policy_loss(model, part), metrics["lr"], max_norm)
            )
            versions.append(merged(model))
            if critic:
                loss = maths.value_loss(critic, part)
                critic_results.append(
                    descend(critic_optimizer, loss, metrics["critic/lr"], max_norm)
                )
        assert_logged(metrics, results)
        if critic:
            assert_logged(metrics, critic_results, "critic/")
    assert_same_change(run.model(), versions[-1], versions[0])
