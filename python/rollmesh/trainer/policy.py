"""`Policy`, with which a user writes a training loop: sample, score, train and save."""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import torch

from rollmesh._engine import core
from rollmesh.config.fields import MAX_SAMPLES
from rollmesh.config.keywords import read_settings
from rollmesh.data.chat.image_parts import read_image_parts
from rollmesh.data.chat.messages import Chat, Messages, list_images
from rollmesh.data.images.reader import Image, ImageReader
from rollmesh.data.images.tokens import to_engine as spans_to_engine
from rollmesh.data.loss_masks import encode_completion, encode_turns
from rollmesh.data.row_formats import as_messages, is_answered, read_text
from rollmesh.distributed.launch import open_workers
from rollmesh.distributed.launch_env import find_launch_env
from rollmesh.distributed.local_launcher import join_as_worker
from rollmesh.errors import InputError
from rollmesh.planning.job import Job
from rollmesh.planning.plan_summary import announce_plan
from rollmesh.planning.step_description import SequenceLengths, StepShape
from rollmesh.planning.vision_tower import limit_images
from rollmesh.planning.workloads import list_calls
from rollmesh.system import files
from rollmesh.trainer import engine_settings
from rollmesh.trainer.old_log_probs import OldLogProbs
from rollmesh.trainer.sample import (
    Sample,
    from_group,
    identify_prompt,
    is_sampled,
    set_advantage,
    to_engine,
    to_groups,
)
from rollmesh.trainer.trainable_model import TrainableModel

LossName = Literal["grpo", "gspo", "cispo", "sft", "dpo", "ipo"]
LossFunction = Callable[[list[torch.Tensor]], torch.Tensor]

_RATIO_LOSSES = {"grpo": "clipped", "gspo": "gspo", "cispo": "cispo"}
_PAIR_LOSSES = {"dpo": "sigmoid", "ipo": "ipo"}
# `Policy` is planned for a batch of this size, which only bounds the KV cache and the
# micro-batches. Its methods accept larger batches.
_PLANNED_ROWS = 32
_PLANNED_SAMPLES = 8


