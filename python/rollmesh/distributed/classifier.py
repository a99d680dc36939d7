"""Runs a transformers sequence classifier on a worker, as a reward model."""

from collections.abc import Callable

import torch

from rollmesh.errors import InputError, first_line

Classify = Callable[[list[list[int]]], list[list[float]]]


def open_classifier(name: str, device: torch.device) -> Classify:
    """Loads the classifier, and returns a function from token sequences to their logits.

    `name` is a folder's absolute path, or a hub model as owner/model@commit.
    """
    import transformers

    from rollmesh.transformers_model.configs import load_config, needs_eager_attention

    name, _, commit = (name, "", "") if name.startswith("/") else name.partition("@")
    transformers.logging.disable_progress_bar()
    try:
        config = load_config(name, commit or "main")
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            config=config,
            attn_implementation="eager" if needs_eager_attention(config) else None,
            revision=commit or "main",
            dtype=torch.float32,
            trust_remote_code=False,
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
        logits: list[list[float]] = model(
            input_ids=ids.to(device), attention_mask=mask.long().to(device)
        ).logits.tolist()
        return logits

    return classify
