"""Setting the numbers of neighbours and inducing points, by the errors on held-out rows."""

from functools import cache
from typing import NamedTuple

import numpy as np

from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.inference import Method, Sparse, Vecchia
from covary.inference.inducing import InducingPosterior
from covary.inference.posterior import Posterior
from covary.inference.vecchia.full_scale import FullScalePosterior
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.inference.vecchia.regional import RegionalPosterior
from covary.training.context import FitContext
from covary.training.inducing import (
    DEFAULT_POINT_COUNT,
    compute_residual_variance,
    sample_covering_points,
)

# Targets are standardized, so an error far below 1 is not worth a slower model.
NEGLIGIBLE_SQUARED_ERROR = 1e-6


def is_no_worse(errors: Array, baseline: Array) -> bool:
    """Whether some rows' squared `errors` are within a standard error of `baseline`, or lower."""
    return bool(np.mean(errors - baseline) <= np.std(errors - baseline) / np.sqrt(len(errors)))


def select_approximation(
    method: Vecchia,
    neighbours: VecchiaPosterior,
    context: FitContext,
    thresholds: Thresholds,
    *,
    accepts_small_gains: bool = False,
    may_drop_neighbours: bool = False,
) -> tuple[Method, Posterior]:
    """Return the method and posterior that predict best, starting from those of `neighbours`.

    With `accepts_small_gains`, the gain that a doubling needs is in proportion to the neighbours.
    """
    best = neighbours
    with context.stop.run_optional():
        if not context.stop.requested:
            best = _select_neighbours(neighbours, context, thresholds, accepts_small_gains)
        if (
            may_drop_neighbours
            and not context.stop.requested
            and (points := _try_points_alone(best, context, thresholds))
        ):
            context.add_note(
                f"Changed to Sparse: the function is so smooth that {len(points.Z):,} inducing "
                "points predicted held-out training rows as well as neighbours did."
            )
            return Sparse(inducing_points=points.Z), points
    if isinstance(best, RegionalPosterior):
        best = best.sum_all_rows()
    Z = best.Z
    suffix = "" if Z is None else f", and from {len(Z):,} inducing points"
    context.add_note(f"Each prediction is from {best.k} neighbours{suffix}.")
    return method.replace(n_neighbors=best.k, inducing_points=Z), best


def _try_points_alone(
    neighbours: VecchiaPosterior, context: FitContext, thresholds: Thresholds
) -> InducingPosterior | None:
    """Return inducing points with no neighbours, if they predict held-out rows as well.

    With neighbours, a long table has memory for only a few points. Alone they store nothing for
    each row, and on a smooth function they average more noise than neighbours can.
    """
    gp, data, count = neighbours.gp, neighbours.data, DEFAULT_POINT_COUNT
    if len(data) * count <= thresholds.max_feature_values or gp.gaussian.noise_std == 0:
        return None
    context.progress("Trying inducing points", 0, None)
    indices = context.rng.choice(len(data), min(len(data), thresholds.sample_rows), replace=False)
    Z = sample_covering_points(
        gp, data.sample(thresholds.pilot_rows, context.rng), count, context.rng
    )
    first = indices[: thresholds.scored_rows[0]]
    neighbour_variance = neighbours.leave_one_out(first)[1].variance.mean()
    if compute_residual_variance(gp, Z, data.X[first]) > neighbour_variance:
        return None
    points = Sparse(inducing_points=Z).condition(gp, data, context.progress).copy_with_data(data)
    errors, baseline = (
        ((rows.y - moments.mean) ** 2).sum(axis=1) / rows.relative_noise_variance
        for rows, moments in (model.leave_one_out(indices) for model in (points, neighbours))
    )
    return points if is_no_worse(errors, baseline) else None


