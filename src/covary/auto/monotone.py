"""Projecting a fitted GP's mean on the monotone functions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize

from covary.auto.config import FitConfig
from covary.auto.fit import fit_gp
from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.target_transform import IDENTITY, TargetTransform
from covary.inference import Sparse
from covary.likelihoods import Additive, Gaussian
from covary.likelihoods.counts import CountLikelihood
from covary.means import LinearMean, zero_categorical_columns
from covary.model.fitted import FittedGP
from covary.model.monotone import Link, MonotoneBasis, MonotoneMean
from covary.training.checkpoint import Checkpoint
from covary.training.context import FitContext

_KNOT_QUANTILES = np.array([0, 0.005, 0.02, 0.05, *np.linspace(0.1, 0.9, 9), 0.95, 0.98, 0.995, 1])
_COARSE_QUANTILES, _GATE_QUANTILES = (0, 0.25, 0.75, 1), (0.05, 0.5, 0.95)
_GATE_CATEGORIES, _OUTER_ROWS = 3, 100
_RIDGE = 0.5  # It only shares a weight among collinear functions.


class Constraints(NamedTuple):
    """For each input: its direction, 1, −1 or 0; and whether the directed inputs determine it."""

    signs: Array
    is_hidden: Array


def constrain_mean(
    fitted: FittedGP, X: Array, constraints: Constraints, config: FitConfig, context: FitContext
) -> FittedGP:
    """Return `fitted` with the monotone mean that is nearest to its own, around the rows `X`."""
    rng, thresholds, original = context.rng, config.thresholds, fitted
    fitted = replace(fitted.without_corrections, monotone=None)
    context.progress("Applying constraints", 0, None)
    X = X[np.sort(rng.permutation(len(X))[: thresholds.pool_rows])]
    link, basis = _select_link(fitted), _build_basis(fitted, X, constraints, config)

    def predict_linked(rows: Array) -> Array:
        return link(fitted.predict_response(rows)[:, -1])

    values = predict_linked(X)
    # Differences between rows that agree in the other inputs show the constrained inputs alone.
    indices = rng.integers(len(X), size=thresholds.sample_rows)
    moved = _resample_inputs(X, indices, basis, config.categorical, rng)
    at_ends, beyond = _build_outer_pairs(X[indices[:_OUTER_ROWS]], basis)
    design = basis.build_design(np.vstack([moved, beyond]))
    design -= basis.build_design(np.vstack([X[indices], at_ends]))
    differences = predict_linked(np.vstack([moved, beyond]))
    differences -= np.append(values[indices], predict_linked(at_ends))
    weights = _solve_nonnegative(design, differences)
    residuals = values - basis.evaluate_sum(X, weights)
    visible = np.where(constraints.is_hidden, 0.0, X)
    remainder: FittedGP | float = float(residuals.mean())
    if np.ptp(visible, axis=0).any():
        remainder = fit_gp(
            _build_remainder_config(config, fitted, thresholds),
            Dataset(visible, residuals[:, None]),
            replace(context, checkpoint=Checkpoint()),
        )
    monotone = MonotoneMean(link, basis, weights, constraints.is_hidden, remainder)
    return replace(original, monotone=monotone)


def _select_link(fitted: FittedGP) -> Link:
    if isinstance(fitted.likelihood, CountLikelihood):
        return Link(TargetTransform(0.0))
    is_numeric = isinstance(fitted.likelihood, Additive) and not fitted.has_classes
    return Link((fitted.transform or IDENTITY) if is_numeric else None)


def _build_basis(
    fitted: FittedGP, X: Array, constraints: Constraints, config: FitConfig
) -> MonotoneBasis:
    """Only the most relevant inputs interact."""
    ranked = np.argsort(-fitted.kernel.compute_relevance(fitted.scales.std), kind="stable")
    max_constrained, max_gates = config.thresholds.interacting_inputs
    columns = ranked[constraints.signs[ranked] != 0]
    signed = (X[:, columns] * (signs := constraints.signs[columns])).T
    gate_columns = ranked[~constraints.is_hidden[ranked]][:max_gates]
    is_categorical = np.isin(gate_columns, config.categorical)

    def find_knots(x: Array, quantiles: Sequence[float] | Array) -> Array:
        step = 10 ** (np.floor(np.log10(x.std() or 1.0)) - 2)  # So that none is a row's value.
        return np.unique(np.round(np.quantile(x, quantiles) / step) * step)

    def find_gate_knots(x: Array, is_code: bool) -> Array:
        if not is_code:
            return find_knots(x, _GATE_QUANTILES)
        codes, counts = np.unique(x, return_counts=True)
        return codes[np.argsort(-counts, kind="stable")[:_GATE_CATEGORIES]]

    return MonotoneBasis(
        columns,
        signs,
        [find_knots(x, _KNOT_QUANTILES) for x in signed],
        [find_knots(x, _COARSE_QUANTILES) for x in signed[:max_constrained]],
        gate_columns,
        list(map(find_gate_knots, X.T[gate_columns], is_categorical, strict=True)),
        is_categorical,
    )


def _resample_inputs(
    X: Array,
    indices: Array,
    basis: MonotoneBasis,
    categorical: Sequence[int],
    rng: np.random.Generator,
) -> Array:
    """Return X[indices] with the constrained inputs drawn again, given the others.

    Their ranks are regressed on the others', so that the rows stay where the GP has data.
    """
    ordered = np.sort(X, axis=0)
    ranks = np.column_stack(
        [
            (a.searchsorted(x) + a.searchsorted(x, "right") - 1) / 2
            for a, x in zip(ordered.T, X.T, strict=True)
        ]
    )
    others = zero_categorical_columns(ranks, categorical)[:, basis.gate_columns]
    ranks, expected = ranks[:, basis.columns], np.zeros((len(X), len(basis.columns)))
    if others.size:
        expected = LinearMean.fit_least_squares(others, ranks)(others)
    drawn = expected[indices] + (ranks - expected)[rng.integers(len(X), size=len(indices))]
    drawn += rng.uniform(-0.5, 0.5, drawn.shape)
    moved = X[indices]
    for column, positions in zip(basis.columns, drawn.T, strict=True):
        moved[:, column] = np.interp(positions, np.arange(len(X)), ordered[:, column])
    return moved


def _build_outer_pairs(X: Array, basis: MonotoneBasis) -> tuple[Array, Array]:
    """Return X with each constrained input in turn at each end, and half its range beyond."""
    pairs = np.tile(X, (2, len(basis.columns), 2, 1, 1))
    for index, (column, sign, knots) in enumerate(
        zip(basis.columns, basis.signs, basis.knots, strict=True)
    ):
        ends = knots[[0, -1], None]
        pairs[:, index, :, :, column] = sign * np.stack([ends, 1.5 * ends - 0.5 * ends[::-1]])
    at_ends, beyond = pairs.reshape(2, -1, X.shape[1])
    return at_ends, beyond


def _solve_nonnegative(design: Array, targets: Array) -> Array:
    """Solve ridge regression with no negative weight, through the smaller normal equations."""
    gram = design.T @ design + _RIDGE * np.eye(design.shape[1])
    upper, scale = np.linalg.cholesky(gram).T, float(targets.std()) or 1.0
    whitened = np.linalg.solve(upper.T, design.T @ targets / scale)
    return np.asarray(scale * optimize.nnls(upper, whitened, maxiter=50 * len(gram))[0])


def _build_remainder_config(
    config: FitConfig, fitted: FittedGP, thresholds: Thresholds
) -> FitConfig:
    """Its targets have little noise, which would otherwise buy a precision that nothing needs."""
    points = fitted.inducing_points
    return FitConfig(
        None,
        "auto" if fitted.result.keeps_rows or points is None else Sparse(len(points)),
        Gaussian(),
        "constant",
        True,
        config.categorical,
        geography=config.geography,
        should_calibrate=False,
        thresholds=replace(
            thresholds,
            min_step_gain=math.inf,
            max_mixture_rows=(),
            max_neighbours=thresholds.neighbour_counts[1],
        ),
    )
