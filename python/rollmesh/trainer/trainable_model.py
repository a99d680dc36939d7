"""A model that trains: loading it, with or without LoRA, and saving it."""

import contextlib
from pathlib import Path

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError
from rollmesh.models import adapters
from rollmesh.models.adapter_config import ADAPTER_CONFIG
from rollmesh.models.tensor_files import open_tensors, save_tensors
from rollmesh.planning.job import Job
from rollmesh.trainer.untrained_tokens import find_untrained_tokens


class TrainableModel:
    """A model with its optimiser, on the workers of a training call. Call `start` or `resume`
    before using it."""

    engine_model: core.DistributedModel

    def __init__(
        self,
        job: Job,
        call: str,
        optimizer_config: core.OptimizerConfig,
        *,
        scalar_head: bool = False,
    ) -> None:
        self._job = job
        self._call = call
        self._optimizer_config = optimizer_config
        self._scalar_head = scalar_head
        self._model = job.describe(scalar_head=scalar_head)
        self._name = name = "critic" if call == "train_critic" else "policy"
        job.pretrained.hold_source(for_merging=job.settings.lora is not None)
        self.base = (
            job.load_frozen(call, f"{name}'s base", job.pretrained, scalar_head=scalar_head)
            if job.settings.lora
            else None
        )

    def start(self) -> None:
        job = self._job
        self._build(
            find_untrained_tokens(job.pretrained, job.tokenizer, job.settings) if self.base else []
        )
        with job.pretrained.open_weights(scalar_head=self._scalar_head) as weights:
            job.load(
                self.engine_model,
                core.init_adapters(self._model, weights, job.settings.seed)
                if self.base
                else weights,
                0,
            )

    def resume(self, folder: Path, version: int) -> None:
        """Loads the weights and the optimiser state that `save_state` wrote."""
        try:
            tokens = adapters.read_trainable_tokens(folder, self._model) if self.base else []
        except InputError:
            raise damaged(folder, ADAPTER_CONFIG) from None
        self._build(tokens)
        try:
            if self.base:
                adapter = adapters.open_saved_adapter(folder, self._model)
                self._job.load(self.engine_model, adapter, version)
            else:
                with self._job.pretrained.reopen(folder).open_weights() as weights:
                    self._job.load(self.engine_model, weights, version)
            moments = open_tensors(folder.glob("optimizer*.safetensors"))
            stored = moments.shapes
            for name, shape in self.engine_model.moments().shapes.items():
                if stored.get(name) != shape:
                    raise damaged(folder, f"it lacks {name}")
            self.engine_model.load_moments(moments)
        except core.DamagedFileError as error:  # its first word is the file's name
            raise damaged(folder, str(error).split()[0]) from None

    def save_state(self, folder: Path) -> None:
        if self.base:
            self._save_adapter_weights(folder)
        else:
            self.save_model(folder, "float32", is_checkpoint=True)
        model = self.engine_model
        save_tensors(model.moments(), torch.float32, folder, "optimizer", model.group)

    def save_model(self, folder: Path, dtype: str, *, is_checkpoint: bool = False) -> None:
        """Writes a Hugging Face model folder, with any LoRA adapters merged into the weights.

        The merge reads the base weights from their files, since the workers may hold rounded ones.
        """
        pretrained, own = self._job.pretrained, self.engine_model.weights()
        with contextlib.ExitStack() as stack:
            if self.base:
                base = stack.enter_context(pretrained.open_weights(scalar_head=self._scalar_head))
                own = core.merge_adapters(self._model, base, own)
            pretrained.save(
                own,
                dtype,
                folder,
                scalar_head=self._scalar_head,
                writers=self.engine_model.group,
                is_checkpoint=is_checkpoint,
            )
        self._job.tokenizer.save(folder, is_classifier=self._scalar_head)

    def save_adapters(self, folder: Path) -> None:
        """Writes the LoRA adapters in PEFT's format.

        The tokenizer and any image processor are saved too, since the template, the EOS token and
        the processor's settings may differ from the base model's.
        """
        self._save_adapter_weights(folder)
        self._job.pretrained.save_processor(folder)
        self._job.tokenizer.save(folder, is_classifier=self._scalar_head)

    def _save_adapter_weights(self, folder: Path) -> None:
        job = self._job
        assert job.settings.lora
        adapters.save_adapters(
            self.engine_model, self._model, job.settings.lora, job.pretrained, folder
        )

    def _build(self, tokens: list[int]) -> None:
        """Creates the model on its workers. The embedding and head rows of `tokens` train beside
        the adapters."""
        job, model = self._job, self._model
        if tokens:
            has_own_head = not (model.is_tied or model.scalar_head)
            self._model = core.with_trainable_tokens(model, tokens, tokens if has_own_head else [])
            names = ", ".join(job.tokenizer.decode([each], with_special=True) for each in tokens)
            job.progress.say(f"beside its adapters, the {self._name} trains the rows of {names}")
        self.engine_model = core.DistributedModel(
            job.pool,
            self._name,
            self._model,
            job.plan.calls[self._call],
            job.bfloat16,
            True,  # trainable
            self.base,
        )
        self.engine_model.add_optimizer(self._optimizer_config)


def damaged(checkpoint: Path, fault: object) -> InputError:
    return InputError(
        f"{checkpoint} is damaged ({fault}). Remove it, to resume from the one before."
    )
