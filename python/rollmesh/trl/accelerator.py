"""The few members of Accelerate's `Accelerator` that scripts use through `trainer.accelerator`."""

import builtins
from typing import Any, TypeVar

from rollmesh.trl.configs import BaseConfig

T = TypeVar("T")


class Accelerator:
    def __init__(self, args: BaseConfig) -> None:
        self.device = args.device
        self.process_index = args.process_index
        self.num_processes = args.world_size
        self.is_main_process = self.is_local_main_process = args.process_index == 0

    def print(self, *values: object, **options: Any) -> None:
        if self.is_main_process:
            builtins.print(*values, **options)

    def unwrap_model(self, model: T) -> T:
        return model

    def wait_for_everyone(self) -> None:
        """Returns at once. The processes meet in `train` and `evaluate`, and only the main one has
        any results."""
