"""The recipe's keys, with their types and defaults."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

# The upper limits keep the engine's products of sizes within 64 bits.
Count = Annotated[int, Field(ge=1, le=2**24)]
Amount = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
One = Annotated[int, Field(ge=1, le=1)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _auto_as_empty(value: object) -> object:
    return {} if value == "auto" else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Columns(Section):
    prompt: Text = "prompt"


class Data(Section):
    train: Path
    eval: Path | None = None
    columns: Columns = Columns()
    shuffle: bool = True
    chat: bool = False
    max_prompt_tokens: Count | None = None


class Batch(Section):
    rows: Annotated[int, Field(ge=1, le=2**16)] = 4
    samples: Annotated[int, Field(ge=1, le=2**12)] = 8
    updates: Count = 1

    @model_validator(mode="after")
    def _has_a_row_per_update(self) -> Self:
        if self.updates > self.rows:
            raise ValueError(
                f"batch.updates is {self.updates}, but each update needs one of the step's "
                f"{self.rows} rows. Lower it, or raise batch.rows."
            )
        return self


class Sampling(Section):
    max_new_tokens: Count = 256
    temperature: Amount = 1.0
    top_k: Annotated[int, Field(ge=0, le=2**24)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    ignore_eos: bool = False
    stop: Annotated[list[Text], BeforeValidator(_as_list)] = []


class Evaluation(Section):
    samples: Annotated[int, Field(ge=1, le=2**12)] | None = None
    temperature: Amount | None = None


class Loss(Section):
    aggregation: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"] = "token-mean"
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    clip_high: Amount = 0.2
    kl: Amount = 0.0


class Optimizer(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: Amount = 1e-6
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0, le=2**24)] = 0


class CallPlacement(Section):
    workers: Annotated[
        list[Annotated[int, Field(ge=0, le=0)]], Field(min_length=1, max_length=1)
    ] = [0]
    dp: One = 1
    tp: One = 1
    pp: One = 1
    micro_batch_tokens: Count | None = None


class GeneratePlacement(CallPlacement):
    cache_tokens: Annotated[int, Field(ge=1, le=2**32)] | None = None


class TrainPlacement(CallPlacement):
    recompute: bool | None = None


class Placement(Section):
    generate: GeneratePlacement | None = None
    reference: CallPlacement | None = None
    train: TrainPlacement | None = None


class Recipe(Section):
    model: Text
    algorithm: Literal["grpo"] = "grpo"
    output: Path
    steps: Count | None = None
    epochs: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: Data
    reward: Text
    batch: Batch = Batch()
    sampling: Sampling = Sampling()
    eval: Evaluation = Evaluation()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Text = "auto"
    workers: Literal["auto", "1"] = "auto"
    launcher: Literal["auto", "local"] = "auto"
    placement: Annotated[Placement, BeforeValidator(_auto_as_empty)] = Placement()

    @model_validator(mode="before")
    @classmethod
    def _has_one_length(cls, values: dict[str, object]) -> dict[str, object]:
        if values.get("epochs") is None:
            return values if values.get("steps") is not None else {**values, "steps": 100}
        if values.get("steps") is not None:
            raise ValueError("steps and epochs are both set. Remove one of them.")
        return values


def list_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, each section before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from list_keys(kind, f"{prefix}{name}.")
