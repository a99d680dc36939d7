"""The rules for the config and the logging whenever transformers builds a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

# A config.json can name kernels on the hub with these keys, and transformers would run their code.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' advice to those who call a model, which our users cannot follow."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def load_config(name: str, revision: str = "main", *, trust_remote_code: bool = False) -> Any:
    """Loads the config of a folder or a hub model, without its choice of kernels."""
    config = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code
    )
    forget_kernels(config)
    return config


def forget_kernels(config: Any) -> list[object]:
    """Removes the choice of kernels from a config or its JSON object, and from its sections.
    Returns the values that it removed from JSON objects."""
    removed: list[object] = []
    if isinstance(config, transformers.PreTrainedConfig):
        vars(config).update({f"_{key}_internal": None for key in _KERNEL_KEYS})
        sections = list(vars(config).values())
    elif isinstance(config, dict):
        keys = [key for key in config if str(key).removesuffix("_internal").endswith(_KERNEL_KEYS)]
        removed = [config.pop(key) for key in keys]
        sections = list(config.values())
    else:
        sections = config if isinstance(config, list) else []
    return removed + [value for section in sections for value in forget_kernels(section)]


def needs_eager_attention(config: Any) -> bool:
    """Whether the model caps attention's scores, which the default attention function ignores."""
    return bool(getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None))
