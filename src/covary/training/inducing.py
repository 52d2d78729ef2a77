"""Inducing point selection, and validation common to Sparse and SVGP fits."""

import warnings
from dataclasses import replace

import numpy as np
lazy from sklearn.cluster import k_means
lazy from sklearn.exceptions import ConvergenceWarning
lazy from threadpoolctl import threadpool_limits

from covary.compute import Array, linalg
from covary.compute.memory import require_memory
from covary.compute.pairs import Cross
from covary.compute.threads import get_worker_count
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import Exact
from covary.inference.inducing import InducingMethod, InducingPosterior
from covary.inference.variational import JITTER, InducingPoints
from covary.training.problem import Problem
from covary.training.result import FitResult

DEFAULT_POINT_COUNT = 500
LEARNING_ROWS_PER_POINT, _K_MEANS_ROWS_PER_POINT = 40, 20


def select_points(problem: Problem, count: int, gp: GP | None = None) -> Array:
    """Return `count` k-means centres with columns scaled as in `gp`, or all distinct inputs."""
    data, rng, column_scales = problem.data, problem.context.rng, problem.scales.std
    if gp:  # A column that has no lengthscale keeps its standard deviation.
        relevance = gp.kernel.compute_relevance(column_scales)
        column_scales = column_scales / np.where(relevance > 0, relevance, 1.0)
    sample = problem.sample_rows(_K_MEANS_ROWS_PER_POINT * count)
    distinct, inverse = np.unique(sample.X, axis=0, return_inverse=True)
    if len(distinct) <= count < len(data) and len(sample) < len(data):
        distinct, inverse = np.unique((sample := data).X, axis=0, return_inverse=True)
    if len(distinct) <= count:
        return distinct
    origin = distinct.mean(axis=0)
    points = (distinct - origin) / column_scales
    start = points[rng.choice(len(points), count, replace=False)]
    # With more than two threads, the summation order in k_means is nondeterministic.
    with threadpool_limits(min(get_worker_count(), 2), "openmp"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        centres, cluster, _ = k_means(
            points,
            count,
            sample_weight=np.bincount(inverse, sample.weight),
            init=start,
            n_init=1,
            max_iter=10,
        )
    Z: Array = origin + centres * column_scales
    # A mean of category codes is not a code, so each centre takes a cluster member's code.
    for column in problem.categorical:
        Z[cluster, column] = distinct[:, column]
    return Z


def sample_covering_points(gp: GP, rows: Dataset, count: int, rng: np.random.Generator) -> Array:
    """Sample inputs in proportion to their posterior variance, given a random subset of `rows`."""
    X, seed_count = rows.X, 1 + count // 8
    seeds = Dataset(X[rng.choice(len(X), seed_count, replace=False)], np.zeros((seed_count, 1)))
    posterior = Exact().condition(gp.replace(basis=None), seeds)
    variance = posterior.predict_moments(X).variance[:, 0] + 1e-12
    indices = rng.choice(len(X), count, replace=False, p=variance / variance.sum())
    return np.unique(X[indices], axis=0)


def compute_residual_variance(gp: GP, Z: Array, X: Array) -> float:
    """Return the mean of K − Q: the prior variance at X given the values at Z."""
    X, whitener = X[:: max(1, len(X) // 1000)], InducingPoints(gp.replace(basis=None), Z).whitener
    A = linalg.multiply_lower_(gp.kernel.evaluate(Cross(X, Z))[0], whitener, transpose=True)
    return float((gp.kernel.compute_diagonal(X) - linalg.compute_row_dots(A, A)).mean())


def _contains_row(Z: Array, X: Array) -> bool:
    """Whether any row of Z equals a row of X."""
    matches = X
    for column in np.argsort([-len(np.unique(values)) for values in Z.T]):
        values = np.sort(Z[:, column])
        candidates = values.take(values.searchsorted(matches[:, column]), mode="clip")
        matches = matches[candidates == matches[:, column]]
    return not set(map(bytes, Z)).isdisjoint(map(bytes, matches))


def count_points(problem: Problem, method: InducingMethod) -> int:
    """Validate the method's settings, and return the number of inducing points."""
    name, data, given_points = type(method).__name__, problem.data, method.inducing_points
    if getattr(problem.template.likelihood, "noise_std", None) == 0 and (
        data.known_variance is None or not data.known_variance.min() > 0
    ):
        raise ValueError(
            f"{name} cannot interpolate, so noise_std=0 is not possible; use method='auto', "
            "or a small positive noise_std"
        )
    count = min(method.n_inducing or DEFAULT_POINT_COUNT, len(data))
    if given_points is not None:
        shape = np.shape(given_points)
        if len(shape) != 2 or shape[0] == 0 or shape[1] != data.X.shape[1]:
            raise ValueError(f"inducing_points must be points × {data.X.shape[1]}, not {shape}")
        if not np.isfinite(np.asarray(given_points, dtype=float)).all():
            raise ValueError("inducing_points contains NaN or infinite values")
        if method.n_inducing not in (None, shape[0]):
            raise ValueError(f"n_inducing is {method.n_inducing}, but {shape[0]} points are given")
        count = shape[0]
    require_memory(
        8.0 * count**2 * (6 + data.y.shape[1] * (8 + 2 * get_worker_count())),
        f"{name} with {count:,} inducing points",
        "lower n_inducing",
        resident=True,
    )
    return count


def initialize_points(problem: Problem, method: InducingMethod, count: int) -> tuple[Array, bool]:
    """Return the initial inducing points, and whether they are trainable."""
    if method.inducing_points is not None:
        Z, trainable = np.array(method.inducing_points, dtype=float), False
    else:
        Z = select_points(problem, count)
        trainable = len(Z) == count < len(problem.data)
        if not trainable:
            problem.context.add_note(
                f"The {len(Z):,} distinct training inputs are the inducing points."
            )
    trainable = trainable if method.learn_inducing is None else method.learn_inducing
    return Z, problem.is_learning and trainable


def finalize_result(problem: Problem, result: FitResult, dtype: str = "float64") -> FitResult:
    """Record `n_inducing`, any extra jitter, and whether an inducing point is a training input."""
    posterior = result.posterior
    assert isinstance(posterior, InducingPosterior)
    problem.context.record_jitter(posterior.jitter, default_jitter=JITTER[dtype])
    method = result.method.replace(n_inducing=len(posterior.Z))
    # A point that was not learned is a training input if its cluster had no other row.
    keeps_rows = _contains_row(posterior.Z, problem.data.X)
    return replace(
        result,
        method=method,
        posterior=posterior.copy_with_data(problem.data),
        keeps_rows=keeps_rows,
    )
