"""Reads the `quantization_config` of a checkpoint that is released in a quantised format."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic

from rollmesh._engine import core
from rollmesh.errors import InputError

Dequantize = Callable[[core.StateDict], core.StateDict]

_BlockSize = Annotated[int, pydantic.Field(ge=1, le=2**24)]


class _Quantization(pydantic.BaseModel, extra="forbid"):
    """These keys are accepted and not needed, since the files show which tensors are quantised."""

    modules_to_not_convert: Any = None
    dequantize: Any = None


class _Mxfp4(_Quantization):
    quant_method: Literal["mxfp4"]


class _Fp8(_Quantization):
    quant_method: Literal["fp8"]
    weight_block_size: tuple[_BlockSize, _BlockSize] = (128, 128)
    activation_scheme: Literal["dynamic"] = "dynamic"
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"
    weight_per_tensor: Literal[False] = False
    act_per_tensor: Literal[False] = False
    modules_to_convert: Any = None
    ignored_layers: Any = None


def read_quantization(stored: object) -> Dequantize:
    """Returns the function that dequantises a checkpoint's tensors, given its
    `quantization_config`. Raises for a format that Rollmesh does not read."""
    if not stored:
        return lambda tensors: tensors
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    if method not in ("fp8", "mxfp4"):
        raise _refuse("quant_method", method)
    try:
        if method == "mxfp4":
            _Mxfp4.model_validate(stored)
            return core.dequantize_mxfp4
        block = _Fp8.model_validate(stored).weight_block_size
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _refuse(str(first["loc"][0]), first["input"]) from None
    return lambda tensors: core.dequantize_fp8(tensors, *block)


def _refuse(key: str, value: object) -> InputError:
    return InputError(
        f"config.json: quantization_config.{key} is {value}, which Rollmesh does not read. It "
        "reads fp8 with block scales, and mxfp4. Use an unquantised checkpoint."
    )
