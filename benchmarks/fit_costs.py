"""Fits the cost model's constants to published runs, and checks them on groups that were left out.

The folder holds training.csv and generation.csv, with the columns that `rollmesh simulate` reads
and the measured `step_time_s` or `total_s`, `peak_mem_gib`, `source` and `group`.
"""

import argparse
import collections
import csv
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from compare import print_table
from rollmesh._engine import core
from rollmesh.planning import constants
from rollmesh.planning.simulation import SimulatedRun, describe

FOLDS = 4
PRIORS = core.CostConstants({}).constants
SHARED = (
    "matmul_share",
    "matmul_edge",
    "attention_share",
    "memory_share",
    "link_share",
    "link_latency",
    "layer_seconds",
    "launch_seconds",
    "launch_sum_seconds",
)
FITTED = {
    "training": (
        *SHARED,
        "pointwise_passes",
        "score_bytes",
        "logit_bytes",
        "optimizer_bytes",
        "hand_off_seconds",
        "update_seconds",
        "network_share",
        "network_latency",
        "dp_exposed",
        "gather_latency",
        "crowded_share",
    ),
    "generation": (*SHARED, "cache_share", "token_seconds", "cache_memory_share"),
}
MEMORY = (
    "weight_bytes",
    "state_bytes",
    "activation_copies",
    "kept_logit_bytes",
    "stream_copies",
    "spare_gib",
    "head_spare_gib",
)
# These override the priors for particular frameworks, as fixed values or as starting points.
KNOWN = {
    "nanotron": {
        "balances_stages": 1.0,
        "reports_first_stage": 1.0,
        "crowded_slowdown": 1.0,
        "crowded_share": 0.8,
    }
}
# Inference engines mostly use CUDA graphs, so their kernel launches cost much less.
GENERATION_PRIORS = {"launch_seconds": 1e-4, "launch_sum_seconds": 1e-5}
# A constant that is e times its prior is penalised like a row with this relative error.
REGULARIZATION = 0.08
# Errors above this count linearly and not squared, so that a few outliers cannot dominate the fit.
HUBER_DELTA = 0.03


@dataclass
class Row:
    source: str
    group: str
    nodes: int
    described: SimulatedRun
    seconds: float
    gib: float | None
    weight: float = 1.0


