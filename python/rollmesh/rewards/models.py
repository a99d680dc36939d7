"""Reward models. Each reads the samples' text with its own tokenizer, and runs on the workers."""

import abc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from rollmesh._engine import core
from rollmesh.config.functions import RewardConfig
from rollmesh.config.recipe import Recipe
from rollmesh.data.chat.messages import Chat, Messages
from rollmesh.data.chat.template import ChatTemplate
from rollmesh.data.loss_masks import encode_for_classifier, make_group, mask_for_scalar_head
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.distributed.classifier import ClassifierSource
from rollmesh.errors import InputError, first_line
from rollmesh.models.frozen_model import describe_frozen
from rollmesh.models.model_files import HubDownError, needs_trust
from rollmesh.models.pretrained import Pretrained
from rollmesh.models.tokenizer_files import load_tokenizer
from rollmesh.models.transformers_pretrained import accepts_auto_map, open_pretrained
from rollmesh.planning.job import Job
from rollmesh.planning.step_description import ModelCall
from rollmesh.rewards.completion import Completion
from rollmesh.transformers_model.configs import load_config
from rollmesh.transformers_model.description import OWN_CLASSIFIER
from rollmesh.user_code.protocol import Score


class ModelTask:
    def __init__(self, scoring: core.PendingScores, position: int) -> None:
        self.result: list[Score] | None = None
        self._scoring = scoring
        self._position = position  # the reward's index among a sample's outputs; -1 is the last

    def wait(self, seconds: float) -> None:
        if self.result is None and (outputs := self._scoring.poll(seconds)) is not None:
            self.result = [Score(each[self._position], {}) for each in outputs]


class RewardModel(abc.ABC):
    """A reward model. The constructor reads no weights: call `load` once the job has a plan that
    includes `call`."""

    call: ModelCall
    _scorer: core.Scorer

    def __init__(self, job: Job, name: str, call: str, limit: int) -> None:
        self._job = job
        self._name = name
        self._call = call
        self._limit = limit
        self._has_cut = False

    @abc.abstractmethod
    def load(self) -> None: ...

    @abc.abstractmethod
    def submit(self, prompt: str | Messages, completions: Sequence[Completion]) -> ModelTask:
        """Starts scoring a group. `prompt` is a list of messages if the policy was given a chat."""

    def _note_lengths(self, sequences: Sequence[Sequence[int]]) -> None:
        if not self._has_cut and max(map(len, sequences)) > self._limit:
            self._has_cut = True
            self._job.progress.warn(
                f"reward model {self._name} reads only the first {self._limit} tokens of a prompt "
                "and its sample, and some have more."
            )


class _NativeRewardModel(RewardModel):
    """A classifier with one label that the engine loads: one of a native family, or one that a run
    saved for a family with no such class in transformers."""

    def __init__(self, job: Job, source: Pretrained, call: str) -> None:
        super().__init__(job, source.name, call, source.model.max_positions)
        self._source = job.quantization.apply("reward", source)
        self.call = ModelCall(call, describe_frozen(self._source))

    def load(self) -> None:
        self._tokenizer = Tokenizer(self._source, now=self._job.started)
        engine_model = self._job.load_frozen(self._call, self._call, self._source)
        replica = self._job.open_replica(self._call, engine_model)
        # A group that waited for others would start only once its reward functions are done.
        self._scorer = core.Scorer(replica, core.Distribution(), gathers=False)

    def submit(self, prompt: str | Messages, completions: Sequence[Completion]) -> ModelTask:
        tokenizer = self._tokenizer
        sequences = [
            encode_for_classifier(tokenizer, _join(prompt, each, tokenizer.template), self._limit)
            for each in completions
        ]
        self._note_lengths(sequences)
        for ids in sequences:
            while len(ids) > 1 and ids[-1] == self._source.text_config.pad_token_id:
                ids.pop()  # transformers scores the last token that is not padding
        group = make_group(0, [mask_for_scalar_head(ids[: self._limit]) for ids in sequences])
        return ModelTask(self._scorer.submit(group), -1)


class _TransformersRewardModel(RewardModel):
    """A sequence classifier that the engine does not implement. Workers run it in transformers."""

    def __init__(
        self, job: Job, source: ClassifierSource, call: str, config: Any, label: int
    ) -> None:
        name, self._source = source.name, source
        files = job.open_files(name)
        self._tokenizer = load_tokenizer(files, trust_remote_code=job.settings.trust_remote_code)
        self._template = ChatTemplate(self._tokenizer, {}, job.started)
        positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
        super().__init__(job, name, call, min(self._tokenizer.model_max_length, positions))
        with torch.device("meta"):
            shell = transformers.AutoModelForSequenceClassification.from_config(
                config, trust_remote_code=source.runs_code
            )
        self.call = ModelCall(call, job.pretrained.model, classifier_params=shell.num_parameters())
        self._label = label

    def load(self) -> None:
        self._scorer = core.Scorer(
            self._job.pool, self._source.to_text(), self._job.plan.calls[self._call]
        )

    def submit(self, prompt: str | Messages, completions: Sequence[Completion]) -> ModelTask:
        tokenizer = self._tokenizer
        exchanges = [_join(prompt, each, self._template) for each in completions]
        is_chat = isinstance(exchanges[0], Chat)
        texts = [
            each if isinstance(each, str) else self._template.render(each, "closed")
            for each in exchanges
        ]
        sequences = tokenizer(texts, add_special_tokens=not is_chat, verbose=False).input_ids
        self._note_lengths(sequences)
        if max(map(len, sequences)) > self._limit:
            sequences = tokenizer(
                texts, add_special_tokens=not is_chat, truncation=True, max_length=self._limit
            ).input_ids
        group = core.Group(core.Prompt(0, []), [core.Sample(ids, []) for ids in sequences])
        return ModelTask(self._scorer.submit(group), self._label)


