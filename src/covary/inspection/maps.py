"""The cells of a map, and the variogram, of a model with coordinates."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from covary.compute import Array
from covary.compute.memory import require_memory
from covary.core.dataset import Dataset
from covary.core.settings import check_count, check_range
from covary.estimators.text import TextColumn
from covary.kernels.place import EARTH_RADIUS_KM, to_unit_vectors
from covary.likelihoods import Gaussian

MOST_CELLS = 5000
_MARGIN, _SPACINGS = 0.02, 2.0
_VARIOGRAM_ROWS, _BINS = 1500, 15


class Cells(NamedTuple):
    """`inputs` and `near` run along `east` first. `aspect` is a step north over one east."""

    east: Array
    north: Array
    aspect: float
    inputs: Array
    near: Array
    sites: Array


def _geography(model: Any) -> Any:
    model.gps_  # noqa: B018  (or say that it is not fitted)
    if model.encoding_.geography is None:
        raise ValueError(
            "this model has no coordinates; fit it with coordinates=, or --coordinates"
        )
    return model.encoding_.geography


def _in_space(model: Any, places: Array) -> Array:
    return EARTH_RADIUS_KM * to_unit_vectors(places.T).T if _geography(model).sphere else places


def _known_rows(model: Any) -> Array:
    """The training rows; or if a model has only inducing points, those."""
    posteriors = [fitted.posterior for fitted in model.parts_]
    return np.vstack([own.Z if own.data is None else own.data.X for own in posteriors])


def cells(model: Any, count: int, X: Any = None) -> Cells:
    """Cover the rows with square cells, `count` along the longer side.

    Any other column is held at its median, or its commonest level.
    """
    check_count("cells", count)
    check_range("cells", count, 2, MOST_CELLS, "[]")
    geography = _geography(model)
    rows = _known_rows(model) if X is None else model.encode(X, training=True)
    sites = np.unique(rows[:, geography.columns], axis=0)
    low, high = sites.min(axis=0), sites.max(axis=0)
    middle = math.radians((low[1] + high[1]) / 2)
    aspect = 1 / max(math.cos(middle), 0.1) if geography.sphere else 1.0
    if not (extent := float(np.max((high - low) * [1, aspect]))):
        raise ValueError("the rows all lie at one place, so there is no map to draw")
    step = extent * (1 + 2 * _MARGIN) / (count - 1) / np.array([1, aspect])
    counts = np.minimum(np.ceil((high - low) * (1 + 2 * _MARGIN) / step) + 1, count).clip(2)
    east, north = (
        c + s * (np.arange(n) - (n - 1) / 2)
        for c, s, n in zip((low + high) / 2, step, counts, strict=True)
    )
    if geography.sphere:
        north = np.unique(north.clip(-90, 90))
    places = np.stack(np.meshgrid(east, north), axis=2).reshape(-1, 2)
    require_memory(
        100.0 * len(places) + 16.0 * len(places) * rows.shape[1], "this map", "use fewer cells"
    )
    inputs = np.tile(_usual_row(model, rows), (len(places), 1))
    inputs[:, geography.columns] = places
    tree = KDTree(_in_space(model, sites))
    some = tree.data[:: 1 + len(sites) // 5000]
    spacing = np.quantile(tree.query(some, min(4, len(sites)))[0][:, -1], 0.9)
    cell = pdist(_in_space(model, places[[0, len(east)]]))[0]
    reach = max(_SPACINGS * spacing, 2 * cell)
    near = np.isfinite(tree.query(_in_space(model, places), distance_upper_bound=reach)[0])
    return Cells(east, north, aspect, inputs, near, sites)


def _usual_row(model: Any, rows: Array) -> Array:
    row = np.full(rows.shape[1], -1.0)  # Any input of groups names a new one.
    for column, run in zip(model.columns_, model.encoding_.slices, strict=True):
        if isinstance(column, TextColumn):
            row[run] = np.median(rows[:, run], axis=0)
        elif column.kind == "category":
            row[run] = column.codes[0]
        elif column.inputs:
            row[run] = np.ravel(
                column.encode_values(np.median(rows[:, [run.start]], axis=0), training=True)
            )
    return row


def has_variogram(model: Any, target: int) -> bool:
    if hasattr(model, "classes_"):
        return False
    fitted = model.gps_[target]
    return isinstance(fitted.likelihood, Gaussian) and fitted.posterior.data is not None


def _sample_pairs(data: Dataset, time_input: int | None) -> tuple[Dataset, tuple[Array, ...]]:
    """Return some rows, and index pairs of them: those of one time, if rows share times."""
    rng = np.random.default_rng(0)
    if time_input is not None:
        times, codes = np.unique(data.X[:, time_input], return_inverse=True)
        if len(times) < len(data) / 2:
            keys = rng.permutation(len(times))[codes] + rng.random(len(data))
            indices = np.argsort(keys)[:_VARIOGRAM_ROWS]
            return data[indices], np.nonzero(np.triu(codes[indices, None] == codes[indices], 1))
    rows = data.sample(_VARIOGRAM_ROWS, rng)
    return rows, np.triu_indices(len(rows), 1)


def variogram(model: Any, target: int) -> tuple[Array, Array, Array, Array]:
    """Return distances, the rows' semivariance at each, the model's, and the number of pairs.

    The model's is averaged over the same pairs, so it allows for anisotropy and other columns.
    """
    columns, fitted = _geography(model).columns, model.gps_[target]
    if not has_variogram(model, target):
        raise ValueError("a variogram needs a regressor with Gaussian noise and its training rows")
    rows, pairs = _sample_pairs(fitted.posterior.data, model.encoding_.time_input)
    points = _in_space(model, rows.X[:, columns])
    distances = np.linalg.norm(points[pairs[0]] - points[pairs[1]], axis=1)
    K = fitted.gp.kernel(rows.X)
    halves = (K.diagonal() + fitted.gp.gaussian.compute_noise_variance(rows)) / 2
    expected = halves[pairs[0]] + halves[pairs[1]] - K[pairs]
    # Bins are narrower at short distances, which matter most. Far pairs show only the edges.
    place = (_BINS * np.sqrt(2 * distances / (distances.max(initial=0) or 1))).astype(int)
    counts = np.bincount(place, minlength=_BINS)[:_BINS]
    distance, empirical, model_value = (
        np.bincount(place, own, _BINS)[:_BINS][counts > 0] / counts[counts > 0]
        for own in (distances, (rows.y[pairs[0], 0] - rows.y[pairs[1], 0]) ** 2 / 2, expected)
    )
    return (
        distance,
        fitted.target_scale**2 * empirical,
        fitted.target_scale**2 * model_value,
        counts[counts > 0],
    )
