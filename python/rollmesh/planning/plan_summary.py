"""Formats a plan for `plan.json`, for the start of a run, and for `rollmesh plan`."""

from collections.abc import Mapping
from typing import Any

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig, list_layout_keys
from rollmesh.planning.job import Job, name_workers
from rollmesh.planning.quantization import describe_quantized
from rollmesh.system.time_left import format_amount, format_duration, format_seconds

_GIB = 2**30
_PART_NAMES = {
    "start": "starting",
    "compute": "the calls of a step",
    "waiting": "rewards, tools, agents and logs",
    "evaluation": "evaluation",
    "checkpoint": "checkpoint",
    "finish": "saving the model",
}


def _describe_placement(name: str, placement: core.Placement) -> dict[str, Any]:
    """Returns the settings that pin a call to this placement in a recipe."""
    shape = placement.mesh.shape
    settings: dict[str, Any] = {"workers": placement.mesh.ranks, "dp": shape.dp}
    for key in list_layout_keys(name):
        settings[key] = getattr(shape if hasattr(shape, key) else placement.options, key)
    # A model that transformers runs has no micro-batches.
    return {key: value for key, value in settings.items() if value or key != "micro_batch_tokens"}


def _describe_placements(plan: core.Plan) -> dict[str, Any]:
    return {
        name: _describe_placement(name, call)
        for name, call in plan.calls.items()
        if name in PlacementConfig.model_fields
    }


def read_placement(plan: core.Plan) -> PlacementConfig:
    """Returns the `placement` that pins every call as the plan has it."""
    return PlacementConfig.model_validate(_describe_placements(plan))


def announce_plan(job: Job) -> None:
    """Prints the dtype, the device and the predicted memory, and where each call runs."""
    count = job.workers
    job.progress.say(
        f"{job.settings.model} in {job.dtype} on {job.device} ("
        f"{job.pretrained.model_impl}, {job.kernels} kernels), with up to "
        f"{job.plan.peak_bytes / _GIB:.3g} GiB of tensors"
        + (f" on each of {count} workers" if count > 1 else "")
    )
    owners = {call.name: call.model for call in job.planner.calls if not call.weight_source}
    if quantized := describe_quantized(owners):
        job.progress.say(f"quantised: {quantized}")
    if gib := job.planner.forecast.host_bytes / _GIB:
        place = "a file in TMPDIR" if job.device == "cpu" else "host memory"
        job.progress.say(f"a worker offloads up to {gib:.3g} GiB to {place}")
    for each in job.planner.forecast.calls:
        if each.cuts_sequences:
            tokens = job.plan.calls[each.name].options.micro_batch_tokens
            job.progress.say(
                f"{each.name}: the longest sequences are computed in chunks, of up to "
                f"{tokens:,} tokens on a worker"
            )
    if gib := job.tower.reserved_bytes / _GIB:
        job.progress.say(f"the frozen vision tower takes up to {gib:.2g} GiB more")
    for name in job.plan.calls if count > 1 else ():
        job.progress.say(f"{name}: {describe_mesh(job, name)}")


def describe_mesh(job: Job, call: str) -> str:
    mesh = job.plan.calls[call].mesh
    shape, is_everywhere = mesh.shape, len(mesh.ranks) == job.workers
    return (
        f"dp {shape.dp}, pp {shape.pp}, tp {shape.tp}"
        + (f", cp {shape.cp}" if shape.cp > 1 else "")
        + (f", ep {shape.ep} on " if shape.ep > 1 else " on ")
        + ("all workers" if is_everywhere else f"workers {name_workers(mesh.ranks)}")
    )


def describe_plan(job: Job) -> dict[str, Any]:
    forecast = job.planner.forecast
    formats = {call.name: call.model.quantization.name for call in job.planner.calls}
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
        "host_memory_gib": forecast.host_bytes / _GIB,
        **({"vision_tower_gib": tower / _GIB} if (tower := job.tower.reserved_bytes) else {}),
        "search_seconds": job.planner.search_seconds,
        "calls": {
            call.name: {
                "seconds": call.seconds if call.is_in_step else 0,
                "resident_gib": call.resident_bytes / _GIB,
                "peak_memory_gib": call.peak_bytes / _GIB,
                "quantization": formats[call.name],
                "cuts_sequences": call.cuts_sequences,
            }
            | ({} if call.is_in_step else {"seconds_outside_steps": call.seconds})
            for call in forecast.calls
        },
        "placement": _describe_placements(job.plan),
    }