class Policy:
    """A language model on its workers, with an optimiser. Use it in a `with`, or `close` it.

    `settings` are those keys of a recipe that `rollmesh.config.recipe.Settings` declares. With
    `reference`, `score` can use the starting model. A decaying learning rate needs `steps`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_prompt_tokens: int = 512,
        reference: bool = False,
        steps: int | None = None,
        **settings: Any,
    ) -> None:
        self._settings = own = read_settings({"model": model, **settings}, "Policy")
        if own.optimizer.schedule != "constant" and not steps:
            raise InputError(
                f"Policy: `optimizer.schedule` is {own.optimizer.schedule}. Give `steps`, over "
                "which it decays."
            )
        if own.loss.kl_in == "reward" or own.loss.kind != "clipped":
            raise InputError(
                "Policy: `train` takes the kind of loss, and rewards are yours. Remove `loss.kind` "
                "and `loss.kl_in`."
            )
        if (launch_env := find_launch_env(own)) and not launch_env.is_rank_zero:
            join_as_worker(launch_env.credentials)
            raise SystemExit(0)  # only rank 0 runs the user's loop
        self._last_step = steps if steps and own.optimizer.schedule != "constant" else math.inf
        self._steps = self._batches = 0
        with contextlib.ExitStack() as stack:
            workers = stack.enter_context(open_workers(own, launch_env))
            workers.collect_logs(None)
            self._job = Job(own, workers.pool)
            self._load(max_prompt_tokens, reference or own.loss.kl > 0, steps or 0)
            self._stack = stack.pop_all()
        self._close = weakref.finalize(self, self._stack.close)

    def sample(
        self,
        prompts: Sequence[str | Messages],
        samples: int = 1,
        *,
        temperature: float | None = None,
    ) -> list[list[Sample]]:
        """Returns `samples` completions for each prompt.

        If `temperature` differs from `sampling.temperature`, the completions count as given text,
        like those from `encode`, so the losses grpo, gspo and cispo refuse them.
        """
        job, default_temperature = self._open_job(), self._settings.sampling.temperature
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
            raise InputError("`sample` takes a list of prompts. Put this one in a list of its own.")
        if not 0 < samples <= MAX_SAMPLES or not 0 <= (temperature or 0) < math.inf:
            raise InputError(
                f"`sample` takes 1 to {MAX_SAMPLES:,} samples, and a temperature from 0."
            )
        given = list(map(self._read_prompt, prompts))
        groups = self._make_groups([(self._encode_prompt(each), each) for each in given])
        self._batches += 1
        sampling = engine_settings.sampling(
            job, samples, default_temperature if temperature is None else temperature
        )
        sampled = core.sample(
            self._sampler, sampling, core.Batch(self._batches, groups), _allow_signals
        )
        result = [
            from_group(group, [job.tokenizer.decode(each.tokens) for each in group.samples])
            for group in sampled
        ]
        for sample in (
            each
            for group in result
            for each in group
            if temperature not in (None, default_temperature)
        ):
            sample._sampled = None
        if self._old:
            self._old.follow(result)
        return result

    def encode(self, prompt: str | Messages, completion: str) -> Sample:
        """Returns a Sample of the given completion, followed by the end token."""
        tokenizer = self._open_job().tokenizer
        prompt = self._read_prompt(prompt)
        if isinstance(prompt, str):
            masked = encode_completion(tokenizer, prompt, completion, self._positions)
        else:
            chat = Chat([*prompt, *as_messages(completion, "assistant")])
            (masked,) = encode_turns(tokenizer, chat, len(prompt), self._positions, continues=True)
        self._require_room(masked.ids)
        start = masked.prompt_tokens
        sample = Sample(masked.ids[:start], masked.ids[start:], masked.mask[start:], completion)
        if _list_images(prompt):
            sample._image_prompt = self._make_groups([(sample.prompt_ids, prompt)])[0].prompt
        return sample

    def score(self, samples: Iterable[Sample], *, reference: bool = False) -> list[torch.Tensor]:
        """Returns each sample's log-probabilities over its completion, with 0 outside its mask."""
        listed = self._check(samples)
        return [
            torch.tensor(each) for each in self._score(listed, self._are_sampled(listed), reference)
        ]

    def train(
        self, samples: Iterable[Sample], loss: LossName | LossFunction = "grpo"
    ) -> dict[str, float]:
        """Makes one optimiser update, and returns its metrics. A `loss` function receives what
        `score` returns, and returns a scalar."""
        listed = self._check(samples)
        if self._steps >= self._last_step:
            raise InputError(
                f"the learning rate has decayed over all {self._steps} `steps`. Give more."
            )
        # If `as_sampled`, tokens are scored with the sampler's temperature, top-k and top-p.
        as_sampled = loss not in ("sft", *_PAIR_LOSSES) and self._are_sampled(listed)
        own = [to_engine(sample, as_sampled=as_sampled) for sample in listed]
        value = None
        if callable(loss):
            kind, value = "weighted", self._differentiate(loss, listed, own, as_sampled)
        else:
            kind = self._prepare(loss, listed, own, as_sampled)
        groups = to_groups(listed, own, 2 if loss in _PAIR_LOSSES else None)
        self._sampler.release()
        loss_config = engine_settings.loss_config(self._job, kind)
        update = (
            self._distribution(as_sampled),
            loss_config,
            groups,
            self._steps + 1,
            _allow_signals,
        )
        if self._old and loss in _RATIO_LOSSES:
            metrics = self._old.train(listed, *update)
        else:
            metrics = core.train(self._trainable.engine_model, *update)
        self._steps += 1
        if not as_sampled:
            del metrics["logprob_gap"]
        if value is not None:
            coefficient = self._settings.loss.router_aux_loss_coef
            metrics["loss"] = value + coefficient * metrics.get("aux_loss", 0)
        return metrics

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a model folder for `from_pretrained`. With LoRA, the model is merged, and its
        subfolder `adapter/` is for PEFT."""
        self._open_job()
        path = Path(folder).absolute()
        with files.new_folder(path) as partial:
            self._trainable.save_model(partial, self._settings.save_dtype)
            if self._settings.lora:
                (partial / "adapter").mkdir()
                self._trainable.save_adapters(partial / "adapter")

    def close(self) -> None:
        """Ends the workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._close.detach():
            self._stack.__exit__(kind, error, trace)

    def _load(self, max_prompt_tokens: int, has_reference: bool, steps: int) -> None:
        job, settings = self._job, self._settings
        # The tokenizer loads first, since tokens that it adds enlarge the model.
        self._vocabulary = job.tokenizer.vocabulary
        self._max_prompt_tokens = job.room_for_prompts(max(1, max_prompt_tokens))
        self._positions = self._max_prompt_tokens + settings.sampling.max_new_tokens
        algorithm = core.GraphSettings(
            core.GraphKind.online,
            has_reference=has_reference,
            has_lora=job.is_base_the_reference,
            streams=False,
        )
        calls = list_calls(job, algorithm)
        # With a reference model, the user may train on preference pairs, so plan for those too.
        step = StepShape(_PLANNED_ROWS, _PLANNED_SAMPLES, algorithm, has_pairs=has_reference)
        prompt, answer = self._max_prompt_tokens, settings.sampling.max_new_tokens
        if image := limit_images(job.tokenizer, job.progress.warn):
            job.tower.reserve(image, _PLANNED_ROWS * prompt)
        job.make_plan(calls, step, SequenceLengths(prompt, prompt / 2, answer, max(1, answer / 2)))
        announce_plan(job)
        self._frozen = None
        if has_reference and not job.is_base_the_reference:
            self._frozen = job.load_frozen("reference", "reference", job.reference)
            self._frozen.offload([])
        optimizer = settings.optimizer
        self._trainable = TrainableModel(
            job, "train", engine_settings.optimizer_config(optimizer, optimizer.lr, steps)
        )
        self._trainable.start()
        self._old = None if job.is_exact else OldLogProbs(self._trainable.engine_model)
        self._sampler = job.open_replica("generate", self._trainable.engine_model)
        start = self._frozen or self._trainable.base
        self._reference = job.open_replica("reference", start) if start and has_reference else None

    def _open_job(self) -> Job:
        if not self._close.alive:
            raise InputError("this Policy is closed. Make another.")
        return self._job

    def _read_prompt(self, prompt: str | Messages) -> str | Messages:
        if not self._job.tokenizer.image_refusal:
            prompt = read_image_parts(prompt, ImageReader(self._settings.images).read)
        return read_text(prompt, "prompt")

    def _make_groups(self, prompts: Sequence[tuple[list[int], str | Messages]]) -> list[core.Group]:
        """Returns a group without samples for each prompt's ids, with its images' features."""
        groups, all_images = [], []
        for row, (ids, prompt) in enumerate(prompts):
            images = _list_images(prompt)
            spans = self._job.tokenizer.images.find_spans(ids, images) if images else []
            groups.append(core.Group(core.Prompt(row, ids, spans_to_engine(spans)), []))
            all_images += images
        if not all_images:
            return groups
        self._job.load_tower()
        return self._job.tower.encode(groups, all_images)

    def _encode_prompt(self, given: str | Messages) -> list[int]:
        tokenizer = self._job.tokenizer
        if isinstance(given, str):
            (ids,) = tokenizer.encode([given])
        else:
            text = tokenizer.template.render_prompt(Chat(given), continues=is_answered(given))
            (ids,) = tokenizer.encode([text], is_chat=True)
        tokenizer.check_ids(ids)
        if not 0 < len(ids) <= self._max_prompt_tokens:
            raise InputError(
                f"a prompt has {len(ids)} tokens, but `max_prompt_tokens` allows 1 to "
                f"{self._max_prompt_tokens}."
            )
        return ids

    def _check(self, samples: Iterable[Sample]) -> list[Sample]:
        self._open_job()
        vocabulary = self._vocabulary
        listed: list[Sample] = [samples] if isinstance(samples, Sample) else list(samples)
        for sample in listed:
            if not isinstance(sample, Sample):
                raise InputError(
                    f"this takes a flat list of Samples, but one is a {type(sample).__name__}."
                )
            ids = [*sample.prompt_ids, *sample.completion_ids]
            if not sample.prompt_ids or len(sample.mask) != len(sample.completion_ids):
                raise InputError("a sample needs a prompt, and a mask as long as its completion.")
            if min(ids) < 0 or max(ids) >= vocabulary:
                raise InputError(
                    f"a sample has an id outside the model's {vocabulary}. Use its own tokenizer."
                )
            self._require_room(ids)
        return listed

    def _require_room(self, ids: Sequence[int]) -> None:
        if len(ids) > self._positions:
            raise InputError(
                f"a sample has more than the {self._positions} tokens that `max_prompt_tokens` and "
                "`sampling.max_new_tokens` allow. Raise either."
            )

    def _are_sampled(self, samples: Sequence[Sample]) -> bool:
        return self._settings.sampling.temperature > 0 and all(map(is_sampled, samples))

    def _distribution(self, as_sampled: bool) -> core.Distribution:
        return (
            engine_settings.distribution(self._job, self._settings.sampling.temperature)
            if as_sampled
            else core.Distribution()
        )

    def _score(
        self, samples: Sequence[Sample], as_sampled: bool, reference: bool
    ) -> list[list[float]]:
        replica = self._reference if reference else self._sampler
        if replica is None:
            raise InputError(
                "this needs the starting model. Make the Policy with `reference=True`."
            )
        groups = to_groups(
            samples, [to_engine(sample, as_sampled=as_sampled) for sample in samples]
        )
        frozen = self._frozen if reference else None
        if frozen:
            frozen.restore()
        scores = core.score(replica, self._distribution(as_sampled), groups, _allow_signals)
        if frozen:
            frozen.offload([])
        return [each for group in scores for each in group]

    def _prepare(
        self, loss: str, samples: Sequence[Sample], own: Sequence[core.Sample], as_sampled: bool
    ) -> str:
        """Sets the inputs of a built-in loss on the engine's samples, and returns the engine's name
        for that loss."""
        if loss == "sft":
            return "likelihood"
        if loss in _PAIR_LOSSES:
            pairs = list(zip(samples[::2], samples[1::2], strict=False))
            if len(samples) % 2 or not all(
                identify_prompt(a) == identify_prompt(b) and any(a.mask) and any(b.mask)
                for a, b in pairs
            ):
                raise InputError(
                    f"{loss} takes pairs: a chosen sample, and then a rejected one with the same "
                    "prompt."
                )
            for each, scores in zip(own, self._score(samples, False, True), strict=True):
                each.reference_sum = math.fsum(scores)
            return _PAIR_LOSSES[loss]
        if loss not in _RATIO_LOSSES:
            raise InputError(
                f"`loss` is {loss}. Give a function, or one of sft, "
                f"{', '.join(_RATIO_LOSSES | _PAIR_LOSSES)}."
            )
        if not as_sampled:
            raise InputError(
                f"{loss} needs samples as `sample` drew them, at the settings' temperature, which "
                "is above 0."
            )
        for each, sample in zip(own, samples, strict=True):
            set_advantage(each, sample.advantage)
        if self._settings.loss.kl > 0:
            for each, scores in zip(own, self._score(samples, True, True), strict=True):
                each.reference_log_probs = scores
        return _RATIO_LOSSES[loss]

    def _differentiate(
        self,
        loss: LossFunction,
        samples: Sequence[Sample],
        own: Sequence[core.Sample],
        as_sampled: bool,
    ) -> float:
        """Evaluates a user's loss in this process, and stores its gradient as each token's weight.

        By the chain rule, the weighted sum of the log-probabilities has the same gradient as the
        loss, so only numbers go to the workers.
        """
        log_probs = [
            torch.tensor(each, requires_grad=True)
            for each in self._score(samples, as_sampled, False)
        ]
        with torch.enable_grad():
            value = loss(log_probs)
        if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError(
                "a loss function must return one number, computed with torch from the "
                "log-probabilities that it is given."
            )
        for each, grads in zip(
            own, torch.autograd.grad(value, log_probs, materialize_grads=True), strict=True
        ):
            each.advantages = (-grads).tolist()
        return value.item()


def _list_images(prompt: str | Messages) -> list[Image]:
    return [] if isinstance(prompt, str) else list_images(prompt)


def _allow_signals() -> None:
    """Does nothing. The engine calls it while waiting, so that Python can run signal handlers."""
