"""Reads and writes a model that transformers computes, and chooses which models it computes."""

import copy
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import transformers

from rollmesh._engine import core
from rollmesh.config.recipe import ModelImpl
from rollmesh.errors import InputError, print_stderr
from rollmesh.models.adapters import find_base, is_adapter, merge_adapter
from rollmesh.models.model_files import ADAPTER_CONFIG, HubDownError, ModelFiles, needs_trust
from rollmesh.models.pretrained import Pretrained
from rollmesh.models.quantized_files import read_quantization
from rollmesh.models.run_models import find_model
from rollmesh.transformers_model.description import OWN_CLASSIFIER, CustomCode, ModelSource

_OTHER_TASKS = ("Classification", "QuestionAnswering", "MaskedLM", "MultipleChoice")
_NO_MODEL_CODE = "`auto_map` has no AutoModelForCausalLM"
ASKED_FOR = "`model_impl` asks for it"


def open_pretrained(
    name: str,
    revision: str = "main",
    *,
    model_impl: ModelImpl,
    trust_remote_code: bool = False,
    cause: str = ASKED_FOR,
    base_revision: str | None = None,
) -> Pretrained:
    """Opens a model, a LoRA adapter merged into its base, or the model in a run's folder.

    `model_impl: auto` is native unless only transformers can run the model. If it is
    `transformers`, the model's notice gives `cause` as the reason. `base_revision` replaces the
    revision that an adapter names for its base.
    """
    name = find_model(name)
    open_model = functools.partial(
        _open_model, model_impl=model_impl, trust_remote_code=trust_remote_code, cause=cause
    )
    try:
        return open_model(name, revision)
    except InputError as error:
        if isinstance(error, HubDownError) or not is_adapter(name, revision):
            raise
    files = ModelFiles(name, "adapter", ADAPTER_CONFIG, revision)
    base_name, own_revision = find_base(files)
    with files.prefixing_errors():
        base = open_model(base_name, base_revision or own_revision)
    return merge_adapter(base, files)


def _open_model(
    name: str, revision: str, *, model_impl: ModelImpl, trust_remote_code: bool, cause: str
) -> Pretrained:
    refusal = None
    if model_impl != "transformers":
        try:
            return Pretrained(name, revision, trust_remote_code=trust_remote_code)
        except HubDownError:
            raise
        except InputError as error:
            if model_impl == "native":
                raise
            refusal = error
    files = ModelFiles(name, revision=revision)
    with files.prefixing_errors():
        stored = files.read_json("config.json") or {}
    is_native_family = refusal is not None and _is_native(stored.get("model_type"))
    # A native family may accept `auto_map`, as long as the model's class is the family's.
    is_about_code = bool(is_native_family and stored.get("auto_map")) and (
        not accepts_auto_map(stored["model_type"]) or not _names_family_class(stored)
    )
    if refusal and is_native_family:
        # The notice quotes the setting that the engine refuses, without the refusal's remedy.
        cause = str(refusal).removeprefix(f"model {name}: ").partition(", which ")[0]
    elif refusal:
        cause = f"{stored.get('model_type')} is no native family"
    runs_code = trust_remote_code and "AutoModelForCausalLM" in (stored.get("auto_map") or {})
    try:
        if is_about_code and not trust_remote_code:
            with files.prefixing_errors():
                read_quantization(stored.get("quantization_config"))  # trust would not mend that
                raise needs_trust()
        return TransformersPretrained(
            name, revision, trust_remote_code=trust_remote_code, cause=cause
        )
    except InputError as error:
        # A config that neither can run is broken, and the native error names the key.
        if refusal and is_native_family and not (is_about_code or runs_code):
            raise refusal from error
        raise