def _count_points(row_count: int, thresholds: Thresholds) -> int:
    """Each inducing point stores a feature for every row, so their number falls on long tables."""
    memory_fraction = min(1.0, thresholds.full_feature_rows / row_count) ** 2
    return min(
        int(np.clip(row_count // thresholds.rows_per_point, *thresholds.point_counts)),
        int(thresholds.max_feature_values * memory_fraction / row_count),
        row_count // 2,
    )


class _Score(NamedTuple):
    """Each row's weighted leave-one-out squared error, and the mean variances of f and noise."""

    errors: Array
    latent_variance: float
    noise_variance: float


def _score_rows(posterior: VecchiaPosterior, indices: Array, context: FitContext) -> _Score:
    context.progress("Choosing the number of neighbours", 0, None)
    rows, (mean, variance, _) = posterior.leave_one_out(indices)
    noise = posterior.gp.gaussian.compute_noise_variance(rows)
    weights = 1 / (1 + noise)  # Pseudo-observations may be far noisier than f varies.
    weights /= weights.mean()
    errors = weights * ((rows.y - mean) ** 2).sum(axis=1)
    return _Score(errors, float(np.mean(weights * variance[:, 0])), float(np.mean(weights * noise)))


def _has_lower_error(new: _Score, old: _Score, min_gain: float) -> bool:
    """Whether the RMSE is lower by `min_gain`, and by more than a standard error."""
    min_fall = 2 * min_gain * (old.errors.mean() + NEGLIGIBLE_SQUARED_ERROR)
    return bool(np.mean(old.errors - new.errors) > min_fall) and not is_no_worse(
        old.errors, new.errors
    )


def _has_lower_variance(new: _Score, old: _Score, thresholds: Thresholds) -> bool:
    """Under much noise, as with rare counts, only the variance of f shows what points gain."""
    observed_ratio, latent_ratio = thresholds.point_variance_gains
    new_total, old_total = (score.latent_variance + score.noise_variance for score in (new, old))
    return (
        old_total >= observed_ratio * new_total
        or old.latent_variance >= latent_ratio * new.latent_variance
    )


def _select_neighbours(
    neighbours: VecchiaPosterior,
    context: FitContext,
    thresholds: Thresholds,
    accepts_small_gains: bool,
) -> VecchiaPosterior:
    """Add inducing points where they can help, and double the neighbours while the error falls."""
    data, rng, k = neighbours.data, context.rng, neighbours.k
    # The scored rows are in proportion to the table, up to its `pilot_rows`.
    min_rows, max_rows = thresholds.scored_rows
    count = np.clip(max_rows * len(data) // thresholds.pilot_rows, min_rows, max_rows)
    indices = rng.choice(len(data), min(count, len(data)), replace=False)

    @cache
    def score_neighbours(k: int) -> _Score:
        return _score_rows(neighbours.replace_neighbour_count(k), indices, context)

    best, score, doubled = neighbours, score_neighbours(k), score_neighbours(2 * k)
    # The variance of f that no row explains is extrapolated as if the rest fell as 1 / k.
    irreducible_variance = 2 * doubled.latent_variance - score.latent_variance
    may_add_points = (
        neighbours.Z is None
        and score.noise_variance > 0
        and irreducible_variance <= thresholds.max_irreducible_ratio * score.noise_variance
    )
    if may_add_points and (point_count := _count_points(len(data), thresholds)) > k:
        candidates = data.sample(thresholds.pilot_rows, rng)
        Z = sample_covering_points(neighbours.gp, candidates, point_count, rng)
        full_scale: VecchiaPosterior
        if isinstance(neighbours, RegionalPosterior):
            # Regions store no features, so points slow predictions, and must lower the error.
            new_score = _score_rows(
                full_scale := neighbours.add_inducing_points(Z), indices, context
            )
            is_better = _has_lower_error(new_score, score, thresholds.min_gain)
        else:
            full_scale = FullScalePosterior.from_neighbours(neighbours, Z)
            new_score = _score_rows(full_scale, indices, context)
            is_worse = _has_lower_error(score, new_score, thresholds.min_gain)
            is_better = _has_lower_variance(new_score, score, thresholds) and not is_worse
        if is_better:
            best, score = full_scale, new_score
    while (k := 2 * k) <= min(thresholds.max_neighbours, len(data)) and not context.stop.requested:
        has_points = best.Z is not None
        keeps_points = has_points and k <= thresholds.max_neighbours_with_points
        wider = (best if keeps_points else neighbours).replace_neighbour_count(k)
        wider_score = _score_rows(wider, indices, context) if keeps_points else score_neighbours(k)
        fraction = k / thresholds.max_neighbours if accepts_small_gains else 1.0
        if _has_lower_error(wider_score, score, fraction * thresholds.min_gain):
            best, score = wider, wider_score
        elif keeps_points or not has_points:  # Losing the points may take two doublings to repay.
            break
    return best
