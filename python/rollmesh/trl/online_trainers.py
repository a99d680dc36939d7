"""TRL's trainers that sample completions and score them: GRPO and RLOO."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import transformers

from rollmesh.config.fields import Tree
from rollmesh.config.objects import name_callable
from rollmesh.errors import InputError
from rollmesh.trl.base_trainer import NO_OPTIMIZERS, BaseTrainer
from rollmesh.trl.configs import GRPOConfig, OnlineConfig, RLOOConfig
from rollmesh.trl.online_settings import translate_grpo, translate_online, translate_rloo
from rollmesh.trl.settings import merge

Config = TypeVar("Config", bound=OnlineConfig)

# TRL sets no limit, and one call may score a whole batch with a slow judge.
_TIMEOUT_SECONDS = 3600


class _OnlineTrainer(BaseTrainer[Config]):
    _algorithm = "grpo"

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.reward_funcs = _as_list(given["reward_funcs"])
        self._reward_tokenizers = _as_list(given["reward_processing_classes"]) or [None] * len(
            self.reward_funcs
        )
        super().__init__(given)

    def _has_reference(self) -> bool:
        return self.args.beta != 0

    def _translate(self, inputs: Path) -> Tree:
        rewards = [
            self._translate_reward(reward, inputs, index) | {"weight": weight}
            for index, (reward, weight) in enumerate(
                zip(self.reward_funcs, self._list_weights(), strict=True)
            )
        ]
        return translate_online(self.args) | {"reward": rewards, "reward_processes": 0}

    def _translate_reward(self, reward: Any, inputs: Path, index: int) -> Tree:
        if isinstance(reward, str | os.PathLike):
            return {"model": reward}
        if hasattr(reward, "save_pretrained"):
            return {"model": _find_reward_folder(reward, inputs, index)}
        if not callable(reward):
            raise InputError(
                f"`reward_funcs` has a {type(reward).__name__}. Give functions or models."
            )

        def call(**arguments: object) -> object:
            return reward(**arguments | {"trainer_state": self.state})

        call.__name__ = name_callable(reward)
        return {"function": call, "per": "batch", "timeout": _TIMEOUT_SECONDS}

    def _write_inputs(self, inputs: Path, *, trains: bool) -> None:
        super()._write_inputs(inputs, trains=trains)
        for index, (reward, tokenizer) in enumerate(
            zip(self.reward_funcs, self._reward_tokenizers, strict=True)
        ):
            if hasattr(reward, "save_pretrained"):
                folder = _find_reward_folder(reward, inputs, index)
                reward.save_pretrained(folder)
                (
                    tokenizer or transformers.AutoTokenizer.from_pretrained(reward.name_or_path)
                ).save_pretrained(folder)
            elif tokenizer is not None and not callable(reward):
                raise InputError(
                    f"`reward_processing_classes` has a tokenizer for {reward}, which is given by "
                    "name and uses its own. Load that model, or remove the tokenizer."
                )

    def _list_weights(self) -> list[float]:
        count = len(self.reward_funcs)
        weights = self.args.reward_weights or [1.0] * count
        for name, entries in (
            ("reward_weights", weights),
            ("reward_processing_classes", self._reward_tokenizers),
        ):
            if len(entries) != count:
                raise InputError(f"`{name}` must have an entry for each of the {count} rewards.")
        return weights

    def _list_reward_weights(self) -> dict[str, float]:
        return dict(zip(map(_name_reward, self.reward_funcs), self._list_weights(), strict=True))


class GRPOTrainer(_OnlineTrainer[GRPOConfig]):
    _config_class = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: transformers.TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: object = NO_OPTIMIZERS,
        quantization_config: object = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., object]] | None = None,
        rollout_func: object = None,
        environment_factory: Callable[[], object] | None = None,
    ) -> None:
        self.tools = list(tools or ())
        self._environment_factory = environment_factory
        if environment_factory and train_dataset is None and isinstance(args, GRPOConfig):
            if args.max_steps <= 0:
                raise InputError("without a `train_dataset`, the run needs `max_steps`. Set it.")
            train_dataset = [{}] * (args.generation_batch_size or 1)
        super().__init__(locals())

    def _translate(self, inputs: Path) -> Tree:
        own = translate_grpo(self.args)
        own["tools"] = [{"function": tool, "timeout": _TIMEOUT_SECONDS} for tool in self.tools]
        if isinstance(self._environment_factory, Mapping):
            raise InputError("`environment_factory` is a dict. Give one factory for all rows.")
        if self._environment_factory:
            own["environment"] = {
                "function": self._environment_factory,
                "style": "tools",
                "timeout": _TIMEOUT_SECONDS,
            }
            own["data"] = {"map": _add_empty_prompt}
        return merge(super()._translate(inputs), own)


class RLOOTrainer(_OnlineTrainer[RLOOConfig]):
    _config_class = RLOOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: transformers.TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: object = NO_OPTIMIZERS,
        quantization_config: object = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(locals())

    def _translate(self, inputs: Path) -> Tree:
        return merge(super()._translate(inputs), translate_rloo(self.args))


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _name_reward(reward: Any) -> str:
    name = getattr(reward, "name_or_path", reward)
    return (
        Path(name).name or "model" if isinstance(name, str | os.PathLike) else name_callable(reward)
    )


def _find_reward_folder(model: Any, inputs: Path, index: int) -> Path:
    """The folder's name becomes the reward's name in the metrics."""
    return inputs / f"reward-{index}" / _name_reward(model)


def _add_empty_prompt(row: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's `reset` may give the whole prompt."""
    return {} if "prompt" in row else {"prompt": [{"role": "user", "content": ""}]}
