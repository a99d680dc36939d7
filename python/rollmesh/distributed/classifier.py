"""Runs a transformers sequence classifier on a worker, as a reward model."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch

from rollmesh.errors import InputError, first_line

Classify = Callable[[list[list[int]]], list[list[float]]]


class ClassifierSource(NamedTuple):
    """Where a worker finds a classifier, which it fetches itself."""

    name: str  # a folder's absolute path, or a hub name
    commit: str | None = None
    runs_code: bool = False  # whether the classes that `auto_map` names are used

    def to_text(self) -> str:
        return json.dumps(self._asdict())


def open_classifier(description: str, device: torch.device) -> Classify:
    """Loads a `ClassifierSource`, and returns a function from token sequences to their logits."""
    import transformers

    from rollmesh.transformers_model.configs import load_config, needs_eager_attention

    name, commit, runs_code = ClassifierSource(**json.loads(description))
    transformers.logging.disable_progress_bar()
    try:
        config = load_config(name, commit or "main", trust_remote_code=runs_code)
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            config=config,
            attn_implementation="eager" if needs_eager_attention(config) else None,
            revision=commit or "main",
            dtype=torch.float32,
            trust_remote_code=runs_code,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"reward model {name} does not load ({first_line(error)}). Each of its workers needs "
            "its safetensors weights, from the hub or under that path."
        ) from None
    if missing := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"reward model {name} lacks {missing[0]}, which would be random. Give a trained "
            "classifier."
        )
    model.to(device).eval()
    pad = getattr(model.config, "pad_token_id", None)

    @torch.inference_mode()
    def classify(sequences: list[list[int]]) -> list[list[float]]:
        if pad is None and len(sequences) > 1:
            return [classify([ids])[0] for ids in sequences]
        width = max(map(len, sequences))
        ids = torch.tensor([each + [pad or 0] * (width - len(each)) for each in sequences])
        mask = torch.arange(width) < torch.tensor([[len(each)] for each in sequences])
        output = model(input_ids=ids.to(device), attention_mask=mask.long().to(device))
        # Custom code with one label may leave out the labels' dimension.
        logits: list[list[float]] = output.logits.reshape(len(sequences), -1).tolist()
        return logits

    return classify