def read_rows(path: Path) -> list[Row]:
    rows = []
    with path.open(newline="") as file:
        for values in csv.DictReader(file):
            group = values.get("group") or f"{values['model']}/{values['n_gpus']}x{values['gpu']}"
            seconds = float(values.get("step_time_s") or values["total_s"])
            gib = float(values["peak_mem_gib"]) if values.get("peak_mem_gib") else None
            rows.append(
                Row(
                    values["source"],
                    group,
                    -(-int(values["n_gpus"]) // 8),
                    describe(values),
                    seconds,
                    gib,
                )
            )
    for group in group_by(rows, lambda row: row.group).values():
        if group[0].source == "nanotron":  # its slow runs are mostly noise, so weight them down
            for row in group:
                row.weight = (min(each.seconds for each in group) / row.seconds) ** 2
    # Weight up the smaller of a source's single-node and multi-node sets, or the larger would
    # dominate.
    for own in group_by(rows, lambda row: row.source).values():
        parts = group_by(own, lambda row: row.nodes == 1).values()
        for part in parts:
            for row in part:
                row.weight *= (max(map(len, parts)) / len(part)) ** 0.5
    return rows


def group_by(rows, key):
    parts = collections.defaultdict(list)
    for row in rows:
        parts[key(row)].append(row)
    return parts


def predict(rows: list[Row], values: dict[str, float]) -> list[core.RunPrediction]:
    tuning = core.CostConstants(values)
    return [row.described.predictor.predict(tuning) for row in rows]


def solve(names, prior, errors, regularization):
    """Fits the constants `names` in log space, with a Huber loss and a pull towards `prior`."""

    def named(logs):
        return prior | {
            name: prior[name] * np.exp(log) for name, log in zip(names, logs, strict=True)
        }

    def residuals(logs):
        misses = errors(named(logs)) / HUBER_DELTA
        return np.concatenate(
            [
                HUBER_DELTA * np.sign(misses) * np.sqrt(2 * (np.hypot(1, misses) - 1)),
                penalties * logs,
            ]
        )

    is_share = np.array([name.endswith(("_share", "_exposed")) for name in names])
    penalties = regularization * np.where(is_share, 2, 1)
    # An efficiency may slightly exceed 1, since a name such as A100 covers several GPU models.
    highest = np.where(is_share, np.log(1.15 / np.array([prior[name] for name in names])) + 1e-6, 4)
    return named(
        least_squares(
            residuals, np.zeros(len(names)), bounds=(-4, highest), ftol=1e-4, max_nfev=40
        ).x
    )


def fit(
    rows: list[Row],
    prior: dict[str, float],
    regularization: float = REGULARIZATION,
    framework_weights=None,
) -> dict[str, float]:
    """Fits the memory constants and then the time constants.

    With `framework_weights`, which weights each framework's rows, only the time is fitted.
    """
    values = prior
    if sized := [row for row in rows if row.gib and not framework_weights]:
        sizes = np.array([row.gib * 2**30 for row in sized])
        values = solve(
            MEMORY,
            values,
            lambda trial: [each.peak_bytes for each in predict(sized, trial)] / sizes - 1,
            regularization,
        )
    times = np.log([row.seconds for row in rows])
    weights = np.array(
        [row.weight * (framework_weights[family(row)] if framework_weights else 1) for row in rows]
    )
    return solve(
        FITTED[rows[0].described.kind],
        values,
        lambda trial: weights * (np.log([each.seconds for each in predict(rows, trial)]) - times),
        regularization,
    )


def family(row: Row) -> str:
    return constants.family_of(row.described.framework)


def fit_chips(
    rows: list[Row], known: dict[str, float], framework_weights=None
) -> dict[str, dict[str, float]]:
    prior = PRIORS | (GENERATION_PRIORS if rows[0].described.kind == "generation" else {}) | known
    common = fit(rows, prior, REGULARIZATION, framework_weights)
    chips = group_by(rows, lambda row: row.described.chip)
    return {"": common} | {
        chip: fit(part, common, 2 * REGULARIZATION, framework_weights)
        for chip, part in chips.items()
        if len(chips) > 1
    }


def fit_table(rows: list[Row]) -> constants.Table:
    return {
        name: fit_chips(own, KNOWN.get(name, {})) for name, own in group_by(rows, family).items()
    }


def fit_any(rows: list[Row]) -> constants.Table:
    """Fits the fallback for unknown frameworks. No framework weighs more than 30 rows."""
    usual = [row for row in rows if family(row) not in KNOWN]
    return {
        "": fit_chips(
            usual,
            {},
            {name: min(1, 30 / len(own)) for name, own in group_by(usual, family).items()},
        )
    }


def look_up(table: constants.Table, row: Row) -> core.RunPrediction:
    by_chip = table.get(family(row)) or table[""]
    return predict([row], by_chip.get(row.described.chip, by_chip[""]))[0]


def cross_validate(rows: list[Row]) -> dict[int, core.RunPrediction]:
    """Predicts each row from a fit without its fold. A group's rows all go into one fold."""
    folds = {}
    for own in group_by(rows, lambda row: row.source).values():
        folds |= {
            group: index % FOLDS for index, group in enumerate(sorted({row.group for row in own}))
        }
    outcomes = {}
    for fold in range(FOLDS):
        table = fit_table([row for row in rows if folds[row.group] != fold])
        outcomes |= {id(row): look_up(table, row) for row in rows if folds[row.group] == fold}
    return outcomes


def label(row: Row) -> str:
    if row.source == "vtrain":
        return f"vtrain, {'one node' if row.nodes == 1 else 'several nodes'}"
    return f"{row.source}, {row.described.chip}"


def summarise(name, rows, outcomes, others: constants.Table) -> str:
    """`others` is the fallback, fitted without the source of `rows`."""

    def error(pairs):
        errors = [abs(ours / theirs - 1) for ours, theirs in pairs if theirs]
        return f"{statistics.fmean(errors):.1%}" if errors else ""

    regrets = [
        min(group, key=lambda row: outcomes[id(row)].seconds).seconds
        / min(row.seconds for row in group)
        - 1
        for group in group_by(rows, lambda row: row.group).values()
        if len(group) > 1 and group[0].described.kind == "training"
    ]
    return " | ".join(
        [
            name,
            str(len(rows)),
            error((outcomes[id(row)].seconds, row.seconds) for row in rows),
            error((outcomes[id(row)].peak_bytes / 2**30, row.gib) for row in rows),
            f"{statistics.median(regrets):.1%}" if regrets else "",
            error((look_up(others, row).seconds, row.seconds) for row in rows),
        ]
    )


def write_tables(tables: dict[str, constants.Table]) -> str:
    """Returns constants.json's text, leaving out the constants that equal their priors."""

    def shorten(values):
        return {
            name: float(f"{value:.3g}")
            for name, value in values.items()
            if abs(value - PRIORS[name]) > 0.005 * PRIORS[name]
        }

    short = {
        kind: {
            name: {chip: shorten(values) for chip, values in chips.items()}
            for name, chips in table.items()
        }
        for kind, table in tables.items()
    }
    return json.dumps(short, indent=1) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the package's constants")
    args = parser.parse_args()
    tables, lines = {}, []
    for kind in FITTED:
        rows = read_rows(args.folder / f"{kind}.csv")
        tables[kind], outcomes = fit_table(rows) | fit_any(rows), cross_validate(rows)
        without = {
            source: fit_any([row for row in rows if row.source != source])
            for source in group_by(rows, lambda row: row.source)
        }
        lines += [
            summarise(name, part, outcomes, without[part[0].source])
            for name, part in group_by(rows, label).items()
        ]
    print_table(
        "Runs | Rows | Time | Memory | Median group's pick | Time, as an unknown framework", lines
    )
    if args.write:
        Path(constants.__file__).with_suffix(".json").write_text(write_tables(tables))


if __name__ == "__main__":
    main()
