"""A model that trains: loading it, with or without LoRA, and saving it."""

from pathlib import Path

import torch

from rollmesh import adapters
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.job import Job
from rollmesh.pretrained import Pretrained
from rollmesh.tensor_files import DamagedFileError, open_tensors, save_tensors


class Learner:
    """On the workers of a call that trains. It needs `start` or `resume`."""

    def __init__(
        self, job: Job, call: str, optimization: core.Optimization, *, scalar_head: bool = False
    ) -> None:
        self._job = job
        self._scalar_head = scalar_head
        self._model = job.describe(scalar_head=scalar_head)
        name = "critic" if call == "train_critic" else "policy"
        self.base = (
            job.load_frozen(call, f"{name}'s base", job.pretrained, scalar_head=scalar_head)
            if job.settings.lora
            else None
        )
        self.hosted = core.HostedModel(
            job.pool, name, self._model, job.plan.calls[call], job.bfloat16, True, self.base
        )
        self.hosted.add_optimizer(optimization)

    def start(self) -> None:
        job = self._job
        with job.pretrained.open_weights(scalar_head=self._scalar_head) as weights:
            self.hosted.load(
                core.draw_adapters(self._model, weights, job.settings.seed)
                if self.base
                else weights,
                0,
            )

    def resume(self, folder: Path, version: int) -> None:
        """From what `save_state` wrote."""
        adapter = [folder / f"{adapters.STEM}.safetensors"]
        try:
            with (
                open_tensors(adapter)
                if self.base
                else Pretrained(str(folder)).open_weights() as weights
            ):
                self.hosted.load(weights, version)
            with open_tensors(folder.glob("optimizer*.safetensors")) as moments:
                stored = moments.shapes
                for name, shape in self.hosted.moments().shapes.items():
                    if stored.get(name) != shape:
                        raise damaged(folder, f"it lacks {name}")
                self.hosted.load_moments(moments.read)
        except DamagedFileError as error:
            raise damaged(folder, error.name) from None

    def save_state(self, folder: Path) -> None:
        if self.base:
            self.save_adapters(folder)
        else:
            self.save_model(folder, "float32")
        save_tensors(self.hosted.moments(), torch.float32, folder, "optimizer")

    def save_model(self, folder: Path, dtype: str) -> None:
        """Adapters are merged into the files' weights, which the workers may hold rounded."""
        pretrained, own = self._job.pretrained, self.hosted.weights()
        if self.base:
            with pretrained.open_weights(scalar_head=self._scalar_head) as weights:
                merged = core.merge_adapters(self._model, weights, own)
                pretrained.save(merged, dtype, folder, scalar_head=self._scalar_head)
        else:
            pretrained.save(own, dtype, folder, scalar_head=self._scalar_head)
        self._job.tokenizer.save(folder)

    def save_adapters(self, folder: Path) -> None:
        job = self._job
        assert job.settings.lora
        adapters.save_adapters(
            self.hosted.weights(),
            job.settings.lora,
            job.pretrained,
            folder,
            scalar_head=self._scalar_head,
        )


def damaged(checkpoint: Path, fault: object) -> InputError:
    return InputError(
        f"{checkpoint} is damaged ({fault}). Remove it, to resume from the one before."
    )
