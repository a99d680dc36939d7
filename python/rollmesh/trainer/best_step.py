"""Ranks a run's evaluations by `eval.best`."""

import math
from collections.abc import Container, Mapping
from typing import Any

from rollmesh.config.training import EvalConfig
from rollmesh.errors import InputError, suggest


class UnknownMetricError(InputError):
    """No evaluation so far has the metric that `eval.best` names."""


class EvaluationRanking:
    """Without `eval.best`, no step is best and patience never runs out. An evaluation that lacks
    the metric ranks last."""

    def __init__(self, settings: EvalConfig, evaluations: Mapping[int, Mapping[str, Any]]) -> None:
        self._settings = settings
        self._scores: dict[int, float] = {}  # by step, in order; a higher one is better
        self._names = {name for each in evaluations.values() for name in _list_numbers(each)}
        for step, metrics in evaluations.items():
            self.add(step, metrics)

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not (name := self._settings.best):
            return
        self._names.update(_list_numbers(metrics))
        if name not in self._names:
            raise UnknownMetricError(
                f"`eval.best` is {name}, which is no held-out metric. "
                + suggest(name, sorted(self._names))
            )
        is_loss = name.rpartition("/")[2] in ("loss", "divergence")
        sign = -1 if (self._settings.best_is or ("lowest" if is_loss else "")) == "lowest" else 1
        value = metrics.get(name)
        self._scores[step] = (
            sign * value if value is not None and math.isfinite(value) else -math.inf
        )

    def find_best(self, among: Container[int | None]) -> int | None:
        """Returns the earliest of the best steps `among` those given."""
        steps = (step for step in self._scores if step in among)
        return max(steps, key=self._scores.__getitem__, default=None)

    @property
    def is_out_of_patience(self) -> bool:
        patience, best = self._settings.patience, self.find_best(self._scores)
        if patience is None or best is None:
            return False
        return sum(step > best for step in self._scores) >= patience


def _list_numbers(metrics: Mapping[str, Any]) -> list[str]:
    return [name for name, value in metrics.items() if not isinstance(value, list)]
