"""Reads a Hugging Face model from the hub or a folder, and writes one."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError
from rollmesh.models.adapter_config import ADAPTER_CONFIG
from rollmesh.models.config_keys import check_model_keys
from rollmesh.models.model_files import PROCESSOR_FILES, ModelFiles
from rollmesh.models.quantized_files import read_quantization
from rollmesh.models.tensor_files import open_tensors, save_tensors
from rollmesh.models.tokenizer_files import load_tokenizer
from rollmesh.transformers_model.configs import load_config

_GENERATION_CONFIG = "generation_config.json"


class Pretrained:
    """A Hugging Face model of a native family. Constructing one checks its config, but downloads
    no weights. `open_pretrained` also opens the models that transformers computes."""

    model_impl: Literal["native", "transformers"] = "native"
    # Whether a saved adapter's `target_modules` must give the full name of each adapted module.
    needs_full_lora_targets = False

    def __init__(
        self, name: str, revision: str = "main", *, trust_remote_code: bool = False
    ) -> None:
        self.name = name
        self.trust_remote_code = trust_remote_code
        self.files = ModelFiles(name, revision=revision)
        self._tokenizer_files = self.files
        # What `hold_source` keeps: the contents of small files by name, and the open weights.
        self._held_files: dict[str, bytes] | None = None
        self._held_weights: core.StateDict | None = None
        with self.files.prefixing_errors():
            stored = self.files.read_json("config.json")
            if stored is None and Path(name).is_absolute() and not Path(name).exists():
                raise InputError("there is no such folder. Correct the path.")
            if stored is None and Path(name).is_file():
                raise InputError("it is a file. Give the model's folder.")
            if stored is None:
                inner = Path(name, "model")
                remedy = f"Use {inner}." if inner.is_dir() else "Give a model's folder or hub name."
                if Path(name, ADAPTER_CONFIG).is_file():
                    remedy = "It is an adapter. Use a merged model, such as a run's model/."
                raise InputError(f"there is no config.json. {remedy}")
            if self.files.find(ADAPTER_CONFIG):
                raise InputError(
                    f"it holds an {ADAPTER_CONFIG} beside its model, and transformers would apply "
                    "that adapter too. Merge the adapter, or move it to a folder of its own."
                )
            self._dequantize = read_quantization(stored.get("quantization_config"))
            self._read_config(stored)
            self.model = self._describe()
        self.stored_vocabulary = self.model.vocabulary
        self._sequence_limit = sys.maxsize

    @property
    def text_config(self) -> Any:
        """The language model's config, which is a part of `config` in a multimodal model."""
        return getattr(self.config, "text_config", None) or self.config

    @property
    def notice(self) -> str | None:
        """What the user must be told about the way in which the model is computed, if anything."""
        return None

    @property
    def sees_images(self) -> bool:
        """Whether the engine gives the language model the features of images."""
        return self.model.images is not None

    def reopen(self, folder: Path) -> "Pretrained":
        """Opens a folder to which `save` has written this model."""
        return Pretrained(str(folder))

    def grow_vocabulary(self, size: int) -> None:
        """Grows the embedding and the head to `size` rows. New rows start at the old rows' mean."""
        self.text_config.vocab_size = max(size, self.model.vocabulary)
        self.model = core.with_sequence_limit(self._describe(), self._sequence_limit)

    def find_short_context(self) -> int | None:
        """Returns the longest sequence that gets LongRoPE's short frequencies, if the engine
        chooses between two sets for this model."""
        values = dict(_flatten(self.text_config.to_dict()))
        contexts = (
            int(values[key.removesuffix("rope_type") + "original_max_position_embeddings"])
            for key, value in values.items()
            if key.endswith("rope_type") and value == "longrope"
        )
        return min(contexts, default=None)

    def limit_sequences(self, tokens: int) -> None:
        """Tells the model its job's longest sequence, which decides LongRoPE's frequencies."""
        self._sequence_limit = tokens
        self.model = core.with_sequence_limit(self.model, tokens)

    def with_tokenizer_of(self, files: ModelFiles) -> Self:
        """Returns a copy that reads its tokenizer and EOS ids from an adapter's `files`."""
        other = copy.copy(self)
        other._tokenizer_files = files
        return other

    def end_ids(self) -> list[int]:
        """Returns the EOS ids from generation_config.json, or from config.json without it."""
        settings = None
        for files in (self._tokenizer_files, self.files):
            with files.prefixing_errors():
                settings = files.read_json(_GENERATION_CONFIG) if settings is None else settings
        if settings is not None:
            ids = settings.get("eos_token_id")
        elif (ids := getattr(self.config, "eos_token_id", None)) is None:
            ids = getattr(self.text_config, "eos_token_id", None)
        return [ids] if isinstance(ids, int) else list(ids or [])

    def load_tokenizer(self) -> Any:
        with self._tokenizer_files.prefixing_errors():
            # An adapter's files are not covered by the trust in its base model.
            trust = self.trust_remote_code if self._tokenizer_files is self.files else None
            tokenizer = load_tokenizer(self._tokenizer_files, trust_remote_code=trust)
            # A processor may have a template of its own, which is the one that shows images.
            if self.text_config is not self.config:
                stored = self._tokenizer_files.read_json("chat_template.json") or {}
                tokenizer.chat_template = stored.get("chat_template") or tokenizer.chat_template
        return tokenizer

    def hold_source(self, *, for_merging: bool = False) -> None:
        """Keeps all that `save` takes from the model's files, so that a run can still save after
        they have been deleted or replaced. `for_merging` keeps the weights in any case.

        Weight files are only kept open. Saving fails with a message if one is overwritten in place.
        """
        with self.files.prefixing_errors():
            if self._held_files is None:
                paths = [self.files.find(_GENERATION_CONFIG), *self.files.processor_files()]
                self._held_files = {path.name: path.read_bytes() for path in paths if path}
            if self._held_weights is None and (for_merging or self.model.carried_tensors):
                self._held_weights = self._open_files(keep_open=True)

    @contextlib.contextmanager
    def open_weights(self, *, scalar_head: bool = False) -> Iterator[core.StateDict]:
        """Yields the weights. With `scalar_head`, a model that has none gets an all-zero one."""
        with self.files.prefixing_errors():
            weights = self._add_rows(self._from_stored(self._held_weights or self._open_files()))
            yield (
                core.add_scalar_head(self.model, weights)
                if scalar_head and not self.model.scalar_head
                else weights
            )

    def save(
        self,
        tensors: core.StateDict,
        dtype: str,
        folder: Path,
        *,
        scalar_head: bool,
        writers: core.WorkerGroup | None = None,
        is_checkpoint: bool = False,
    ) -> None:
        """Writes the weights and configs to `folder`. If float16 would overflow, uses float32.

        The weights get the names that they have in this model's files, and the tensors that the
        model carries over are copied from there. `writers` are the workers that hold the tensors,
        if any do. The checkpoint of a native text model carries nothing over, since it loads
        without that.
        """
        self.hold_source()
        # Rounding a float32 router or its selection bias would change which experts it chooses.
        tensors.saved_dtypes |= dict.fromkeys(self.model.float32_names, torch.float32)
        if self._held_weights and not (is_checkpoint and self._loads_without_carried_tensors()):
            tensors = self._to_stored(tensors, self._held_weights)
        try:
            save_tensors(tensors, getattr(torch, dtype), folder, "model", writers)
        except OverflowError:
            dtype = "float32"
            save_tensors(tensors, torch.float32, folder, "model", writers)
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        if self.text_config is not self.config:
            config.text_config.dtype = dtype
        if not self._saves_code():
            vars(config).pop("auto_map", None)
        model = core.with_scalar_head(self.model) if scalar_head else self.model
        config.architectures = [model.transformers_class] if model.transformers_class else None
        if scalar_head:
            # With another `problem_type`, transformers' pipeline would apply a sigmoid to the
            # score.
            config.num_labels, config.problem_type = 1, "regression"
        config.save_pretrained(folder)
        for name, content in (self._held_files or {}).items():
            if not (scalar_head and name == _GENERATION_CONFIG):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

    def save_processor(self, folder: Path) -> None:
        """Copies the files of a multimodal model's processor, which `save` also does."""
        self.hold_source()
        for name, content in (self._held_files or {}).items():
            if name in PROCESSOR_FILES:
                (folder / name).write_bytes(content)

    def _read_config(self, stored: Mapping[str, Any]) -> None:
        """Sets `config`, given the contents of config.json."""
        check_model_keys(stored)
        self.config = self._load_config(trust_remote_code=False)
        if self.text_config is not self.config:
            text_type = {"model_type": self.text_config.model_type}
            check_model_keys((stored.get("text_config") or {}) | text_type)
        if hasattr(self.text_config, "rope_parameters"):
            # Standardise the RoPE parameters, as transformers does when it builds a model. Some
            # top-level keys then override those inside `rope_parameters`.
            self.text_config.standardize_rope_params()

    def _load_config(self, *, trust_remote_code: bool) -> Any:
        folder = self.files.folder()
        try:
            config = load_config(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers' validators raise many kinds
            fault = " ".join(str(error).split())
            raise InputError(f"transformers refuses config.json: {fault}") from None
        # The engine computes with unquantised weights, and saves those.
        vars(config).pop("quantization_config", None)
        return config

    def _from_stored(self, stored: core.StateDict) -> core.StateDict:
        """Returns the tensors of the model's files under names that the engine reads."""
        return stored

    def _to_stored(self, tensors: core.StateDict, source: core.StateDict) -> core.StateDict:
        return core.add_carried_tensors(self.model, source, tensors)

    def _loads_without_carried_tensors(self) -> bool:
        """Whether the engine's tensors, under their own names, make a model that loads."""
        return not self.model.text_model_prefix

    def _saves_code(self) -> bool:
        """Whether a saved model has the code that `auto_map` names."""
        return False

    def _open_files(self, *, keep_open: bool = False) -> core.StateDict:
        return self._dequantize(open_tensors(self.files.weight_files(), keep_open=keep_open))

    def _describe(self) -> core.ModelSpec:
        return core.describe_model(dict(_flatten(self.config.to_dict())))

    def _add_rows(self, stored: core.StateDict) -> core.StateDict:
        added = self.model.vocabulary - self.stored_vocabulary
        if not added:
            return stored
        model = self.model
        names = model.list_stored_names(model.embedding_name)
        names += model.list_stored_names(model.lm_head_name)
        biases = {name.removesuffix("weight") + "bias" for name in names}
        grown = {
            name: [shape[0] + added, *shape[1:]]
            for name, shape in stored.shapes.items()
            if (name in names and len(shape) == 2) or (name in biases and len(shape) == 1)
        }

        def read(name: str) -> torch.Tensor:
            tensor = stored.read(name)
            mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
            return torch.cat([tensor, mean.expand(added, *mean.shape)])

        return core.overlay(stored, core.StateDict(grown, read))


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | str) or (
            isinstance(value, list | tuple)
            and any(all(isinstance(item, kind) for item in value) for kind in (str, int | float))
        ):
            yield f"{prefix}{key}", value
