"""Keeps old log-probabilities for `Policy.train`, on kernels that are not batch-invariant.

On such kernels, the sampler's and the trainer's log-probabilities differ slightly. So the
importance ratio's denominator is the trainer's own, under the weights that generated the sample. An
update replaces those weights, so it first scores every sample that a later update may be given.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

from rollmesh._engine import core
from rollmesh.trainer.sample import Sample, make_prompt


class OldLogProbs:
    """Tracks the samples that the current weights have generated, for as long as the user holds
    them."""

    def __init__(self, policy: core.DistributedModel) -> None:
        self._policy = policy
        self._version = policy.version
        self._groups: list[tuple[core.Prompt, list[weakref.ref[Sample]]]] = []

    def follow(self, groups: Iterable[Sequence[Sample]]) -> None:
        """Starts tracking the groups that `Policy.sample` is about to return."""
        self._forget_stale()
        self._groups += [
            (make_prompt(group[0]), [weakref.ref(sample) for sample in group]) for group in groups
        ]

    def train(
        self,
        samples: Sequence[Sample],
        distribution: core.Distribution,
        loss_config: core.LossConfig,
        groups: Sequence[core.Group],
        step: int,
        check: Callable[[], None],
    ) -> dict[str, float]:
        """Trains on `groups`, which hold `samples` in order, and stores the old log-probabilities
        of all tracked samples."""
        self._forget_stale()
        given = {id(sample) for sample in samples}
        sampled = [sample._sampled for sample in samples]
        waiting = []
        for prompt, references in self._groups:
            alive = (reference() for reference in references)
            others = [each._sampled for each in alive if each and id(each) not in given]
            if own := [each for each in others if each and not each.old_log_probs]:
                for each in own:
                    each.reward = 0  # the engine leaves out a sample that has no reward
                sampled += own
                waiting.append(core.Group(prompt, own))
        metrics, scores = core.train_and_score(
            self._policy, distribution, loss_config, groups, waiting, step, check
        )
        for scored, old in zip(sampled, scores, strict=True):
            assert scored
            scored.old_log_probs = old
        return metrics

    def _forget_stale(self) -> None:
        if self._version != self._policy.version:
            self._version, self._groups = self._policy.version, []