class TransformersPretrained(Pretrained):
    """Constructing one runs the model on stand-in weights, to find out how it may be computed."""

    model_impl = "transformers"
    # Other modules may have the same last name as those that are adapted.
    needs_full_lora_targets = True

    def __init__(self, name: str, revision: str, *, trust_remote_code: bool, cause: str) -> None:
        """`cause` says why transformers computes the model. `notice` puts it after "because"."""
        super().__init__(name, revision, trust_remote_code=trust_remote_code)
        self._cause = cause
        self._has_warned = False

    @property
    def notice(self) -> str:
        """What the user is told about this implementation: why it is used, and what that costs."""
        cache = self.description.own_cache
        costs = "It is slower than a native family, and is split only by dp."
        if cache:
            costs += " Training computes a prompt once for each sample, and generation"
            if not cache.argument:
                costs += " computes the whole sequence for each token."
            elif cache.batching == "padded":
                costs += " uses the model's own cache."
            else:
                others = "those of equal length" if cache.batching == "equal" else "nothing"
                costs += f" uses the model's own cache, and batches a sequence with {others}."
        code = ""
        if getattr(self.config, "auto_map", None) and not self.description.source.code:
            cause = _NO_MODEL_CODE if self.trust_remote_code else "`trust_remote_code` is off"
            code = f" The model's own code is not run, since {cause}."
        return (
            f"transformers computes {self.name}, because {self._cause.rstrip('.')}. {costs} Its "
            f"`logprob_gap` is small, and not 0.{code}"
        )

    @property
    def sees_images(self) -> bool:
        return False

    def find_short_context(self) -> None:
        return None

    def reopen(self, folder: Path) -> Self:
        # The description is kept, so that a checkpoint's copy of custom code is never run.
        other = copy.copy(self)
        other.files = ModelFiles(str(folder))
        other.adapter = other._held_files = other._held_weights = None
        other._dequantize = read_quantization(None)
        other.stored_vocabulary = self.model.vocabulary
        return other

    def list_module_shapes(self) -> dict[str, list[int]]:
        tensors = self.description.tensors
        return {each.engine_name: each.shape for each in tensors if each.shape != each.engine_shape}

    def hold_source(self, *, for_merging: bool = False) -> None:
        # Saving needs the names of the source's tensors.
        super().hold_source(for_merging=True)
        if self.description.source.code and self._held_files is not None:
            with self.files.prefixing_errors():
                for name, path in self.files.code_files().items():
                    if name not in self._held_files:
                        self._held_files[name] = path.read_bytes()

    def _read_config(self, stored: Mapping[str, Any]) -> None:
        auto_map = stored.get("auto_map") or {}
        self._runs_code = self.trust_remote_code and "AutoModelForCausalLM" in auto_map
        if auto_map and not self._runs_code and not _is_in_transformers(stored.get("model_type")):
            if "AutoModelForCausalLM" in auto_map:
                raise needs_trust()
            raise InputError(
                f"config.json: transformers has no {stored.get('model_type')}, and "
                f"{_NO_MODEL_CODE}. Give a causal language model."
            )
        if self._runs_code:
            self.files.code_files()
        self.config = self._load_config(trust_remote_code=self._runs_code)
        if self.config.is_encoder_decoder:
            raise InputError(
                "config.json: `is_encoder_decoder` is true. Give a causal language model."
            )

    def _describe(self) -> core.ModelSpec:
        # Importing transformers' models takes seconds, which a native model should not pay.
        from rollmesh.transformers_model.describe import describe

        code = (
            CustomCode(name=self.files.name, commit=self.files.commit) if self._runs_code else None
        )
        config = json.dumps(self.config.to_dict(), default=str)
        self.description = found = describe(ModelSource(config=config, code=code))
        given = (self.config.architectures or [found.causal_lm_class])[0]
        is_classifier = given in (found.classifier_class, OWN_CLASSIFIER)
        if given.endswith(_OTHER_TASKS) and not (is_classifier and self.config.num_labels == 1):
            raise InputError(
                f"config.json: architectures is {given}, which Rollmesh does not train. It "
                f"supports {found.causal_lm_class}, and {found.classifier_class} with one label."
            )
        # A multimodal model keeps its class, since its other tensors are carried over.
        named = found if is_classifier else found.model_copy(update={"causal_lm_class": given})
        model = core.describe_transformers_model(named.model_dump_json())
        return core.with_scalar_head(model) if is_classifier else model

    def _from_stored(self, stored: core.StateDict) -> core.StateDict:
        from rollmesh.models.transformers_weights import CheckpointNames

        names = CheckpointNames(self.description, stored)
        if names.unexpected and not self._has_warned:
            self._has_warned = True
            print_stderr(
                f"warning: config.json's model has no place for {len(names.unexpected)} tensors of "
                f"{self.name}, such as {names.unexpected[0]}. They are not used."
            )
        return names.to_engine()

    def _to_stored(self, tensors: core.StateDict, source: core.StateDict) -> core.StateDict:
        from rollmesh.models.transformers_weights import CheckpointNames

        return CheckpointNames(self.description, source).to_stored(tensors)

    def _loads_without_carried_tensors(self) -> bool:
        return False

    def _saves_code(self) -> bool:
        return self._runs_code


def accepts_auto_map(model_type: object) -> bool:
    """Whether a native family's checkpoints name code that transformers has since taken in."""
    return _is_native(model_type) and "auto_map" in core.list_config_keys(str(model_type))


def _names_family_class(stored: Mapping[str, Any]) -> bool:
    """Whether config.json's `architectures` is absent, or names the family's language model or its
    classifier with one label."""
    from transformers.models.auto import modeling_auto

    classes = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    labels = stored.get("id2label")
    if stored.get("num_labels", len(labels) if isinstance(labels, dict) else None) == 1:
        classes.append(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
    given = stored.get("architectures")
    return given is None or any(given == [each.get(stored["model_type"])] for each in classes)


def _is_native(model_type: object) -> bool:
    try:
        core.list_config_keys(str(model_type))
    except InputError:
        return False
    return True


def _is_in_transformers(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
