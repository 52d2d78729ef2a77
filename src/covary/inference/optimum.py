"""The optimal q(v) for fixed parameters and inducing points, under any likelihood."""

import numpy as np

from covary.compute import linalg
from covary.compute.factor import NotPositiveDefiniteError
from covary.core.dataset import FULL_PASS_STAGE, Dataset, ProgressCallback
from covary.inference.elbo import compute_elbo_terms
from covary.inference.sums import SufficientStatistics, compute_sufficient_statistics
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.likelihoods import Gaussian, Likelihood

_MAX_PASSES = 100
_MIN_STEP = 1e-3


def optimize_q(
    points: InducingPoints,
    likelihood: Likelihood,
    rows: Dataset,
    start: NaturalParameters | None = None,
    *,
    previous_q: NaturalParameters | None = None,
    tolerance: float = 1e-6,
    progress: ProgressCallback | None = None,
) -> tuple[NaturalParameters, float]:
    """Return the optimal q and the bound. A Gaussian `likelihood` needs one pass over `rows`.

    Others take one natural-gradient step per pass, until the bound gains less than `tolerance`. A
    step that makes the covariance indefinite or lowers the bound is halved. With `previous_q`,
    `rows` update that q, and the returned bound is their increment.
    """
    previous_bound = SufficientStatistics(previous_q, 0.0).bound if previous_q else 0.0

    def add_previous_q(q: NaturalParameters) -> NaturalParameters:
        return previous_q.compute_weighted_sum(1.0, q, 1.0) if previous_q else q

    if isinstance(likelihood, Gaussian):
        q, constant = compute_sufficient_statistics(points, likelihood, rows, progress)
        statistics = SufficientStatistics(add_previous_q(q), constant)
        return statistics.q, statistics.bound - previous_bound

    def evaluate_bound(q: NaturalParameters) -> tuple[float, NaturalParameters]:
        terms = compute_elbo_terms(points, likelihood, q, rows, gradient=False)
        bound = (
            terms.value
            - q.kl
            + (_compute_expected_log_likelihood(previous_q, q) if previous_q else 0.0)
        )
        return float(bound - previous_bound), add_previous_q(terms.target)

    q = start or add_previous_q(_initialize_q(points, likelihood, rows))
    (bound, target), step = evaluate_bound(q), 1.0
    for pass_index in range(_MAX_PASSES):
        if progress:
            progress(FULL_PASS_STAGE, pass_index, None)
        trial = q.compute_weighted_sum(1 - step, target, step)
        try:
            trial_bound, trial_target = evaluate_bound(trial)
        except NotPositiveDefiniteError:
            trial_bound = -np.inf
        gain = trial_bound - bound
        if gain > 0:
            q, bound, target = trial, trial_bound, trial_target
        if abs(gain) < tolerance * step or step < _MIN_STEP:
            break
        step = min(1.0, 1.25 * step) if gain > 0 else step / 2
    return q, bound


def _initialize_q(
    points: InducingPoints, likelihood: Likelihood, rows: Dataset
) -> NaturalParameters:
    """Regress on an estimate of f. From the prior, a first step on large counts would overshoot."""
    estimate, variance = likelihood.rough_latent(rows.y)
    variance = (
        variance * (len(rows.X) / len(rows)) / (1.0 if rows.precision is None else rows.precision)
    )
    pseudo_data = Dataset(
        rows.X,
        estimate if rows.offset is None else estimate - rows.offset,
        variance,
        weight=rows.weight,
    )
    return compute_sufficient_statistics(points, Gaussian(0.0), pseudo_data).q


def _compute_expected_log_likelihood(previous_q: NaturalParameters, q: NaturalParameters) -> float:
    """Return E_q[shiftᵀv − vᵀ precision v / 2], for the rows that `previous_q` summarises."""
    total = linalg.sum_products(previous_q.shift, q.mean)
    for P, m, change in zip(previous_q.precision, q.mean, q.covariance_change, strict=True):
        P = linalg.mirror_lower_(P.copy())
        total -= 0.5 * float(m @ P @ m + linalg.sum_products(P, change) + P.trace())
    return total
