"""Runs a model's image processor and vision tower, which are transformers' own, on a worker."""

import base64
import copy
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollmesh.distributed.image_processor import Processor
from rollmesh.errors import InputError, first_line
from rollmesh.system import image_files

_TEXT_TABLES = ("embed_tokens.weight", "lm_head.weight")


class TowerSource(NamedTuple):
    """Where a worker finds a vision tower, and how it runs it."""

    folder: str  # on the controller's host
    weight_files: list[str]
    name: str  # a worker that lacks those files downloads this model, at `commit`
    commit: str | None
    dtype: str

    def to_text(self) -> str:
        return json.dumps(self._asdict())


def pack_image(content: bytes, size: tuple[int, int], options: dict[str, Any], tokens: int) -> str:
    """Returns an image file as the engine carries it to a worker.

    The worker scales the image to `size`, gives the processor `options`, which may differ between
    a server's adapters, and checks that the tower gives this many tokens.
    """
    return f"{json.dumps([size, options, tokens])}\n{base64.b64encode(content).decode()}"


def without_language_model(config: Any) -> Any:
    """Returns a multimodal model's config, with a language model that takes next to no memory."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    if getattr(text, "layer_types", None):
        text.layer_types = []
    return config


def open_image_encoder(description: str, device: torch.device) -> Callable[[str], torch.Tensor]:
    """Loads the tower of a `TowerSource`, and returns a function from what `pack_image` gives to
    the image's features, [tokens, 1 + layers with added features, hidden]."""
    source = TowerSource(**json.loads(description))
    is_here = all(Path(path).is_file() for path in source.weight_files)
    folder, revision = source.folder if is_here else source.name, source.commit or "main"
    model = _load_tower(folder, revision, getattr(torch, source.dtype)).to(device).eval()
    processor = Processor(folder, {}, revision)
    taken = inspect.signature(model.get_image_features).parameters

    @torch.no_grad()
    def encode(packed: str) -> torch.Tensor:
        header, _, file = packed.partition("\n")
        (width, height), options, tokens = json.loads(header)
        inputs = processor(image_files.decode(base64.b64decode(file), (width, height)), **options)
        pixels = inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        if pixels.ndim == 5:  # a tile of zeros would be taken for padding, and get no features
            pixels[..., 0, 0, 0] += torch.finfo(pixels.dtype).tiny
        given = {name: each.to(device) for name, each in inputs.items() if name in taken}
        outputs = model.get_image_features(**given, return_dict=True)
        layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        features = torch.stack([_to_rows(each) for each in layers], 1)
        if len(features) != tokens:
            raise InputError(
                f"model {source.name}: its processor gives an image {tokens} tokens, but its "
                f"vision tower {len(features)}. Check `images.processor` and the processor's files."
            )
        return features.cpu()

    return encode


def _to_rows(features: Any) -> torch.Tensor:
    """Joins one image's features, which a model returns whole or in a list, as [tokens, hidden]."""
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in features])


def _load_tower(folder: str, revision: str, dtype: torch.dtype) -> Any:
    import transformers

    from rollmesh.transformers_model.configs import load_config, quietly

    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    transformers.logging.disable_progress_bar()
    auto_class: Any = transformers.AutoModelForImageTextToText
    try:
        with quietly():  # transformers would list every weight of the language model
            model, loading_info = auto_class.from_pretrained(
                folder,
                config=without_language_model(load_config(folder, revision)),
                dtype=dtype,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **source,
            )
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"the vision tower of model {folder} does not load ({first_line(error)}). Each worker "
            "needs the model's files, from the hub or under that path."
        ) from None
    own = model.state_dict()
    faulty = {
        *loading_info["missing_keys"],
        *(name for name, *_ in loading_info["mismatched_keys"]),
        # A weight that has a scale beside it is quantised.
        *(name.partition("_scale")[0] for name in loading_info["unexpected_keys"]),
    }
    for name in sorted(faulty & own.keys()):
        if not name.endswith(_TEXT_TABLES):
            raise InputError(
                f"model {folder} lacks its vision tower's {name}, or has it quantised or in "
                "another shape. Give a model with its whole tower."
            )
    return model
