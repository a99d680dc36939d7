"""Says which weights a LoRA adapter has, whether a recipe chose them or PEFT's files did."""

import dataclasses
import math
from collections.abc import Set

from rollmesh._engine import core
from rollmesh.models import expert_adapters

PREFIX = "base_model.model."  # of the name of each of an adapter's tensors
SCORE = "score"  # the module of a scalar head


@dataclasses.dataclass(frozen=True)
class LoraLayout:
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    adapted: frozenset[str]  # the engine's names of the modules that have low-rank factors
    # transformers' names of the modules that train whole, with all that they contain. A scalar head
    # always does, and is not listed.
    trained: frozenset[str] = frozenset()
    is_untied: bool = False  # whether the base's tied embedding and head become two matrices
    # The ids whose rows train, in ascending order. A tied head has none of its own.
    embedding_tokens: tuple[int, ...] = ()
    head_tokens: tuple[int, ...] = ()

    def apply(self, model: core.ModelSpec, seed: int = 0) -> core.ModelSpec:
        """Returns the model with this adapter. `seed` decides what dropout drops."""
        linears = list_linears(model)
        alpha = self.alpha * (math.sqrt(self.rank) if self.rslora else 1)
        has_experts = not self.adapted.isdisjoint(list_expert_linears(model))
        whole = list_contents(model, self.trained)
        model = core.with_lora(model, self.rank, alpha, has_experts)
        model = core.with_lora_modules(model, linears - self.adapted, whole)
        model = core.with_lora_dropout(model, self.dropout, seed)
        head_tokens = () if model.scalar_head else self.head_tokens
        return core.with_trainable_tokens(model, self.embedding_tokens, head_tokens)


def list_linears(model: core.ModelSpec) -> set[str]:
    """Returns the engine's names of the modules that LoRA can adapt."""
    return {name for name, is_linear in core.list_modules(model).items() if is_linear}


def list_expert_linears(model: core.ModelSpec) -> set[str]:
    """Returns those of `list_linears` that stack the matrices of routed experts."""
    if not model.has_experts:
        return set()
    shapes = core.list_stored_shapes(core.with_lora(model, 1, 1))
    return {
        module_of(name) for name, shape in shapes.items() if expert_adapters.is_stacked(name, shape)
    }


def name_tables(model: core.ModelSpec) -> tuple[str, str]:
    """Returns the engine's names of the modules of the embedding and of the language-model head."""
    return model.embedding_name.removesuffix(".weight"), model.lm_head_name.removesuffix(".weight")


def list_owners(model: core.ModelSpec) -> set[str]:
    """Returns the modules of transformers that hold any of the engine's."""
    return {each for own in _map_owners(model).values() for each in own}


def _map_owners(model: core.ModelSpec) -> dict[str, list[str]]:
    """Maps each of the engine's modules to those of transformers that hold it, outermost first. A
    tied head is listed too."""
    modules = {*core.list_modules(model), *name_tables(model)[1:] * model.is_tied}
    # The engine takes some tensors for modules of their own, but transformers does not.
    tensors = core.list_stored_shapes(model)
    owners = {}
    for module in modules:
        parts = model.transformers_name(module).split(".")
        depth = len(parts) - (module in tensors)
        owners[module] = [".".join(parts[: end + 1]) for end in range(depth)]
    return owners


def list_contents(model: core.ModelSpec, owners: Set[str]) -> set[str]:
    """Returns the engine's modules within these modules of transformers."""
    if not owners:
        return set()
    return {name for name, own in _map_owners(model).items() if not owners.isdisjoint(own)}


def ends_with(module: str, suffix: str) -> bool:
    """Matches a module's name as the entries of PEFT's lists do."""
    return f".{module}".endswith(f".{suffix}")


def is_factor(tensor: str) -> bool:
    return tensor.endswith((".lora_A.weight", ".lora_B.weight"))


def module_of(factor: str) -> str:
    return factor.removeprefix(PREFIX).rpartition(".lora_")[0]


def keep_outermost(modules: Set[str]) -> frozenset[str]:
    """Leaves out each of transformers' modules that lies within another of them."""
    return frozenset(
        each for each in modules if not any(each.startswith(f"{other}.") for other in modules)
    )
