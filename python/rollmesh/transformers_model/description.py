"""What the controller finds out about a model, as the engine and the workers receive it.

src/schema/model/transformers_model.cpp reads the same JSON, so the two files share these names.
"""

import math
from typing import Literal

from pydantic import BaseModel, computed_field

# The class name under which a scalar head is saved if transformers has no class that fits it.
OWN_CLASSIFIER = "RollmeshForSequenceClassification"


class CustomCode(BaseModel):
    """The model whose repository holds its Python classes."""

    name: str  # a folder's absolute path, or a hub name
    commit: str | None


class ModelSource(BaseModel):
    """All that it takes to build the module."""

    config: str  # config.json, with its defaults filled in
    code: CustomCode | None = None  # set only under `trust_remote_code`
    eager_attention: bool = False


class TensorInfo(BaseModel):
    """A parameter of the module, or a buffer that checkpoints store."""

    names: list[str]  # a tied weight has several
    shape: list[int]
    # LoRA adapts a `linear`. A `conv1d` is a linear layer that is stored as [inputs, outputs]. The
    # engine holds only floats, so it gets a `bytes` buffer with one value for each of its bytes.
    role: Literal["embedding", "head", "head_bias", "linear", "conv1d", "other", "buffer", "bytes"]
    engine_name: str
    layer: int | None = None
    keeps_float32: bool = False
    item_bytes: int = 1  # of a `bytes` buffer

    @computed_field  # type: ignore[prop-decorator]
    @property
    def engine_shape(self) -> list[int]:
        """The shape in the engine, which has only vectors and matrices."""
        if len(self.shape) < 2 or self.role in ("buffer", "bytes"):
            return [math.prod(self.shape) * self.item_bytes]
        return [math.prod(self.shape[:-1]), self.shape[-1]]


class LayerInfo(BaseModel):
    """One layer, with the sizes that the planner needs. A width counts float32 values per token."""

    module: str
    saved_width: int = 0  # what autograd keeps for the backward pass
    temporary_width: int = 0
    other_weights: int = 0  # the weights that multiply each token, besides those that LoRA adapts


class AttentionCall(BaseModel):
    """One call of the attention function in a forward pass."""

    heads: int
    kv_heads: int
    size: int  # of a key or of a value, whichever is larger
    window: int  # 0 means full attention


class CacheEntry(BaseModel):
    """How one value inside the model's cache object depends on the batch."""

    batch_dim: int | None = None
    length_dim: int | None = None
    is_counter: bool = False  # it is the number of tokens so far


class OwnCacheInfo(BaseModel):
    """How to generate with the model's own cache object."""

    argument: str | None = None  # the name under which `forward` takes it; None if it is of no use
    # Which sequences one call can decode together: any, those of equal length, or only one.
    batching: Literal["padded", "equal", "none"] = "none"
    needs_positions: bool = False  # whether `forward` is given `position_ids`
    continues_prompts: bool = False  # whether a call with a cache may take several tokens
    entries: dict[str, CacheEntry] = {}  # by their paths in the object
    token_width: int = 0  # the values that the cache keeps for each token
    sequence_width: int = 0  # the values that the cache keeps for a sequence of any length


class ModelDescription(BaseModel):
    source: ModelSource
    model_type: str
    causal_lm_class: str
    classifier_class: str
    hidden: int  # the width of the head's input
    vocabulary: int
    max_positions: int
    embedding: str  # a module's name, as is `lm_head`
    lm_head: str
    ties_embedding: bool
    logit_scale: float
    logit_cap: float  # 0 means no cap
    tensors: list[TensorInfo]
    layers: list[LayerInfo]
    batches_sequences: bool  # whether whole sequences may be padded and run in one call
    # A model has `attention` if it runs on the engine's paged attention, and otherwise `own_cache`.
    attention: list[AttentionCall]
    own_cache: OwnCacheInfo | None
