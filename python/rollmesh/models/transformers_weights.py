"""Translates between a checkpoint's tensors and those of a model that transformers computes.

transformers renames many tensors when it loads them, and fuses some. The engine holds the tensors
of the loaded module. A saved model gets the names and shapes of the checkpoint back.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from rollmesh._engine import core
from rollmesh.errors import InputError, first_line
from rollmesh.transformers_model.configs import quietly
from rollmesh.transformers_model.description import ModelDescription
from rollmesh.transformers_model.module import build_module

_SCORE = "score.weight"
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$")
_BUFFER_ROLES = ("buffer", "bytes")

Tensors = dict[str, torch.Tensor]
Read = Callable[[str], torch.Tensor]


@dataclasses.dataclass(eq=False)
class _Fusion:
    """Stored tensors from which transformers computes some of the module's."""

    converter: Any
    first_target: str
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # with each one's pattern
    targets: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # with their shapes


class CheckpointNames:
    """Matches the tensors of one checkpoint to the module's. It reads none until asked."""

    def __init__(self, description: ModelDescription, stored: core.StateDict) -> None:
        self._description = description
        self._stored = stored
        self._infos = {name: each for each in description.tensors for name in each.names}
        self._module = module = build_module(description.source, torch.float32)
        self._renamed: dict[str, str] = {}  # the stored name of each of the module's names
        self._fusions: list[_Fusion] = []
        # Tensors that text does not need, or that transformers ignores.
        self._carried: list[str] = []
        self.unexpected: list[str] = []  # those of them that transformers would warn about

        with quietly():
            transforms = get_model_conversion_mapping(module)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        known, prefix = module.state_dict(), module.base_model_prefix
        fusions: dict[str, _Fusion] = {}
        ignored = [*(module._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        for key in sorted(stored.shapes.keys() - {_SCORE}, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name not in self._infos:
                self._carried.append(key)
                if name not in known and not any(re.search(each, name) for each in ignored):
                    self.unexpected.append(key)
            elif pattern is None:
                self._renamed[name] = key
            else:
                fusions.setdefault(name, _Fusion(by_pattern[pattern], name)).sources[key] = pattern
        module._weight_conversions = [each for each in transforms if each.was_used()]
        shapes = stored.shapes
        for fusion in fusions.values():
            fusion.targets = _list_shapes(self._fuse(fusion, lambda key: _make_meta(shapes[key])))
            self._fusions.append(fusion)

    def to_engine(self) -> core.StateDict:
        """Returns the checkpoint under the engine's names. A missing parameter is left out."""
        stored, head = self._stored, f"{self._description.lm_head}.weight"
        fuse = functools.lru_cache(maxsize=1)(lambda fusion: self._fuse(fusion, stored.read))
        fused = {name: fusion for fusion in self._fusions for name in fusion.targets}
        in_module = core.overlay(
            core.rename_tensors(stored, self._renamed),
            core.StateDict(
                {name: fusion.targets[name] for name, fusion in fused.items()},
                lambda name: fuse(fused[name])[name],
            ),
        )
        shapes = in_module.shapes
        names, reshaped, buffers = {}, {}, {}
        for info in self._description.tensors:
            found = next((name for name in info.names if name in shapes), None)
            # A tensor of the wrong shape keeps it, and the engine then refuses it by name.
            is_right = found is not None and shapes[found] == info.shape
            if info.role in _BUFFER_ROLES and (is_right or found is None):
                buffers[info.engine_name] = info, found
            elif found:
                names[info.engine_name] = found
                reshaped[info.engine_name] = info.engine_shape if is_right else shapes[found]
        if head in shapes:  # the engine checks that a tied head equals the embedding
            names.setdefault(head, head)

        def read_buffer(name: str) -> torch.Tensor:
            info, found = buffers[name]
            value = initial = self._module.get_parameter_or_buffer(info.names[0])
            if found in self._renamed:
                key = self._renamed[found]
                value = core.carry_tensors(stored, [key]).read(key)
            elif found:
                value = in_module.read(found)
            elif initial.is_meta:
                raise InputError(f"the weights lack {name}. Use a complete checkpoint.")
            flat: torch.Tensor = value.to(initial.dtype).flatten()
            return (flat.view(torch.uint8) if info.role == "bytes" else flat).float()

        weights = core.overlay(
            core.reshape_tensors(core.rename_tensors(in_module, names), reshaped),
            core.StateDict(
                {name: each.engine_shape for name, (each, _) in buffers.items()}, read_buffer
            ),
        )
        return _add_score(weights, stored)

    def to_stored(self, weights: core.StateDict) -> core.StateDict:
        """Returns the engine's `weights` as this checkpoint would store them, with the tensors that
        it carries over. The weights may have a scalar head in place of the checkpoint's."""
        held = weights.shapes
        carried, names, shapes = list(self._carried), {}, {}
        for name, key in self._renamed.items():
            info = self._infos[name]
            if info.role in _BUFFER_ROLES:
                carried.append(key)
            elif info.engine_name in held:
                is_head = _SCORE in held and name.startswith(f"{self._description.lm_head}.")
                key = info.engine_name if is_head else key
                names[key], shapes[key] = info.engine_name, info.shape
        renamed = core.reshape_tensors(core.rename_tensors(weights, names), shapes)
        result = core.overlay(core.carry_tensors(self._stored, carried), renamed)
        return _add_score(core.overlay(result, self._split_fused(weights)), weights)

    def _split_fused(self, weights: core.StateDict) -> core.StateDict:
        def read(name: str) -> torch.Tensor:
            info = self._infos[name]
            return weights.read(info.engine_name).cpu().reshape(info.shape)

        held = weights.shapes
        shapes: dict[str, list[int]] = {}
        owners: dict[str, _Fusion] = {}
        for fusion in self._fusions:
            if all(self._infos[name].engine_name in held for name in fusion.targets):
                parts = self._split(fusion, lambda name: _make_meta(self._infos[name].shape))
                shapes |= _list_shapes(parts)
                owners |= dict.fromkeys(parts, fusion)
        # Files are written in order of name, in which two fusions' tensors may alternate.
        split = functools.lru_cache(maxsize=4)(lambda fusion: self._split(fusion, read))
        return core.StateDict(shapes, lambda key: split(owners[key])[key].contiguous())

    def _fuse(self, fusion: _Fusion, read: Read) -> Tensors:
        converter = copy.deepcopy(fusion.converter)
        for key, pattern in fusion.sources.items():
            converter.add_tensor(fusion.first_target, key, pattern, read(key))
        try:
            fused = converter.convert(
                fusion.first_target, model=self._module, config=self._module.config
            )
        except Exception as error:  # transformers raises many kinds
            raise InputError(
                f"the weights' parts of {fusion.first_target} do not fit together "
                f"({first_line(error)}). Use the config.json and weights that were saved together."
            ) from None
        return {name: each[0] if isinstance(each, list) else each for name, each in fused.items()}

    def _split(self, fusion: _Fusion, read: Read) -> Tensors:
        fused = {name: read(name) for name in fusion.targets}
        parts: Tensors = loading.revert_weight_conversion(self._module, fused)
        return parts


def _add_score(weights: core.StateDict, source: core.StateDict) -> core.StateDict:
    names = {_SCORE: _SCORE} if _SCORE in source.shapes else {}
    return core.overlay(weights, core.rename_tensors(source, names))


def _make_meta(shape: list[int]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _list_shapes(tensors: Tensors) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in tensors.items()}