def write_table(plan: Mapping[str, Any]) -> str:
    """Returns the text that `rollmesh plan` prints: a row per call, then the predicted times."""
    layouts = plan["placement"].values()
    used = (axis for axis in ("ep", "cp") if any(each.get(axis, 1) > 1 for each in layouts))
    axes = ["dp", "pp", "tp", *used]
    rows = [["call", "workers", *axes, "micro-batch", "also", "time", "peak GiB"]]
    for name, call in plan["calls"].items():
        layout = plan["placement"][name.split()[0]]
        rows.append(
            [
                name,
                name_workers(layout["workers"]),
                *(str(layout.get(key, "")) for key in (*axes, "micro_batch_tokens")),
                " ".join(_list_savings(call, layout)),
                format_seconds(call["seconds"]) if call["seconds"] else "-",
                f"{call['peak_memory_gib']:.3g}",
            ]
        )
    lines = _align(rows)
    busy = {worker for call in plan["placement"].values() for worker in call["workers"]}
    if idle := plan["workers"] - len(busy):
        lines += ["", f"{idle} of the {plan['workers']} workers are left idle."]
    if host := plan["host_memory_gib"]:
        place = "in a file in TMPDIR" if plan["device"] == "cpu" else "of host memory"
        lines += ["", f"Offloading takes up to {host:.3g} GiB {place} for each worker."]
        if limit := plan.get("cluster_host_memory_gib"):
            lines += [
                f"The cluster is taken to have {limit:.4g} GiB for each. In a cluster file, "
                "`host_memory_gb` sets the memory of a whole node."
            ]
    if cut := [name for name, call in plan["calls"].items() if call["cuts_sequences"]]:
        lines += [
            "",
            f"The longest sequences exceed the micro-batch of {' and '.join(cut)}, and are "
            "computed in chunks.",
        ]
    if tower := plan.get("vision_tower_gib"):
        lines += ["", f"The vision tower takes up to {tower:.3g} GiB more on a worker."]
    if plan["device"] != "cpu" and plan["model_impl"] == "native" and not plan["is_exact"]:
        lines += ["", _explain_inexactness(plan["kernels"])]
    return "\n".join(
        [
            *lines,
            "",
            f"The cost model gives a step {format_seconds(plan['step_seconds'])}, and no plan "
            f"could take under {format_seconds(plan['lower_bound_seconds'])}.",
            *_compare(plan),
            "",
            *_describe_run(plan["run"], has_samples="generate" in plan["calls"]),
        ]
    )


def describe_total(run: Mapping[str, Any]) -> str:
    """Words the section `run` of a plan, as in "35 min in all, at 1,240 tokens a second"."""
    rate = format_amount(run["tokens_per_second"])
    return f"{format_duration(run['seconds'])} in all, at {rate} tokens a second"


def _describe_run(run: Mapping[str, Any], *, has_samples: bool) -> list[str]:
    if not run["steps"]:
        return [
            f"The steps are forecast to run at {format_amount(run['tokens_per_second'])} tokens a "
            "second. Without the data, the run's total time needs `steps` in place of `epochs`."
        ]
    parts, rows = run["parts"], [["part", "count", "each", "in all", "from"]]
    for name, part in parts.items():
        if seconds := part["seconds"]:
            times = (format_seconds(each) for each in (seconds, seconds * part["count"]))
            source = "measurements" if part["is_measured"] else "a prediction"
            rows.append([_PART_NAMES[name], f"{part['count']:,}", *times, source])
    lines = [*_align(rows), "", f"The run is forecast to take {describe_total(run)}."]
    if not (waiting := parts["waiting"])["is_measured"] and waiting["seconds"]:
        lines.append(
            "The time of rewards, tools and agents is scaled from a batch of another size. It "
            "grows less if they run side by side."
        )
    elif not waiting["is_measured"]:
        lines.append(
            "Nothing is measured, so that leaves out loading"
            + (", rewards, tools, agents and resampling" if has_samples else "")
            + ". Add `--sample 3`, or set `plan.from_run`."
        )
    return lines


def _align(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _list_savings(call: Mapping[str, Any], layout: Mapping[str, Any]) -> list[str]:
    """Returns the ways in which a call saves memory."""
    return [
        *[call["quantization"]] * (call["quantization"] != "none"),
        *["chunks"] * call["cuts_sequences"],
        *(key for key, value in layout.items() if value is True),
    ]


def _explain_inexactness(kernels: str) -> str:
    cause = "run the reference kernels" if kernels == "reference" else "are of several generations"
    return (
        f"The GPUs {cause}, so the sampler and the trainer agree only up to rounding, and no "
        "activations are reused."
    )


def _compare(plan: Mapping[str, Any]) -> list[str]:
    """Compares the plan with the best single layout, unless the two are as good as each other."""
    if not (single := plan["one_layout_seconds"]):
        return ["No one layout for every call would fit."]
    speedup, time = round(single / plan["step_seconds"], 2), format_seconds(single)
    if speedup < 1:
        return [
            f"Another layout is predicted to take {time}. It is not chosen, since the forecast is "
            "too rough for so small a gain or so small a step."
        ]
    if speedup == 1 or len(plan["calls"]) == 1:
        return []
    return [f"That is {speedup:.2f}x as fast as one layout for every call, at {time}."]
