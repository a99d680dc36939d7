"""Turns a recipe's `lora` section into the layout of a new adapter, or of one that it continues."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from rollmesh._engine import core
from rollmesh.config.training import LoraConfig
from rollmesh.errors import InputError
from rollmesh.models import lora_layout
from rollmesh.models.lora_layout import LoraLayout

_ALL_LINEAR = "all-linear"


def choose_layout(lora: LoraConfig, model: core.ModelSpec) -> LoraLayout:
    trained = _choose_trained(lora, model)
    whole = lora_layout.list_contents(model, trained)
    if not (adapted := _choose_targets(lora, model) - whole):
        raise InputError(
            "`lora.also_train` names every module that would get an adapter. Name fewer, or remove "
            "the `lora` section."
        )
    tables = len(whole.intersection(lora_layout.name_tables(model)))
    is_untied = model.is_tied and (tables == 1 or (tables == 2 and lora.untie))
    return LoraLayout(lora.rank, lora.alpha, lora.rslora, lora.dropout, adapted, trained, is_untied)


def continue_layout(lora: LoraConfig, stored: LoraLayout, model: core.ModelSpec) -> LoraLayout:
    """Returns the layout of the adapter that a run starts from. Refuses keys that contradict it."""
    given = lora.model_dump(exclude_unset=True)
    whole = lora_layout.list_contents(model, stored.trained)
    experts = stored.adapted & lora_layout.list_expert_linears(model)
    could_tie = (model.is_tied or stored.is_untied) and whole >= {*lora_layout.name_tables(model)}
    # Each key has a test of whether it agrees with the adapter, and the adapter's own value.
    keys: dict[str, tuple[bool, object]] = {
        "rank": (lora.rank == stored.rank, stored.rank),
        "alpha": (lora.alpha == stored.alpha, stored.alpha),
        "rslora": (lora.rslora == stored.rslora, stored.rslora),
        "experts": (lora.experts or not experts, True),
        "untie": (lora.untie == stored.is_untied or not could_tie, stored.is_untied),
        "targets": (
            _choose_targets(lora, model) - whole == stored.adapted,
            _summarise(map(model.transformers_name, stored.adapted)),
        ),
        "also_train": (
            lora_layout.list_contents(model, _choose_trained(lora, model)) == whole,
            _summarise(stored.trained),
        ),
    }
    for key, (agrees, own) in keys.items():
        if key in given and not agrees:
            raise InputError(
                f"`lora.{key}` is {json.dumps(given[key])}, but the run continues an adapter that "
                f"has {json.dumps(own)}. Remove the key. For a new adapter, start from a merged "
                "model, such as one from `rollmesh export`."
            )
    return dataclasses.replace(stored, dropout=given.get("dropout", stored.dropout))


def _choose_targets(lora: LoraConfig, model: core.ModelSpec) -> frozenset[str]:
    experts = lora_layout.list_expert_linears(model)
    linears = lora_layout.list_linears(model) - (set() if lora.experts else experts)
    names = {model.transformers_name(each): each for each in linears}
    for module in experts & linears:
        # PEFT takes either half's name to mean the experts' fused matrix.
        for half in ("gate_proj", "up_proj"):
            names[model.transformers_name(module).replace("gate_up_proj", half)] = module
    entries = [".*" if each == _ALL_LINEAR else each for each in lora.targets or [_ALL_LINEAR]]
    return frozenset(_match("targets", entries, names, "layer that LoRA can adapt"))


def _choose_trained(lora: LoraConfig, model: core.ModelSpec) -> frozenset[str]:
    owners = lora_layout.list_owners(model)
    found = _match("also_train", lora.also_train, {each: each for each in owners}, "module")
    return lora_layout.keep_outermost(found - {lora_layout.SCORE})


def _match(key: str, entries: Sequence[str], names: Mapping[str, str], kind: str) -> set[str]:
    """Returns the values of the `names` that any entry matches."""
    chosen = set()
    for entry in entries:
        found = [name for name in names if lora_layout.ends_with(name, entry)]
        with contextlib.suppress(re.error):
            found = found or [name for name in names if re.fullmatch(entry, name)]
        if not found:
            raise InputError(
                f"`lora.{key}` has {entry}, which matches no {kind}. Give the end of a name, or a "
                f"regular expression for a whole one. The model has {', '.join(_summarise(names))}."
            )
        chosen |= {names[name] for name in found}
    return chosen


def _summarise(modules: Iterable[str]) -> list[str]:
    """Lists modules with an N in place of each layer's number."""
    return sorted({re.sub(r"\.\d+(?=\.|$)", ".N", each) for each in modules})
