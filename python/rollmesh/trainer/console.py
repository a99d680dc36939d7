"""The callback that prints a run's steps, evaluations and health warnings on stderr."""

from typing import Any

from rollmesh.system.progress import Progress
from rollmesh.trainer.callbacks import Callback, Metrics, RunState
from rollmesh.trainer.health import HealthMonitor


class ConsoleLogger(Callback):
    def __init__(self, progress: Progress, health: HealthMonitor) -> None:
        self._progress = progress
        self._health = health

    def on_step_end(self, state: RunState, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        self._progress.show_step(metrics)
        for warning in self._health.review(metrics):
            self._progress.warn(warning.text)

    def on_evaluate(self, state: RunState, metrics: Metrics) -> None:
        self._progress.show_evaluation(metrics)
