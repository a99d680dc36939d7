"""Loads a model's image processor, which the controller and the vision tower's workers share."""

import inspect
import json
from typing import Any

import torch

from rollmesh.errors import InputError, first_line, suggest

# For images, each value lays out the same tokens as its key, and needs no further package.
_PLAINER_PROCESSORS = {"SmolVLMProcessor": "Idefics3Processor"}


class Processor:
    """transformers' processor of a model, on Pillow, and without its part for videos.

    The other backend and the part for videos need torchvision, which pins torch's version.
    """

    def __init__(self, folder: str, options: dict[str, Any], revision: str = "main") -> None:
        import transformers

        from rollmesh.transformers_model.configs import load_config

        source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        try:
            config = load_config(folder, revision)
            processors: Any = transformers.PROCESSOR_MAPPING
            name = processors[type(config)].__name__
            base = getattr(transformers, _PLAINER_PROCESSORS.get(name, name))
            stored, _ = base.get_processor_dict(folder, revision=revision)
            own_keys = inspect.signature(base).parameters.keys() - set(base.get_attributes())
            unchecked = {"check_argument_for_proper_class": lambda *_: None}
            self._processor = type(name, (base,), unchecked)(
                image_processor=transformers.AutoImageProcessor.from_pretrained(
                    folder, backend="pil", **source, **options
                ),
                tokenizer=transformers.AutoTokenizer.from_pretrained(folder, **source),
                **{key: stored[key] for key in own_keys & stored.keys()},
            )
        except Exception as error:  # transformers raises many kinds
            raise InputError(
                f"the model's image processor does not load ({first_line(error)}). Check "
                "`images.processor`, and save the processor beside the model."
            ) from None
        self.image_processor = self._processor.image_processor
        known = self.image_processor.valid_kwargs.__annotations__
        for key in sorted(options.keys() - known.keys()):
            raise InputError(
                f"the model's image processor has no setting `{key}`, which `images.processor` "
                f"gives. {suggest(key, known)}"
            )
        self._options = dict(options)
        # A processor replaces the saved settings of pan and scan with its own defaults, unless each
        # call gives them. A model would then be served without the crops that it was trained on.
        defaults = getattr(self._processor, "images_kwargs", {})
        for key in (key for key in known if "pan_and_scan" in key):
            saved = getattr(self.image_processor, key, None)
            if (value := defaults.get(key) if saved is None else saved) is not None:
                setattr(self.image_processor, key, value)
                self._options[key] = value
        self.tokenizer = self._processor.tokenizer
        self.placeholder: str = self._processor.image_token  # what a chat template writes

    def find_changes(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Returns the options that turn the image processor into the one with these settings."""
        try:
            other = type(self.image_processor).from_dict(stored)
            own, theirs = (
                json.loads(each.to_json_string()) for each in (self.image_processor, other)
            )
        except Exception as error:  # transformers raises many kinds
            raise InputError(
                f"its image processor does not load ({first_line(error)}). Save it again, or "
                "remove its files."
            ) from None
        known = self.image_processor.valid_kwargs.__annotations__
        return {key: theirs[key] for key in known if theirs.get(key) not in (None, own.get(key))}

    def __call__(self, image: Any, **overrides: Any) -> dict[str, torch.Tensor]:
        """Returns the model's inputs for a text that is just one image."""
        inputs = self._processor(
            text=[self.placeholder],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
            **(self._options | overrides | {"do_convert_rgb": True}),
        )
        return dict(inputs)
