"""Predicts the time and memory of other frameworks' runs, each described by a row of a table."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rollmesh._engine import core
from rollmesh.data.columns import RowValues
from rollmesh.data.sources.reader import open_file
from rollmesh.errors import InputError
from rollmesh.planning.constants import (
    WorkloadKind,
    family_of,
    find_cost_constants,
    make_device,
    read_table,
)
from rollmesh.planning.gpus import find_gpu
from rollmesh.system.progress import Progress

T = TypeVar("T")

_MAX_SIZE = 2**24
_MAX_LAYERS = 1024
_VALUE_BYTES = {
    "": 2,
    "bf16": 2,
    "fp16": 2,
    "bfloat16": 2,
    "float16": 2,
    "fp8": 1,
    "fp32": 4,
    "float32": 4,
}
# The fraction of the forward pass that each kind of activation recomputation repeats.
# `selective` repeats only attention, whose share the cost model works out.
_RECOMPUTED = {"": 0.0, "none": 0.0, "selective": 0.0, "selective_op": 0.2, "full": 1.0}
# These frameworks' tp always comes with sequence parallelism.
_SPLITTING_SEQUENCES = ("torchtitan", "torchtitan+compile")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


class SimulatedRun(NamedTuple):
    kind: WorkloadKind
    framework: str
    chip: str
    predictor: core.RunPredictor


def simulate(path: Path) -> str:
    """Returns the table at `path` as CSV, with three added columns of predictions."""
    rows = []
    unknown: dict[tuple[WorkloadKind, str], None] = {}
    source = open_file(path.absolute(), ("layers",))
    for position, values in source.rows:
        try:
            kind, framework, chip, predictor = describe(values)
        except InputError as error:
            raise InputError(f"{source.place(position)}: {error}") from None
        if family_of(framework) not in read_table(kind):
            unknown[kind, framework] = None
        outcome = predictor.predict(find_cost_constants(kind, framework, chip))
        rows.append(
            values
            | {
                "predicted_time_s": f"{outcome.seconds:.6g}",
                "predicted_mem_gib": f"{outcome.peak_bytes / 2**30:.4g}",
                "predicted_fits": int(outcome.fits),
            }
        )
    if not rows:
        raise InputError(f"{path} has no rows. Add one for each run.")
    for note in source.notes:
        Progress().warn(note)
    for kind, framework in unknown:
        known = ", ".join(filter(None, read_table(kind)))
        Progress().warn(
            f"the framework `{framework[:80]}` has no constants for {kind}, so it gets those of "
            f"the others together. These have their own: {known}."
        )
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def describe(values: RowValues) -> SimulatedRun:
    """Builds the run that a row describes, without reading the row's measured time or memory."""
    row = _RunRow(values)
    generates = bool(row.text("gen_len"))
    prefix = "gen_" if generates else ""
    tp, pp = row.size(f"{prefix}tp", 1), row.size(f"{prefix}pp", 1)
    dp = row.size("dp", max(1, row.size("n_gpus", 1) // (tp * pp)))
    if dp * tp * pp > row.size("n_gpus", dp * tp * pp):
        raise InputError(
            f"dp, tp and pp take {dp * tp * pp} GPUs, more than `n_gpus`. Correct the row."
        )
    model = _read_model(row, tp, pp)
    gpu, node_size = find_gpu(row.text("gpu")), row.size("gpus_per_node", 8)
    if row.text("inter_node_gbit_per_node"):
        gpu = gpu._replace(network_gbit=row.size("inter_node_gbit_per_node") * 8 / node_size)
    value_bytes = row.choice("dtype", _VALUE_BYTES)
    splits_by_default = family_of(row.text("framework")) in _SPLITTING_SEQUENCES
    style = core.ExecutionStyle(
        value_bytes=value_bytes if generates else max(2, value_bytes),
        splits_sequences=row.choice("sequence_parallel", _FLAGS | {"": splits_by_default}),
        stores_scores=row.text("attention") == "unfused",
        recomputed=row.choice("recompute", _RECOMPUTED),
        sharding=row.choice("zero_stage", {"": 0, "0": 0, "1": 1, "2": 2, "3": 3}),
        interleave=row.size("interleave", 1),
        recomputes_attention=row.text("recompute") == "selective",
    )
    run = core.PublishedRun(
        model,
        core.MeshShape(dp, pp, tp),
        node_size,
        batch=row.size("batch" if generates else "global_batch"),
        tokens=row.size("prompt_len" if generates else "seq_len"),
        micro_batch=row.size("micro_batch", 1),
        style=style,
        new_tokens=row.size("gen_len") if generates else 0,
    )
    kind: WorkloadKind = "generation" if generates else "training"
    predictor = core.RunPredictor(run, make_device(gpu, value_bytes))
    return SimulatedRun(kind, row.text("framework"), gpu.chip, predictor)


class _RunRow:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def text(self, name: str) -> str:
        value = self._values.get(name)
        return "" if value is None else str(value).strip().lower().removesuffix(".0")

    def size(self, name: str, default: int | None = None) -> int:
        text = self.text(name)
        if not text and default is not None:
            return default
        if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= _MAX_SIZE):
            raise InputError(
                f"`{name}` is {text[:80] or 'empty'}. Give a whole number from 1 to {_MAX_SIZE:,}."
            )
        return int(text)

    def choice(self, name: str, meanings: Mapping[str, T]) -> T:
        if (text := self.text(name)) not in meanings:
            raise InputError(
                f"`{name}` is {text[:80]}. Give one of {', '.join(filter(None, meanings))}."
            )
        return meanings[text]


def _read_model(row: _RunRow, tp: int, pp: int) -> core.DenseSizes:
    layers, hidden, heads = row.size("layers"), row.size("hidden"), row.size("heads")
    kv_heads = row.size("kv_heads", heads)
    if max(pp, layers) > _MAX_LAYERS or tp > heads or heads % kv_heads:
        raise InputError(
            f"layers and pp must be at most {_MAX_LAYERS}, tp at most the heads, and those a "
            "multiple of kv_heads. Correct the row."
        )
    gated = row.choice("gated", _FLAGS | {"": False})
    return core.DenseSizes(
        layers,
        hidden,
        heads,
        kv_heads,
        head_size=row.size("head_dim", max(1, hidden // heads)),
        intermediate=max(tp, row.size("ffn", 4 * hidden)),
        vocabulary=max(tp, row.size("vocab", 50257)),
        gated=gated,
        tied=row.choice("tied_embeddings", _FLAGS | {"": not gated}),
    )