def open_reward_models(job: Job, recipe: Recipe) -> dict[int, RewardModel]:
    """Returns the reward models, keyed by their index among the recipe's rewards."""
    indices = [index for index, reward in enumerate(recipe.reward) if reward.model]
    return {
        index: _open(job, recipe.reward[index], f"reward {number}" if number > 1 else "reward")
        for number, index in enumerate(indices, 1)
    }


def _open(job: Job, reward: RewardConfig, call: str) -> RewardModel:
    name, trust = reward.name, job.settings.trust_remote_code
    if _explain_load_errors(name, lambda: job.is_adapter(name)):
        return _NativeRewardModel(job, _open_adapter(job, reward), call)
    files = job.open_files(name)
    name = files.name  # a run's folder stands for its model
    stored = _explain_load_errors(name, lambda: files.read_json("config.json") or {})
    if stored.get("architectures") == [OWN_CLASSIFIER] and not reward.label:
        source = open_pretrained(
            name, files.commit or "main", model_impl="transformers", trust_remote_code=trust
        )
        return _NativeRewardModel(job, source, call)
    custom_class = _find_custom_class(stored)
    runs_code = custom_class is not None
    classes = stored.get("architectures") or ()
    if stored and not any(
        each == custom_class or each.endswith("ForSequenceClassification") for each in classes
    ):
        raise InputError(
            f"reward model {name} is no sequence classifier. Give one, or train one with "
            "`algorithm: reward`."
        )
    if runs_code:
        if not trust:
            raise InputError(f"reward model {name}: {needs_trust()}")
        _explain_load_errors(name, files.code_files)
    config = _explain_load_errors(
        name, lambda: load_config(files.folder(), trust_remote_code=runs_code)
    )
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if reward.label not in labels if reward.label else len(labels) > 2:
        raise InputError(
            f"reward model {name} has the labels {', '.join(labels)}. Name the one to reward in "
            "`reward.label`."
        )
    if not runs_code and (native := _open_native(name, files.commit, trust_remote_code=trust)):
        return _NativeRewardModel(job, native, call)
    job.quantization.refuse_for_classifier(name)
    label = labels.index(reward.label) if reward.label else -1
    classifier = ClassifierSource(name, files.commit, runs_code)
    foreign: RewardModel = _explain_load_errors(
        name, lambda: _TransformersRewardModel(job, classifier, call, config, label)
    )
    return foreign


def _open_adapter(job: Job, reward: RewardConfig) -> Pretrained:
    source = job.open_model(reward.name)
    if not source.model.scalar_head:
        raise InputError(
            f"reward model {reward.name} is the adapter of a language model. Give one of a "
            "sequence classifier, or train one with `algorithm: reward`."
        )
    if reward.label:
        raise InputError(f"reward model {reward.name} has a single score. Remove `reward.label`.")
    return source


def _find_custom_class(stored: dict[str, Any]) -> str | None:
    """Returns the name of the classifier's class in the model's own code, if it needs one."""
    reference = (stored.get("auto_map") or {}).get("AutoModelForSequenceClassification")
    if not reference:
        return None
    name = str(reference).rpartition(".")[2]
    is_taken_in = accepts_auto_map(stored.get("model_type")) and hasattr(transformers, name)
    return None if is_taken_in else name


def _open_native(name: str, commit: str | None, *, trust_remote_code: bool) -> Pretrained | None:
    try:
        source = Pretrained(name, commit or "main", trust_remote_code=trust_remote_code)
    except HubDownError:
        raise
    except InputError:
        return None
    # The engine would have to choose LongRoPE's frequencies before it knows the texts' lengths.
    return None if source.find_short_context() else source


def _explain_load_errors(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"reward model {name} does not load ({first_line(error)}). Give the hub name or the "
            "folder of a sequence classifier, with its tokenizer."
        ) from None


def _join(prompt: str | Messages, completion: Completion, template: ChatTemplate) -> str | Chat:
    if isinstance(prompt, str):
        return prompt + completion.text
    if not template.source:
        return "".join(f"{message['content']}\n" for message in prompt) + completion.text
    return Chat([*prompt, *completion.messages])
