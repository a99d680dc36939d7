"""Warns when a step's metrics show that learning is in trouble."""

import collections
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_WINDOW_STEPS = 5
_QUIET_STEPS = 50  # the steps before a warning is repeated
# Rounding alone keeps `logprob_gap` well below these values.
_MAX_GAP = {"float32": 0.01, "bfloat16": 1.0}


class Trouble(NamedTuple):
    kind: str
    text: str


class HealthMonitor:
    def __init__(
        self, dtype: str, samples_per_step: int, last_step: int, *, is_exact: bool = False
    ) -> None:
        self._is_exact = is_exact
        self._max_gap = 0 if is_exact else _MAX_GAP[dtype]
        self._samples_per_step = samples_per_step
        self._last_step = last_step
        self._recent: collections.deque[Mapping[str, float]] = collections.deque(
            maxlen=_WINDOW_STEPS
        )
        self._highest_entropy = 0.0
        self._warned_at: dict[str, float] = {}

    def review(self, metrics: Mapping[str, float]) -> Iterator[Trouble]:
        """Records a step's metrics, and yields the warnings that are due."""
        self._recent.append(metrics)
        step = metrics["step"]
        # The trends matter only with a reward. A student learns from every token of a sample that
        # was cut off, and takes its teacher's entropy.
        has_trend = "unscored_samples" in metrics and (
            len(self._recent) == _WINDOW_STEPS or step == self._last_step
        )
        for kind, text in (*self._faults(metrics), *(self._trends() if has_trend else ())):
            if step - self._warned_at.get(kind, -_QUIET_STEPS) >= _QUIET_STEPS:
                self._warned_at[kind] = step
                yield Trouble(kind, text)

    def _faults(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        if metrics.get("skipped_updates"):
            yield "gradient", "a gradient was not finite, and was not applied. Lower optimizer.lr."
        if metrics.get("critic/skipped_updates"):
            yield "critic", "a gradient of the critic's was not finite. Lower critic.lr."
        if not metrics.get("logprob_gap", 0) <= self._max_gap:
            meaning = (
                "though these kernels should agree exactly. This is a fault of Rollmesh or of the "
                "machine's memory. Please report it."
                if self._is_exact
                else "so training is off-policy. Try `dtype: float32`."
            )
            yield (
                "gap",
                (
                    "the trainer's log-probabilities differ from the sampler's by up to "
                    f"{metrics['logprob_gap']:.3g}, {meaning}"
                ),
            )

    def _trends(self) -> Iterator[tuple[str, str]]:
        def mean(key: str) -> float:
            return statistics.fmean(metrics.get(key, 0) for metrics in self._recent)

        if (unscored := mean("unscored_samples") / self._samples_per_step) >= 0.1:
            cause = _explain_unscored(mean("failed_episodes"), mean("failed_rewards"))
            yield (
                "rewards",
                f"{unscored:.0%} of recent samples got no reward, and were left out. {cause}",
            )
        # A group is flat if its rewards are all equal. Groups with no rewards count as flat too,
        # but the warning above covers those.
        if (share := mean("flat_groups")) >= 0.75 and unscored < 0.5:
            yield (
                "flat",
                (
                    f"in {share:.0%} of recent groups all samples got the same reward, so they "
                    "teach nothing. Check the reward, and that the task is neither too hard nor "
                    "too easy."
                ),
            )
        if (share := mean("cut_off")) > 0.5:
            yield (
                "cut off",
                (
                    f"{share:.0%} of recent samples were cut off before they ended. Raise "
                    "sampling.max_new_tokens, or set sampling.stop."
                ),
            )
        entropy = mean("entropy")
        self._highest_entropy = max(self._highest_entropy, entropy)
        if entropy < 0.1 * self._highest_entropy:
            yield (
                "entropy",
                (
                    f"entropy has fallen from {self._highest_entropy:.2f} to {entropy:.2f}, so "
                    "the model hardly explores. Unless the task is solved, lower optimizer.lr or "
                    "set loss.kl."
                ),
            )


def _explain_unscored(failed_episodes: float, failed_rewards: float) -> str:
    """Names the likeliest cause. `failed_rewards` includes the failed episodes."""
    if 2 * failed_episodes > failed_rewards:
        return (
            "The agent raised, timed out, died or got no answer from the model: see "
            "`failed_episodes` in metrics.jsonl."
        )
    if failed_rewards:
        return (
            "The reward raised or timed out, or was not finite: see `failed_rewards` in "
            "metrics.jsonl."
        )
    return "The reward gave None, or no turn ended in time for the environment to see it."
