"""The nearest-neighbour approximation of Vecchia (1988), in scaled space (Katzfuss et al. 2022)."""

from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.memory import require_memory
from covary.compute.threads import get_worker_count
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.core.settings import check_count
from covary.gp import GP
from covary.inference.base import Method
from covary.inference.precision import select_precision
from covary.inference.vecchia.conditionals import ConditioningSets
from covary.inference.vecchia.full_scale import FullScalePosterior
from covary.inference.vecchia.posterior import VecchiaPosterior

DEFAULT_NEIGHBOURS = 30


class Vecchia(Method):
    """Condition each row on its nearest neighbours. Time and memory are linear in the row count.

    Distance is measured in lengthscales, and neighbours are selected for each term of a sum.
    A model stores its training rows.

    Parameters
    ----------
    n_neighbors : int, optional
        By default, parameters are learned with 30, and predictions take 30 to 480, and inducing
        points, as far as those clearly lower the leave-one-out error.
    likelihood_neighbors : int, optional
        The number of neighbours in the log marginal likelihood; by default, `n_neighbors`.
    likelihood_rows : int
        The approximate sample size for estimating the log marginal likelihood and the mean.
    inducing_points : (points, columns) array, optional
        Predictions then estimate a low-rank component from all rows through these points,
        and only the residual from neighbours. Memory is rows × points.
    """

    n_neighbors: int | None = None
    _: KW_ONLY
    likelihood_neighbors: int | None = None
    likelihood_rows: int = 10_000
    inducing_points: Any = None

    def __post_init__(self) -> None:
        for name in ("n_neighbors", "likelihood_neighbors", "likelihood_rows"):
            check_count(name, getattr(self, name))

    @property
    def _likelihood_size(self) -> tuple[int, int]:
        k = self.likelihood_neighbors or self.n_neighbors or DEFAULT_NEIGHBOURS
        return k, self.likelihood_rows

    def objective(self, gp: GP, data: Dataset) -> tuple[float, Array]:
        """Select neighbours at the lengthscales of `gp`; the gradient treats them as fixed."""
        data = replace(data, y=data.y - (gp.trend(data.X) if gp.trend else 0))
        likelihood_size = self._likelihood_size

        def compute_unweighted_likelihood(rows: Dataset) -> tuple[float, Array]:
            unique_inputs = DistinctInputs.from_data(rows).shuffle_inputs(np.random.default_rng(0))
            return ConditioningSets(unique_inputs, groups.members).log_likelihood(gp)

        groups = ConditioningSets.from_weighted_sample(
            DistinctInputs.from_data(data), gp.kernel, *likelihood_size
        )
        value, gradient = groups.log_likelihood(gp)
        if gp.basis and (beta := groups.estimate_coefficients(gp)):
            value += beta.log_gain
            gradient += beta.compute_gain_gradient(
                compute_unweighted_likelihood, data, gp.basis(data.X)
            )
        return value, gradient

    def condition(self, gp: GP, data: Dataset, *, is_default: bool = False) -> VecchiaPosterior:
        """With `is_default`, features have about unit range, so the neighbour search uses float32.

        The solves then use float32 too, if the noise variance dominates the rounding error.
        """
        k = self.n_neighbors or DEFAULT_NEIGHBOURS
        precision = select_precision(gp, data) if is_default else "float64"
        posterior = VecchiaPosterior(
            gp,
            data,
            k,
            len(data),
            self._likelihood_size,
            tree_precision="float32" if is_default else "float64",
            precision=precision,
            fills_slots=is_default,
        ).finish_conditioning()
        if self.inducing_points is None:
            return posterior
        Z = np.asarray(self.inducing_points, dtype=float)
        if Z.ndim != 2 or not Z.size or Z.shape[1] != data.X.shape[1] or not np.isfinite(Z).all():
            raise ValueError(
                f"inducing_points must be finite, with shape (n_points, {data.X.shape[1]}) and "
                f"n_points >= 1; got shape {Z.shape}"
            )
        return FullScalePosterior.from_neighbours(posterior, Z)


def require_vecchia_memory(gp: GP, data: Dataset, neighbour_count: int) -> None:
    require_memory(
        2000.0 * neighbour_count**2 * get_worker_count() * len(gp.kernel.get_terms())
        + 40.0 * data.X.size,
        f"Vecchia with {neighbour_count:,} neighbours on {len(data):,} rows",
        "lower n_neighbors, or use method='svgp'",
    )
