"""`covary suggest`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from matplotlib.figure import Figure

from covary.cli.outputs import deliver, tell
from covary.core.archive import open_atomically
from covary.io import cells
from covary.io.labels import labels
from covary.io.reading import read_sheet
from covary.io.schema import Reading
from covary.io.sheets import Sheet
from covary.io.writing import carried, check_outputs, check_writable, with_columns
from covary.suggest.campaign import Campaign
from covary.suggest.outcomes import FAILED
from covary.suggest.space import Pool, Space
from covary.suggest.variables import Range
lazy from covary import plots

_FEWEST_ZEROS_AND_ONES, _DIGITS, _MOST_LISTED = 6, 3, 8


def _results(sheet: Sheet, target: str, may_be_labels: bool) -> list[Any]:
    """Words are labels where those are possible, as are several results that are all 0 or 1."""
    column = sheet.raw(target)
    failed = cells.matches(cells.tidy(column), FAILED)
    results = np.where(failed, FAILED, None)  # type: ignore[call-overload]
    for sign, value in ((r"\+?", np.inf), ("-", -np.inf)):
        results[infinite := cells.matches(cells.tidy(column), f"{sign}inf(inity)?")] = value
        failed = failed | infinite
    rest = sheet.kept(~failed)
    if may_be_labels and rest.kind(target) == "category":
        values, known = labels(rest, target)
    else:
        values = rest.floats(target)
        values = values[known := ~np.isnan(values)]
        if may_be_labels and len(values) >= _FEWEST_ZEROS_AND_ONES and set(values) == {0, 1}:
            values = values > 0
    results[np.flatnonzero(~failed)[known]] = values.tolist()
    return list(results)


def _goal(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word.strip().lower()


def _space(
    sheet: Sheet, targets: list[str], space: Path | None, pool: Path | None, reading: Reading
) -> Space:
    if space and not pool:
        found = Space.of(space)
        for target in targets:
            if cells.fold(target) in map(cells.fold, found.names):
                raise ValueError(f"{target!r} is a target, so it cannot be a variable of the space")
        rounded = [
            dataclasses.replace(v, digits=_DIGITS) if isinstance(v, Range) else v
            for v in found.variables
        ]
        return Space(rounded, found.constraints)
    if space or not pool:
        raise ValueError("give either --space or --pool")
    rows = read_sheet(pool, reading)
    known = set(map(cells.fold, sheet.names)) - set(map(cells.fold, targets))
    shared = [name for name in rows.names if cells.fold(name) in known]
    if not shared:
        raise ValueError(f"{pool} has none of the input columns of the runs so far")
    found = Pool(rows, shared)
    tell(f"Choosing by {', '.join(found.names)}.")
    return found


def run_suggest(
    data: Path,
    target: str,
    space: Path | None,
    pool: Path | None,
    goal: str,
    constraints: tuple[str, ...],
    y_std: str | None,
    count: int,
    output: Path | None,
    strategy: str,
    seed: int,
    plot: Path | None,
    as_json: bool,
    reading: Reading,
) -> None:
    check_outputs([output, plot], [data, space, pool])
    if output:
        check_writable(output)
    sheet = read_sheet(data, reading, may_be_empty=True)
    targets, goals = sheet.find_all(target), list(map(_goal, goal.split(",")))
    errors = sheet.find_all(y_std) if y_std else []
    if len(goals) != len(targets) or len(errors) not in (0, len(targets)):
        raise ValueError("give a --goal, and any --y-std, for each --target, with commas between")
    where = _space(
        sheet,
        targets + errors,
        space,
        pool,
        dataclasses.replace(reading, skip_rows=None, sheet=None),
    )
    named = dict(zip(targets, goals, strict=True))
    # Then the results may be labels.
    alone = goals == ["explore"] and not (constraints or where.constraints)
    campaign = Campaign(
        where,
        "explore" if alone else named,
        constraints=constraints,
        strategy=strategy,
        random_state=seed,
    )
    outcomes = [sheet.find(own.name or targets[0]) for own in campaign.outcomes]
    columns = [_results(sheet, name, alone and bool(pool)) for name in outcomes]
    stds = [sheet.floats(name) for name in errors]
    stds += [np.zeros(len(sheet))] * (len(outcomes) - len(errors))
    campaign.record(
        known := where.read_sheet(sheet),
        columns[0] if alone else list(zip(*columns, strict=True)),
        (stds[0] if alone else np.column_stack(stds)) if errors else None,
    )
    for v, values in zip(where.variables, known.T, strict=True) if space else ():
        if (outside := ~v.holds(values)).any():
            what = "range" if isinstance(v, Range) and not v.listed else "choices"
            tell(f"Column {v.name!r} is outside its {what} ({sheet.where(outside)}); check it.")
    failed, done = campaign.history.table.failed, campaign.history.done
    if (diverged := failed & np.array([own != FAILED for own in campaign.results], bool)).any():
        tell(f"Results far worse than the rest count as failures ({sheet.where(diverged)}).")
    counts = {
        "finished": int(done.sum()),
        "pending": int(campaign.history.waiting.sum()),
        "failed": int(failed.sum()),
    }
    tell(*sheet.notes, f"Runs so far: {', '.join(f'{n:,} {name}' for name, n in counts.items())}.")
    codes = campaign.choose(count)
    findings = _findings(campaign)
    if not campaign.informed:
        tell("There are too few different results to learn from, so these runs fill the space.")
    if isinstance(where, Pool):
        table = carried(where.sheet, output).take(where.places(codes))
    else:
        rows = where.rows(codes)
        table = pa.table({name: _column([row[name] for row in rows]) for name in where.names})
    if plot:
        _draw(campaign, plot)
    table = with_columns(table, _rounded(campaign.describe(codes)), tell)
    deliver(
        [_laid_out_like(sheet, outcomes + errors, table)], output, as_json, **counts, **findings
    )


def _rounded(columns: dict[str, Any]) -> dict[str, Any]:
    """Keep the digits of predictions that their standard deviations leave any meaning."""
    rounded = dict(columns)
    for name in (key.removesuffix("std") for key in columns if key.split("_")[-1] == "std"):
        digits = 1 - np.floor(np.log10(np.nan_to_num(columns[f"{name}std"]) + 1e-12))
        for key in (
            name + own for own in ("mean", "std", "lower", "upper") if name + own in columns
        ):
            rounded[key] = np.array(
                list(map(round, columns[key].tolist(), digits.astype(int).tolist(), strict=True))
            )
    return rounded


def _worded(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {f'{v:.6g}' if type(v) is float else v}" for name, v in values.items()
    )


def _findings(campaign: Campaign) -> dict[str, Any]:
    """Tell the best runs so far, the predicted optimum and what matters; and return them."""
    found: dict[str, Any] = {}
    goals = [own for own in campaign.outcomes if own.goal not in (None, "explore")]
    if goals and campaign.history.done.any():
        found["best"] = [{**run, **result} for run, result in campaign.pareto()]
        lines = list(map(_worded, found["best"]))
        if len(goals) > 1 and lines:
            tell(f"{len(lines):,} of the runs so far are beaten by none on every goal:")
            tell(*(f"  {line}" for line in lines[:: 1 + (len(lines) - 1) // _MOST_LISTED]))
        else:
            tell(f"Best so far: {lines[0]}." if lines else "No run so far meets every constraint.")
    if campaign.informed and not campaign.history.labels:
        if len(goals) == 1:
            run, predicted = campaign.optimum()
            shown = _rounded({key: np.array([value]) for key, value in predicted.items()})
            prefix = f"{goals[0].name}_" if len(campaign.outcomes) > 1 else ""
            mean, lower, upper = (shown[prefix + key][0] for key in ("mean", "lower", "upper"))
            found["optimum"] = {**run, **predicted}
            tell(
                f"Predicted optimum: {_worded(run)}, with {goals[0].name} {mean:.12g} "
                f"(95%: {lower:.12g} to {upper:.12g})."
            )
        found["importances"] = campaign.importances()
        ranked = sorted(found["importances"].items(), key=lambda own: -own[1])[:_MOST_LISTED]
        tell(f"What matters: {', '.join(f'{name} {share:.0%}' for name, share in ranked)}.")
    return found


def _laid_out_like(runs: Sheet, targets: list[str], table: pa.Table) -> pa.Table:
    """Start with the columns of the runs so far, so that a pasted row's target is empty."""
    rest = dict(zip(Sheet(table).names, table.columns, strict=True))
    spelling, columns = {cells.fold(name): name for name in rest}, {}
    for name in runs.names:
        own = spelling.get(cells.fold(name), name)
        values = rest.pop(own, None)
        columns[own] = pa.nulls(len(table), "str") if values is None or name in targets else values
    return pa.table(columns | rest)


def _column(values: list[Any]) -> list[Any]:
    return values if len(set(map(type, values))) == 1 else list(map(str, values))


def _draw(campaign: Campaign, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    several = sum(own.goal is not None for own in campaign.outcomes) > 1
    (plots.pareto if several else plots.campaign)(campaign, figure.subplots())
    with open_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png", dpi=150)
