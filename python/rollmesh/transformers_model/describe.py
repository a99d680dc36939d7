"""Describes a model to the engine from its config alone, by running it with stand-in weights."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from rollmesh.errors import InputError, first_line
from rollmesh.transformers_model.configs import needs_eager_attention, quietly
from rollmesh.transformers_model.description import (
    OWN_CLASSIFIER,
    ModelDescription,
    ModelSource,
    TensorInfo,
)
from rollmesh.transformers_model.module import Body, build_config, build_module
from rollmesh.transformers_model.probes import Probes
from rollmesh.transformers_model.surrogate import add_random_weights
from rollmesh.transformers_model.trace import Trace, is_plain_linear, trace_forward

# A damaged config.json must be refused before its model exhausts the memory.
_LIMITS = {"num_hidden_layers": 4096, "hidden_size": 2**18, "intermediate_size": 2**22,
           "head_dim": 2**14, "vocab_size": 2**24}  # fmt: skip
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions")
_DEFAULT_POSITIONS = 32768  # for a model that states no limit
_TRACED_TOKENS = 64
_PROBE_SETTINGS = {
    # A scan in smaller chunks has the same result, and wastes less on the probes' short sequences.
    "chunk_size": 16,
    "mamba_chunk_size": 16,
    # Llama 4 scales its queries once its cache, padding included, has this many tokens.
    "floor_scale": 2,
}
# PEFT refuses to load an adapter for `out_proj` in these families.
_NO_OUTPUT_ADAPTERS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def describe(source: ModelSource) -> ModelDescription:
    """Raises InputError if transformers cannot run the model, or the engine cannot train it."""
    # Custom code in a folder may be edited, so its description is not cached.
    may_change = source.code and not source.code.commit
    return (_describe_json if may_change else _describe_cached)(source.model_dump_json())


def _describe_json(source: str) -> ModelDescription:
    try:
        with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _describe(ModelSource.model_validate_json(source))
    except InputError:
        raise
    except Exception as error:  # a model's code raises many kinds
        raise InputError(
            f"transformers cannot run it as a causal language model ({first_line(error)}). Check "
            "config.json, or use another model."
        ) from error


_describe_cached = functools.lru_cache(maxsize=8)(_describe_json)


def _describe(source: ModelSource) -> ModelDescription:
    config = build_config(source)
    text_config = config.get_text_config(decoder=True)
    _check_sizes(text_config.to_dict())
    source.eager_attention = needs_eager_attention(config)
    module = build_module(source, torch.float32, **_PROBE_SETTINGS)
    with contextlib.suppress(ValueError, AttributeError):
        module.set_experts_implementation("eager")  # which uses only ordinary products
    with_weights = add_random_weights(module)
    names = {each: name for name, each in module.named_modules()}
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if head is None:  # custom code often does not name its head
        head = next((each for each in reversed(names) if isinstance(each, torch.nn.Linear)), None)
    if not isinstance(embedding, torch.nn.Embedding) or not isinstance(head, torch.nn.Linear):
        raise ValueError("it has no embedding table, or no linear head")
    vocabulary, hidden = head.weight.shape
    max_positions = _read_max_positions(text_config)
    ids = _list_ordinary_ids(source, min(vocabulary, len(embedding.weight)))

    with with_weights:
        given = torch.linspace(-1, 1, 2 * hidden).view(1, 2, hidden)
        if not is_plain_linear(head, (given,), head.forward(given)):
            raise ValueError("its head is more than a linear layer")

    body = Body(module, names[head])
    with with_weights:
        trace = trace_forward(
            body, ids.repeat(_TRACED_TOKENS)[: min(_TRACED_TOKENS, max_positions)]
        )
        if not trace.layers:
            raise ValueError("it has no list of layers")
        probes = Probes(body, ids)
        probes.check_causality()
        logit_scale, logit_cap = probes.fit_logits(vocabulary)
        if logit_scale != 1 and head.bias is not None:
            raise ValueError("its head has both a bias and a factor")
        cache = probes.describe_cache()
        # State outside of attention would pass from one packed sequence to the next.
        attention = [] if cache.sequence_width else probes.probe_paged_attention(max_positions)
        together = bool(attention) or probes.batches_sequences()
        own_cache = None if attention else probes.probe_own_cache(cache, together=together)
        classifier_class = _find_classifier(source, module, names[head], probes)

    tensors = list(_list_tensors(module, trace, names[embedding], names[head]))
    layers = list(trace.layers.values())
    for tensor in tensors:
        if tensor.role == "other" and tensor.layer is not None and len(tensor.shape) > 1:
            layers[tensor.layer].other_weights += _count_active_weights(tensor, text_config)
    return ModelDescription(
        source=source,
        model_type=module.config.model_type,
        causal_lm_class=type(module).__name__,
        classifier_class=classifier_class,
        hidden=hidden,
        vocabulary=vocabulary,
        max_positions=max_positions,
        embedding=names[embedding],
        lm_head=names[head],
        ties_embedding=head.weight is embedding.weight,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        tensors=tensors,
        layers=layers,
        batches_sequences=together,
        attention=attention,
        own_cache=own_cache,
    )


def _check_sizes(config: dict[str, Any]) -> None:
    aliases = {
        "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
        "hidden_size": ("n_embd",),
    }
    for name, limit in _LIMITS.items():
        for key in (name, *aliases.get(name, ())):
            if isinstance(size := config.get(key), int) and size > limit:
                raise InputError(f"config.json: {key} is {size}, but the most is {limit}.")


def _read_max_positions(config: Any) -> int:
    stated = (getattr(config, key, None) for key in _POSITION_KEYS)
    limit = next((each for each in stated if each is not None), _DEFAULT_POSITIONS)
    if limit < 1:
        raise ValueError(f"it has {limit} positions")
    # Beyond its original context, LongRoPE changes the frequencies of every token in the batch.
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            key = "original_max_position_embeddings"
            limit = min(limit, getattr(config, key, None) or each.get(key, limit))
    return int(limit)


def _list_ordinary_ids(source: ModelSource, vocabulary: int) -> torch.Tensor:
    """Returns some ids to which the config gives no meaning, such as padding or an image."""
    special = {int(each) for each in re.findall(r'_(?:id|index)": (\d+)', source.config)}
    return torch.tensor([each for each in range(min(vocabulary, 256)) if each not in special])


def _list_tensors(module: Any, trace: Trace, embedding: str, head: str) -> Iterator[TensorInfo]:
    """Yields the tensors that text needs. Those of an idle model, such as a vision tower, are left
    out."""
    idle = tuple(
        f"{name}."
        for name, each in module.named_modules()
        if isinstance(each, transformers.PreTrainedModel)
        and trace.called.isdisjoint(each.modules())
    )
    aliases: dict[torch.Tensor, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not name.startswith(idle) and tensor.numel() > 0:
            aliases.setdefault(tensor, []).append(name)
    is_tied = module.get_parameter(f"{embedding}.weight") is module.get_parameter(f"{head}.weight")
    # The engine looks for the head's bias beside the head's matrix.
    known: list[tuple[str, Any, str]] = [
        (f"{embedding}.weight", "embedding", f"{embedding}.weight"),
        (f"{head}.weight", "head", f"{head}.weight"),
        (f"{head}.bias", "head_bias", f"{embedding if is_tied else head}.bias"),
    ]
    layers = {name: index for index, name in enumerate(trace.layers)}
    in_float32 = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    for tensor, names in aliases.items():
        parts = names[0].split(".")
        owners = [".".join(parts[:end]) for end in range(1, len(parts))]
        info = TensorInfo(
            names=names,
            shape=list(tensor.shape),
            role="other",
            engine_name=names[0],
            layer=next((layers[each] for each in owners if each in layers), None),
            keeps_float32=any(re.search(each, names[0]) for each in in_float32),
        )
        if found := next((each for each in known if each[0] in names), None):
            _, info.role, info.engine_name = found
            info.layer, info.keeps_float32 = None, False
        elif not tensor.is_floating_point():
            info.role, info.item_bytes = "bytes", tensor.itemsize
        elif not tensor.requires_grad:
            info.role = "buffer"
        elif parts[-1] == "weight" and _can_adapt(module, trace, info):
            is_conv1d = isinstance(module.get_submodule(owners[-1]), Conv1D)
            info.role = "conv1d" if is_conv1d else "linear"
        yield info


def _can_adapt(module: Any, trace: Trace, weight: TensorInfo) -> bool:
    owner = weight.names[0].rpartition(".")[0]
    if owner.endswith(".out_proj") and module.config.model_type in _NO_OUTPUT_ADAPTERS:
        return False
    # One layer's adapter could not be merged into a weight that other layers share.
    is_own = len(weight.names) == 1 and weight.layer is not None
    return is_own and not weight.keeps_float32 and owner in trace.linears


def _count_active_weights(tensor: TensorInfo, config: Any) -> int:
    """A token is multiplied by only some of the experts that one tensor stacks."""
    chosen = getattr(config, "num_experts_per_tok", None)
    if len(tensor.shape) == 3 and "experts" in tensor.engine_name and isinstance(chosen, int):
        return chosen * math.prod(tensor.shape[1:])
    return math.prod(tensor.shape)


def _find_classifier(source: ModelSource, module: Any, head: str, probes: Probes) -> str:
    """Returns the class that applies one more matrix, `score`, to the input of the model's head, as
    the engine's scalar head does."""
    config = build_config(source)
    if not source.code and type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                classifier = transformers.AutoModelForSequenceClassification.from_config(
                    config, trust_remote_code=False
                )
            own = {name for name in module.state_dict() if not name.startswith(f"{head}.")}
            fits = classifier.state_dict().keys() == own | {"score.weight"}
            if fits and probes.scores_head_input(classifier):
                return type(classifier).__name__
    return OWN_CLASSIFIER
