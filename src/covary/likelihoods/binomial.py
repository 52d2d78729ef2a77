"""Successes out of trials, whose probability is expit(f)."""

from dataclasses import replace

import numpy as np
from scipy import special

from covary.compute import Array, get_namespace
from covary.core.dataset import Dataset
from covary.likelihoods.base import RegressionLikelihood


class Binomial(RegressionLikelihood):
    """A count of successes. Its exposure is the number of trials, by default 1."""

    is_log_concave = True

    def check_rows(self, data: Dataset) -> None:
        trials, y = 1.0 if data.exposure is None else data.exposure, data.y[:, 0]
        check_trials(trials)
        if len(invalid := np.flatnonzero((y < 0) | (y > trials) | (y != np.round(y)))):
            raise ValueError(
                f"Binomial needs integers from 0 to the number of trials, but {len(invalid):,} "
                f"targets are not, such as {y[invalid[0]]:g}; pass the trials as exposure"
            )

    def per_unit(self, data: Dataset) -> Dataset:
        """A row becomes its fraction of successes, with the weight of its trials."""
        assert data.exposure is not None
        return replace(
            data,
            y=data.y / data.exposure[:, None],
            weight=data.apply_weights(data.exposure),
            copies=data.copy_counts,
        )

    def compute_log_constant(self, data: Dataset) -> Array:
        """Return each row's log binomial coefficient, which `log_density` omits."""
        return compute_log_choose(1.0 if data.exposure is None else data.exposure, data.y[:, 0])

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        frequency = (y.sum() + 0.5) / (len(y) + 1)
        p = 0.75 * y + 0.25 * frequency
        return special.logit(p), 1 / (p * (1 - p))[:, 0]

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        xp = get_namespace(f)
        log_total = xp.logaddexp(0.0, f)
        return y * f - log_total, y - xp.exp(f - log_total), []


def check_trials(trials: Array | float) -> None:
    if np.any(is_fractional := np.asarray(trials) % 1 != 0):
        raise ValueError(
            "with likelihood='binomial', exposure is the number of trials, but "
            f"{np.sum(is_fractional):,} values are not integers"
        )


def compute_log_choose(trials: Array | float, successes: Array) -> Array:
    return np.asarray(-np.log1p(trials) - special.betaln(successes + 1, trials - successes + 1))
