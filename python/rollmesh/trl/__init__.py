"""TRL's trainers and their configs, as a translation onto `rollmesh.Trainer`.

TRL's helpers for scripts, such as `TrlParser`, train nothing. They are handed on from TRL if that
is installed, so that a script's one import can move here whole.
"""

import importlib
import importlib.util

from rollmesh.trl.configs import DPOConfig, GRPOConfig, RewardConfig, RLOOConfig, SFTConfig
from rollmesh.trl.offline_trainers import DPOTrainer, RewardTrainer, SFTTrainer
from rollmesh.trl.online_trainers import GRPOTrainer, RLOOTrainer

__all__ = [
    "DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer",
    "RewardConfig", "RewardTrainer", "SFTConfig", "SFTTrainer",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(f"module 'rollmesh.trl' has no attribute {name!r}")
    # `from ... import` would replace the message of an AttributeError with its own.
    if name.endswith("Callback") and name != "RichProgressCallback":
        raise ImportError(
            f"rollmesh.trl has no {name}, which needs the model in this process. Remove it."
        )
    if name.endswith("Trainer"):
        trainers = ", ".join(each for each in __all__ if each.endswith("Trainer"))
        raise ImportError(f"rollmesh.trl has no {name}. It has {trainers}.")
    if not importlib.util.find_spec("trl"):
        raise ImportError(f"rollmesh.trl has no {name} of its own. For TRL's, `pip install trl`.")
    return getattr(importlib.import_module("trl"), name)
