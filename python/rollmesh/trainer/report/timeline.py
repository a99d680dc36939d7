"""Writes a page that shows a plan's simulated steps and each worker's memory during them."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmesh.planning.job import Job, name_workers
from rollmesh.planning.plan_summary import write_table
from rollmesh.trainer.report.page import write_page


def write_timeline(job: Job, plan: Mapping[str, Any], path: Path) -> None:
    names = [call.name for call in job.planner.forecast.calls]
    meshes = [set(job.plan.calls[name].mesh.ranks) for name in names]
    # Workers that run the same calls share one row of the timeline.
    by_calls = collections.defaultdict(list)
    for worker in range(job.workers):
        by_calls[tuple(index for index, mesh in enumerate(meshes) if worker in mesh)].append(worker)
    events = sorted(job.planner.forecast.timeline.events, key=lambda event: event.start)
    rows = []
    for calls, workers in by_calls.items():
        spans = [
            {
                "call": names[event.call],
                "activity": event.activity.name,
                "step": event.step,
                "start": event.start,
                "end": event.end,
                **plan["calls"][names[event.call]],
            }
            for event in events
            if event.call in calls
        ]
        rows.append({"workers": name_workers(workers), "spans": spans})
    write_page("timeline", {"table": write_table(plan), "calls": names, "rows": rows}, path)
