"""Formats a plan for `plan.json` and for the table that `rollmesh plan` prints."""

from collections.abc import Mapping
from typing import Any

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig, list_layout_keys
from rollmesh.planning.job import Job, name_workers

_GIB = 2**30


def _describe_placement(name: str, placement: core.Placement) -> dict[str, Any]:
    """Returns the settings that pin a call to this placement in a recipe."""
    shape = placement.mesh.shape
    settings: dict[str, Any] = {"workers": placement.mesh.ranks, "dp": shape.dp}
    for key in list_layout_keys(name):
        settings[key] = getattr(shape if hasattr(shape, key) else placement.options, key)
    # A model that transformers runs has no micro-batches.
    return {key: value for key, value in settings.items() if value or key != "micro_batch_tokens"}


def describe_plan(job: Job) -> dict[str, Any]:
    forecast = job.forecast
    placement = {
        name: _describe_placement(name, call)
        for name, call in job.plan.calls.items()
        if name in PlacementConfig.model_fields
    }
    return {
        "device": job.device,
        "kernels": job.kernels,
        "model_impl": job.pretrained.model_impl,
        "is_exact": job.is_exact,
        "workers": job.workers,
        "dtype": job.dtype,
        "step_seconds": forecast.timeline.step_seconds,
        "lower_bound_seconds": forecast.lower_bound_seconds,
        "peak_memory_gib": job.plan.peak_bytes / _GIB,
        "pinned_memory_gib": 0 if job.device == "cpu" else forecast.pinned_bytes / _GIB,
        **({"vision_tower_gib": tower / _GIB} if (tower := job.tower.reserved_bytes) else {}),
        "search_seconds": job.search_seconds,
        "calls": {
            call.name: {
                "seconds": call.seconds if call.is_in_step else 0,
                "resident_gib": call.resident_bytes / _GIB,
                "peak_memory_gib": call.peak_bytes / _GIB,
            }
            | ({} if call.is_in_step else {"seconds_outside_steps": call.seconds})
            for call in forecast.calls
        },
        "placement": placement,
    }


def write_table(plan: Mapping[str, Any]) -> str:
    """Returns the text that `rollmesh plan` prints: a row per call, then the predicted times."""
    has_ep = any(layout.get("ep", 1) > 1 for layout in plan["placement"].values())
    axes = ["dp", "pp", "tp", *["ep"] * has_ep]
    rows = [["call", "workers", *axes, "micro-batch", "also", "seconds", "peak GiB"]]
    for name, call in plan["calls"].items():
        layout = plan["placement"][name.split()[0]]
        rows.append(
            [
                name,
                name_workers(layout["workers"]),
                *(str(layout.get(key, "")) for key in (*axes, "micro_batch_tokens")),
                " ".join(key for key, value in layout.items() if value is True),
                f"{call['seconds']:.3g}" if call["seconds"] else "-",
                f"{call['peak_memory_gib']:.3g}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    step, single = plan["step_seconds"], plan["one_layout_seconds"]
    busy = {worker for call in plan["placement"].values() for worker in call["workers"]}
    if idle := plan["workers"] - len(busy):
        lines += ["", f"{idle} of the {plan['workers']} workers are left idle."]
    if pinned := plan["pinned_memory_gib"]:
        lines += ["", f"Offloading pins up to {pinned:.3g} GiB of host memory for each worker."]
    if tower := plan.get("vision_tower_gib"):
        lines += ["", f"The vision tower takes up to {tower:.3g} GiB more on a worker."]
    if plan["device"] != "cpu" and plan["model_impl"] == "native" and not plan["is_exact"]:
        lines += ["", _explain_inexactness(plan["kernels"])]
    return "\n".join(
        [
            *lines,
            "",
            f"A step is predicted to take {step:.3g} s, and no plan could take under "
            f"{plan['lower_bound_seconds']:.3g} s.",
            _compare(step, single),
        ]
    )


def _explain_inexactness(kernels: str) -> str:
    cause = "run the reference kernels" if kernels == "reference" else "are of several generations"
    return (
        f"The GPUs {cause}, so the sampler and the trainer agree only up to rounding, and no "
        "activations are reused."
    )


def _compare(step: float, single: float | None) -> str:
    if not single:
        return "No one layout for every call would fit."
    if round(single / step, 2) < 1:
        return (
            f"Another layout is predicted to take {single:.3g} s. It is not chosen, since the "
            "forecast is too rough for so small a gain or so small a step."
        )
    return f"That is {single / step:.2f}x as fast as one layout for every call, at {single:.3g} s."
