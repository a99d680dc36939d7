"""TRL's trainers for rows that hold their answers: SFT, DPO and reward models."""

import os
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

import transformers

from rollmesh.config.fields import Tree
from rollmesh.config.training import PreferenceLoss
from rollmesh.errors import InputError
from rollmesh.system.run_files import ADAPTER, MODEL
from rollmesh.trl.arguments import choose, require_keys
from rollmesh.trl.base_trainer import NO_OPTIMIZERS, BaseTrainer
from rollmesh.trl.configs import DPOConfig, OfflineConfig, RewardConfig, SFTConfig
from rollmesh.trl.loaded_models import is_peft, write_model
from rollmesh.trl.settings import as_dict, merge

Config = TypeVar("Config", bound=OfflineConfig)

_REFERENCE = "reference"


class _OfflineTrainer(BaseTrainer[Config]):
    def _translate(self, inputs: Path) -> Tree:
        args = self.args
        micro_batch = args.per_device_train_batch_size
        # TRL averages an SFT step's tokens together, but pairs one micro-batch at a time.
        loss = {} if self._algorithm == "sft" else {"micro_batch_rows": micro_batch}
        data = {"max_tokens": args.max_length, "seed": args.data_seed}
        return {"batch": {"rows": args.update_size}, "data": data, "loss": loss}


class SFTTrainer(_OfflineTrainer[SFTConfig]):
    _config_class = SFTConfig
    _algorithm = "sft"

    def __init__(
        self,
        model: Any,
        args: transformers.TrainingArguments | None = None,
        data_collator: object = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: object = None,
        compute_metrics: object = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: object = NO_OPTIMIZERS,
        optimizer_cls_and_kwargs: object = None,
        preprocess_logits_for_metrics: object = None,
        quantization_config: object = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        self._formatting_func = formatting_func
        super().__init__(locals())

    def _translate(self, inputs: Path) -> Tree:
        args = self.args
        require_keys("dataset_kwargs", as_dict(args.dataset_kwargs), ["skip_prepare_dataset"])
        if args.packing and args.max_length is None and not self._skips_preparation:
            raise InputError("`packing` needs `max_length`, which is the size of a pack. Set it.")
        column = "text" if self._formatting_func else args.dataset_text_field
        own = {
            "chat_template": args.chat_template_path,
            "eos_token": args.eos_token,
            "loss": choose(
                "loss_type", args.loss_type, {"nll": {}, "chunked_nll": {}, "dft": {"kind": "dft"}}
            ),
            "data": {
                "columns": {"messages": None if column == "text" else column},
                "train_on": self._choose_trained_tokens(),
                "pack": args.packing,
                **({"max_tokens": None, "pack": False} if self._skips_preparation else {}),
            },
        }
        return merge(super()._translate(inputs), own)

    @property
    def _skips_preparation(self) -> bool:
        return bool(as_dict(self.args.dataset_kwargs).get("skip_prepare_dataset"))

    def _choose_trained_tokens(self) -> str:
        args, columns = self.args, set(next(iter(self.train_dataset), ()))
        has_completions = {"prompt", "completion"} <= columns
        only_completions = (
            has_completions if args.completion_only_loss is None else args.completion_only_loss
        )
        if only_completions and self._formatting_func:
            raise InputError(
                "`formatting_func` makes one text of a row, so the loss cannot be on its "
                "completion alone. Remove it, or set `completion_only_loss=False`."
            )
        if "input_ids" in columns:
            has_mask = bool(columns & {"labels", "assistant_masks"})
            return "answers" if has_mask or only_completions else "all"
        if args.assistant_only_loss and has_completions and not only_completions:
            raise InputError(
                "`assistant_only_loss` with `completion_only_loss=False` would train on the "
                "assistant's turns in `prompt`. Join `prompt` and `completion` as `messages`."
            )
        if args.assistant_only_loss:
            return "assistant"
        return "answers" if only_completions and has_completions else "all"

    def _prepare_rows(self, dataset: Any) -> Any:
        if self._skips_preparation:
            return dataset
        if (format_row := self._formatting_func) and "input_ids" not in next(iter(dataset), {}):
            dataset = _map_rows(dataset, lambda row: {"text": format_row(row)})
        if not self.args.shuffle_dataset:
            return dataset
        if hasattr(dataset, "shuffle"):
            return dataset.shuffle(seed=self.args.seed)
        return random.Random(self.args.seed).sample(dataset, len(dataset))


def _map_rows(dataset: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Replaces each row by what `change` makes of it. A stream stays one."""
    if hasattr(dataset, "map"):
        return dataset.map(change, remove_columns=list(next(iter(dataset), {})))
    return [change(row) for row in dataset]


class DPOTrainer(_OfflineTrainer[DPOConfig]):
    _config_class = DPOConfig
    _algorithm = "dpo"

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: transformers.TrainingArguments | None = None,
        data_collator: object = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: object = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: object = NO_OPTIMIZERS,
        quantization_config: object = None,
        peft_config: Any = None,
    ) -> None:
        self.ref_model = ref_model
        super().__init__(locals())

    def _translate(self, inputs: Path) -> Tree:
        args = self.args
        weights = args.loss_weights or [1.0] * len(args.loss_type)
        if len(weights) != len(args.loss_type):
            raise InputError("`loss_weights` must have a number for each entry of `loss_type`.")
        terms: dict[str, float] = {}
        for name, weight in zip(args.loss_type, weights, strict=True):
            choose("loss_type", name, dict.fromkeys(get_args(PreferenceLoss)))
            terms[name] = terms.get(name, 0) + weight
        # TRL's other losses ignore the smoothing.
        smoothing = args.label_smoothing if terms.keys() & {"robust", "exo_pair"} else 0
        own: Tree = {
            "loss": {
                "terms": terms,
                "beta": args.beta,
                "label_smoothing": smoothing,
                "discopop_tau": args.discopop_tau,
            }
        }
        if isinstance(self.ref_model, str | os.PathLike):
            own["reference"] = self.ref_model
        elif self.ref_model is not None:
            own["reference"] = inputs / _REFERENCE / (ADAPTER if is_peft(self.ref_model) else MODEL)
        return merge(super()._translate(inputs), own)

    def _has_reference(self) -> bool:
        return True

    def _write_inputs(self, inputs: Path, *, trains: bool) -> None:
        super()._write_inputs(inputs, trains=trains)
        if hasattr(self.ref_model, "save_pretrained"):
            write_model(self.ref_model, self.processing_class, inputs / _REFERENCE)


class RewardTrainer(_OfflineTrainer[RewardConfig]):
    _config_class = RewardConfig
    _algorithm = "reward"
    _auto_class = transformers.AutoModelForSequenceClassification

    def __init__(
        self,
        model: Any,
        args: transformers.TrainingArguments | None = None,
        data_collator: object = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: object = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: object = NO_OPTIMIZERS,
        optimizer_cls_and_kwargs: object = None,
        preprocess_logits_for_metrics: object = None,
        quantization_config: object = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(locals())

    def _translate(self, inputs: Path) -> Tree:
        own = {
            "chat_template": self.args.chat_template_path,
            "eos_token": self.args.eos_token,
            "loss": {"center_rewards": self.args.center_rewards_coefficient},
        }
        return merge(super()._translate(inputs), own)
