"""What a model predicts as one or two columns vary."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from covary.compute import Array
from covary.compute.threads import split_rows
from covary.estimators.background import Background, predict_encoded
from covary.estimators.columns import Column, NumericColumn
from covary.estimators.levels import CategoricalColumn
from covary.estimators.text import TextColumn
from covary.model.fitted import FittedGP, Latent
from covary.model.outputs import to_correlation
lazy from covary.io.sheets import find_name

_MOST_LEVELS, _ROWS_A_COVARIANCE, _STRIDE, _NUDGE = 12, 96, 3, 1e-3
_INTERACTING_COLUMNS, _INTERACTION_ROWS = 5, 64


class Grid(NamedTuple):
    """Values of a column: as users write them, and as the (values, inputs) at `run`."""

    column: Column
    shown: Array
    encoded: Array
    run: slice


class Response(NamedTuple):
    """The function under the noise, or a class's probability, with its 95% band."""

    mean: Array
    std: Array
    lower: Array
    upper: Array


def usual_rows(model: Any, X: Any = None) -> Array:
    """Return encoded rows: those given, or else some that the model was trained on."""
    return Background.from_model(model).X if X is None else np.asarray(model.encode(X))


def as_shown(column: Column, values: Array) -> Array:
    return (values * 86_400e3).astype("datetime64[ms]") if column.kind == "time" else values


def grid(
    model: Any,
    name: str | int,
    rows: Array,
    count: int,
    margin: float = 0.0,
    *,
    usual: bool = False,
) -> Grid:
    """Run through a column's range in `rows`, or through its commonest levels.

    With `usual`, take just `count` levels, or values from the tenth to the ninetieth percentile.
    """
    names = model.column_names_
    position = names.index(find_name(names, name)) if isinstance(name, str) else name
    column, run = model.columns_[position], model.encoding_.slices[position]
    if isinstance(column, CategoricalColumn):
        most = count if usual else _MOST_LEVELS
        return Grid(column, np.array(column.categories[:most]), column.codes[:most], run)
    if isinstance(column, TextColumn):
        raise ValueError(f"column {column.name!r} is free text, so it has no values to run through")
    if not isinstance(column, NumericColumn):
        raise ValueError(f"column {column.name!r} was left out: {column.reason}")
    low, high = np.nanmin(rows[:, run.start]), np.nanmax(rows[:, run.start])
    values = np.linspace(low - margin * (high - low), high + margin * (high - low), count)
    distinct = np.unique(known := rows[~np.isnan(rows[:, run.start]), run.start])
    if len(distinct) <= min(count, _MOST_LEVELS) and not margin:
        values = distinct
    elif usual:
        values = np.unique(np.quantile(known, np.linspace(0.1, 0.9, count), method="nearest"))
    encoded = column.encode_values(values, training=False)
    return Grid(column, as_shown(column, values), np.column_stack(encoded), run)


def gp_of(model: Any, target: int) -> tuple[FittedGP, int]:
    """`target` is the position of a target, or of a class. Also return its column of responses."""
    return (model.gps_[0], target) if hasattr(model, "classes_") else (model.gps_[target], 0)


def respond(model: Any, inputs: Array, target: int) -> Response:
    fitted = gp_of(model, target)[0]
    with model.computing():
        f = fitted.predict_latent(inputs)
    if not hasattr(model, "classes_"):
        own = fitted.build_distribution(f)
        return Response(own.mean, own.std(True), *own.interval(0.95, True))
    direction = np.eye(f.mean.shape[1])[target] if f.mean.shape[1] > 1 else 1.0
    reach = 1.96 * np.sqrt(f.variance) * direction
    mean, *ends = (
        fitted.compute_probabilities(Latent(f.mean + shift, *f[1:]))[:, target]
        for shift in (0.0, -reach, reach)
    )
    lower, upper = np.sort(ends, axis=0)
    return Response(mean, (upper - lower) / 3.92, lower, upper)


def few_rows(model: Any, grids: list[Grid], background: Background, count: int) -> Background:
    """Return `count` rows whose average is that of all, where the grids' columns are as usual."""
    probe = background.X.copy()
    for own in grids:
        usual = np.abs(own.encoded[:, 0] - np.nanmedian(probe[:, own.run.start])).argmin()
        probe[:, own.run] = own.encoded[0 if own.column.kind == "category" else usual]
    return background.select_quadrature_rows(model, count, probe)


def _varied(grids: list[Grid], background: Background) -> tuple[Array, Background]:
    """Return (points of the grids, rows, inputs). If nothing else varies, one row will do."""
    if sum(own.encoded.shape[1] for own in grids) == background.X.shape[1]:
        background = Background(background.X[:1], np.ones(1), 1)
    places = np.indices([len(own.shown) for own in grids])
    inputs = np.tile(background.X, (places[0].size, 1, 1))
    for own, place in zip(grids, places, strict=True):
        inputs[:, :, own.run] = own.encoded[place.ravel(), None]
    return inputs, background


