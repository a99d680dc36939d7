"""Compiles the Triton kernels into binaries for the engine, which needs no driver or toolkit.

Triton keeps what it has compiled in a cache on disk, `~/.triton/cache` by default.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, Literal

from rollmesh._engine import core
from rollmesh.kernels.tiles import Tile, list_tiles

_THREADS_PER_WARP = 32
_ALIGNMENT = 16  # the engine marks the addresses and sizes that are multiples of this
_FIRST_TO_OVERLAP = 90


@dataclasses.dataclass(frozen=True)
class Compiler:
    capability: int
    image: Literal["cubin", "ptx"] = "cubin"  # the driver loads either
    tiles: Mapping[str, Tile] = dataclasses.field(default_factory=dict)  # these replace the usual

    def find_tile(self, name: str) -> Tile:
        return {**list_tiles(self.capability), **self.tiles}[name]

    def build(self, variant: core.KernelVariant) -> Any:
        """Returns Triton's `CompiledKernel`, with the code of every stage."""
        # Only torch's CUDA wheels bring Triton along, so a machine with no GPU may lack it.
        import triton
        from triton.backends.compiler import GPUTarget

        module, _, name = variant.kernel.partition(".")
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        tile = self.find_tile(variant.tile)
        signature = dict.fromkeys(function.arg_names, "constexpr")
        settings = {"overlaps": self.capability >= _FIRST_TO_OVERLAP, **tile.sizes}
        constants: dict[str, int | None] = {
            name: value for name, value in settings.items() if name in signature
        }
        expected = [name for name in signature if name not in constants]
        if (given := [each.name for each in variant.parameters]) != expected:
            raise TypeError(f"{variant.kernel} takes {expected}, but the engine passes {given}")
        hints = {}
        for index, parameter in enumerate(variant.parameters):
            if parameter.type == "constexpr":
                constants[parameter.name] = parameter.value
            else:
                signature[parameter.name] = parameter.type
            if parameter.is_aligned:
                hints[index,] = [["tt.divisibility", _ALIGNMENT]]
        return triton.compile(
            triton.compiler.ASTSource(function, signature, constants, hints),
            GPUTarget("cuda", self.capability, _THREADS_PER_WARP),
            {
                "num_warps": tile.warps,
                "num_stages": tile.stages,
                "maxnreg": tile.max_registers,
                "launch_pdl": bool(constants.get("overlaps")),
                # If the compiler chose which multiplications to fuse with an addition, two kernels
                # could round the same expression differently.
                "enable_fp_fusion": False,
            },
        )

    def compile(self, variant: core.KernelVariant) -> core.KernelBinary:
        kernel = self.build(variant)
        if kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
            raise RuntimeError(f"{variant.kernel} needs scratch memory, which the engine lacks")
        return core.KernelBinary(
            image=kernel.asm[self.image],
            symbol=kernel.metadata.name,
            threads=kernel.metadata.num_warps * _THREADS_PER_WARP,
            shared_bytes=kernel.metadata.shared,
            overlaps=kernel.metadata.launch_pdl,
            tile=dict(self.find_tile(variant.tile).sizes),
        )
