"""`covary fit`."""

import itertools
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
lazy from distributed import Client

from covary.auto.config import METHODS, resolve_method
from covary.cli import printing
from covary.cli.outputs import tell, telling_warnings
from covary.cli.task import (
    declare_order,
    estimator_for,
    has_two_values,
    parse_bounds_option,
    parse_monotonic_option,
    selection_of,
)
from covary.compute.threads import use_threads
from covary.estimators.base import INTERRUPTED_NOTE
from covary.estimators.streaming import should_stream
from covary.inference import Method
from covary.inspection.validation import validate
from covary.inspection.verdict import verdict
from covary.io.cells import fold
from covary.io.examples import Examples, Selection
from covary.io.files import Files
from covary.io.reading import read_sheet
from covary.io.schema import Reading
from covary.io.sources import Source
from covary.io.writing import check_outputs
lazy from covary.report.fit_page import write_fit_report


def _method(name: str, inducing: int | None) -> str | Method:
    name = name.lower()
    resolve_method(name)
    if inducing is None:
        return name
    if name not in ("auto", "sparse", "svgp"):
        raise ValueError(f"--inducing goes with --method sparse or svgp, not {name}")
    return METHODS["svgp" if name == "auto" else name]().set_params(n_inducing=inducing)


def run_fit(
    data: Path,
    target: str,
    output: Path,
    features: str | None,
    date: str | None,
    method: str,
    inducing: int | None,
    likelihood: str | None,
    transform: str | None,
    bounds: str | None,
    monotonic: str | None,
    order: str | None,
    coordinates: str | None,
    outputs: str | None,
    y_std: str | None,
    weight: str | None,
    exposure: str | None,
    censored: str | None,
    groups: str | None,
    test: Path | None,
    report: Path | None,
    stream: bool,
    scheduler: str | None,
    checkpoint: Path | None,
    time_limit: float | None,
    device: str,
    as_json: bool,
    reading: Reading,
) -> None:
    check_outputs([output, report, checkpoint], [data, test])
    chosen, files = _method(method, inducing), Files(data, reading)
    if (stream or scheduler) and not (data.is_file() or data.is_dir()):
        raise ValueError("streaming reads DATA more than once, so it cannot come from a pipe")
    is_default = chosen == "auto" and ("," not in target or outputs == "independent")
    is_default &= (likelihood or "").lower() not in ("bernoulli", "multiclass")
    stream = stream or bool(scheduler) or should_stream(files, chosen, is_default=is_default)
    sheet = files.head if stream else read_sheet(data, reading, keep_text=False)
    options: dict[str, Any] = {"method": chosen, "verbose": True, "device": device}
    options |= {"checkpoint": checkpoint, "time_limit": time_limit}
    if monotonic:
        options["monotonic_cst"] = parse_monotonic_option(monotonic)
    by_row = {"y_std": y_std, "sample_weight": weight, "exposure": exposure, "groups": groups}
    by_row["censored"], notes = censored, sheet.notes
    if order:
        likelihood, sheet = likelihood or "ordinal", declare_order(sheet, target, order)
    with _connected(scheduler), use_threads():
        source = None
        if stream:
            tell("Reading the rows once, to count and sample them.")
            # A sorted file's first rows may show just two of many values, so the sample decides.
            selection = selection_of(
                sheet, target, features, date, by_row, likelihood, by_values=False
            )
            source = Source.of_files(files, selection, distributed=bool(scheduler))
            if not (
                likelihood
                or exposure
                or bounds
                or "censored" in source.survey.sample.by_row
                or selection.classifies
            ) and has_two_values(source.survey.sample.y):
                selection = replace(selection, classifies=True)
                source = Source.of_files(files, selection, distributed=bool(scheduler))
        else:
            selection = selection_of(
                sheet, target, features, date, by_row, likelihood, by_values=not bounds
            )
        model = estimator_for(selection, likelihood, **options)
        for name, value in (("transform", transform), ("outputs", outputs)):
            if value and selection.classifies:
                raise ValueError(f"--{name} is for numbers, and {target!r} holds classes")
            if value:
                model.set_params(**{name: value})
        if bounds and selection.classifies:
            raise ValueError(f"--bounds is for numbers, and {target!r} holds classes")
        if bounds:
            model.set_params(bounds=parse_bounds_option(bounds))
        if coordinates:
            none = coordinates.lower() == "none"
            model.set_params(coordinates=() if none else tuple(sheet.find_all(coordinates)))
        training = source.survey.sample if source else selection.read(sheet)
        del sheet
        if not len(training.y):
            raise ValueError(f"no row has a value of {target!r}")
        testing = _test_rows(test, reading, selection.like(training)) if test else None
        fit_and_tell(
            model,
            source or Source.of_examples(training, selection, notes),
            testing,
            output,
            report,
            as_json,
        )


def _connected(scheduler: str | None) -> Any:
    if not scheduler:
        return nullcontext()
    try:
        return Client(scheduler, timeout=15)  # type: ignore[no-untyped-call]
    except ImportError:
        raise ValueError("--scheduler needs Dask; install the extra, covary[dask]") from None


def _test_rows(path: Path, reading: Reading, selection: Selection) -> Examples:
    """These are read before the fit, so that a bad cell wastes none."""
    try:
        sheet, by_row = read_sheet(path, reading), dict(selection.by_row)
        by_row.pop("y_std", None)
        by_row.pop("groups", None)
        [weight] = by_row.get("sample_weight", [""])
        if fold(weight) not in map(fold, sheet.names):  # Test rows need not have weights.
            by_row.pop("sample_weight", None)
        testing = replace(selection, by_row=by_row).read(sheet)
        if not len(testing.y):
            raise ValueError("no row has a target")
        known = selection.classes
        if known is not None and not np.isin(testing.y, known).any():
            raise ValueError(f"no label is among the training labels, {known[:5].tolist()}")
    except ValueError as error:
        raise ValueError(f"in the test data, {error}") from error
    tell(*(f"Test data: {note}" for note in testing.notes))
    return testing


def fit_and_tell(
    model: Any,
    source: Source,
    testing: Examples | None,
    output: Path,
    report: Path | None,
    as_json: bool = False,
) -> None:
    """Fit, save, judge and print. Baselines and pictures use the rows that are in memory."""
    training = source.survey.sample
    with telling_warnings():
        model.fit(source)
    tell(*model.encoding_.notes)
    if interrupted := INTERRUPTED_NOTE in model.notes_:
        output, report = _beside(output), report and _beside(report)
    model.save(output)
    caution = " It holds training rows, so share it as you would them." if model.keeps_rows_ else ""
    tell(f"Saved {output}.{caution}")
    with telling_warnings():
        if report and not testing:
            tell("Fitting again without some rows, to score the model on them.")
        quiet = model.set_params(verbose="auto")
        validations = validate(quiet, training, testing, refit=bool(report))
        verdicts = [verdict(model, i, validations) for i in range(len(model.target_names_))]
        if report:
            write_fit_report(report, model, training, validations, verdicts)
            tell(f"Saved {report}.")
    click.echo((printing.as_json if as_json else printing.as_text)(model, validations, verdicts))
    if interrupted:
        raise click.exceptions.Exit(128 + signal.SIGINT)


def _beside(path: Path) -> Path:
    """Return the path, or if a file is there, a free name beside it."""
    names = (path.with_stem(f"{path.stem}.interrupted{i or ''}") for i in itertools.count())
    return next(free for free in itertools.chain([path], names) if not free.exists())