def average(model: Any, grids: list[Grid], background: Background, target: int) -> Array:
    """Return the prediction at each point of the product of `grids`, averaged over rows."""
    inputs, background = _varied(grids, background)
    values = predict_encoded(model, inputs.reshape(-1, inputs.shape[2]))[:, target]
    return np.asarray(values.reshape(*(len(own.shown) for own in grids), -1) @ background.weights)


def effect(model: Any, grids: list[Grid], background: Background, target: int) -> Response:
    """Return that average with its own band, which is far narrower than one row's.

    The band's ends are the averages after the likeliest changes of the latent function that move
    the average by 1.96 standard deviations. So they stay where the target can be.
    """
    (inputs, background), (fitted, place) = _varied(grids, background), gp_of(model, target)
    shape, weights = inputs.shape[:2], background.weights
    stride = _STRIDE if len(grids) == 1 and len(inputs) > _MOST_LEVELS else 1
    with model.computing():
        f = fitted.predict_latent(inputs.reshape(-1, inputs.shape[2]))
        std = np.broadcast_to(np.sqrt(f.variance), f.mean.shape)

        def moved(stds: Array | float) -> Array:
            shifted = f._replace(mean=f.mean + stds * std * np.sqrt(f.factor)[:, None])
            return fitted.compute_response(shifted)[:, place].reshape(shape)

        values = moved(0.0)
        slopes = [(moved(_NUDGE * own) - values) / _NUDGE for own in np.eye(f.mean.shape[1])]
        pulls = np.stack(slopes, axis=2) * weights[:, None]
        pulled = _correlations(fitted, inputs, background, stride) @ pulls
        spread = np.sqrt(np.maximum((pulls * pulled).sum(axis=(1, 2)), 1e-300))
        shift = 1.96 * np.clip(pulled / spread[:, None, None], -1, 1).reshape(f.mean.shape)
        mean = values @ weights
        lower, upper = np.sort([moved(-shift) @ weights, moved(shift) @ weights], axis=0)
    sizes = [len(own.shown) for own in grids]
    return Response(*(own.reshape(sizes) for own in (mean, spread, lower, upper)))


def _correlations(fitted: FittedGP, inputs: Array, background: Background, stride: int) -> Array:
    """Return the latent function's, between the rows at each point; interpolated over a `stride`.

    A row that stands for many is, on average, less like them than it is like itself.
    """
    points, count, _ = inputs.shape
    if count == 1:
        return np.ones((points, 1, 1))
    blocks, known = [], np.union1d(np.arange(0, points, stride), points - 1)
    inputs = inputs[known]
    for some in split_rows(len(known), 1 + _ROWS_A_COVARIANCE // count):
        joint = fitted.predict_covariance(inputs[some].reshape(-1, inputs.shape[2]))
        blocks.append(np.einsum("pipj->pij", joint.reshape(2 * inputs[some].shape[:2])))
    R, own = to_correlation(np.concatenate(blocks)), np.arange(count)
    others = np.sort(R, axis=2)[:, :, -2]
    R[:, own, own] = others + (1 - others) * min(count / background.n_rows, 1)
    shares = [np.interp(np.arange(points), known, hat) for hat in np.eye(len(known))]
    return np.asarray(np.tensordot(np.transpose(shares), R, 1))


def interactions(model: Any, rows: Array, target: int) -> list[tuple[float, int, int]]:
    """Return pairs of leading columns, each after the share of the variance that needs them both.

    That is the total interaction index (Liu and Owen 2006), on the scale of any transform, or
    of log odds. The strongest pair is first. Two coordinates are one place, and so are no pair.
    """
    order = np.argsort(-model.feature_importances_, kind="stable")[:_INTERACTING_COLUMNS]
    place = model.encoding_.coordinates.names if model.encoding_.coordinates else ()
    leading = [
        i
        for i in order.tolist()
        if isinstance(model.columns_[i], NumericColumn | CategoricalColumn)
    ]
    pairs = [p for p in combinations(leading, 2) if {model.column_names_[i] for i in p} != {*place}]
    X = np.random.default_rng(0).permutation(rows)[:_INTERACTION_ROWS]
    swaps = [(), *((i,) for i in leading), *pairs]
    inputs = np.tile(X, (len(swaps), 1, 1))
    for own, columns in zip(inputs, swaps, strict=True):
        for run in (model.encoding_.slices[i] for i in columns):
            own[:, run] = np.roll(X[:, run], 1, axis=0)
    inputs = inputs.reshape(-1, X.shape[1])
    if hasattr(model, "classes_"):
        values = special.logit(np.clip(predict_encoded(model, inputs)[:, target], 0.01, 0.99))
    else:
        with model.computing():
            values = model.gps_[target].predict(inputs)
    values = values.reshape(len(swaps), -1)
    f, variance = dict(zip(swaps, values, strict=True)), values.var() + 1e-300
    shares = [np.mean((f[()] - f[i,] - f[j,] + f[i, j]) ** 2) / 4 / variance for i, j in pairs]
    return sorted(((float(s), *pair) for s, pair in zip(shares, pairs, strict=True)), reverse=True)
