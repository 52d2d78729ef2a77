"""Expectation propagation on a whole table: the source of the cavities, and the sweep count."""

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import Exact, Method, Vecchia
from covary.inference.gram import Gram
from covary.inference.propagation import (
    ROUGH_TOLERANCE,
    get_cavity,
    propagate_dense,
    propagate_sites,
    set_unit_noise,
)
from covary.inference.sites import SiteApproximation

_MAX_DENSE_ROWS = 1000  # An exact sweep is cubic in the rows.
# A cavity needs less accuracy than a prediction, so these are below the default model's.
_POINT_COUNT, _NEIGHBOUR_COUNT, _MAX_FEATURE_VALUES = 300, 20, 20_000_000
_START_ROWS, _MAX_SWEEPS = 500, 6


def approximate_sites(gp: GP, data: Dataset, fixed: Dataset | None = None) -> SiteApproximation:
    """Many rows start from a sample's posterior, and get cavities from points and neighbours.

    `fixed` holds other rows' pseudo-observations, which inform the cavities.
    """
    if len(data) <= _MAX_DENSE_ROWS and fixed is None:
        K = np.asarray(Gram(gp.kernel, data.X).build_lower())
        return propagate_dense(K, gp.likelihood, gp.basis, data)
    gaussian, sample = set_unit_noise(gp), data.sample(_START_ROWS, np.random.default_rng(0))
    start = Exact().condition(gaussian, approximate_sites(gp, sample).rows).predict_moments(data.X)
    row_count = len(data) + (len(fixed) if fixed else 0)
    Z = np.unique(sample.X[: min(_POINT_COUNT, 1 + _MAX_FEATURE_VALUES // row_count)], axis=0)
    method = Vecchia(_NEIGHBOUR_COUNT, likelihood_rows=_MAX_DENSE_ROWS, inducing_points=Z)

    def compute_cavities(rows: Dataset) -> tuple[Array, Array]:
        rows = rows.concatenate_rows(fixed) if fixed else rows
        posterior = method.condition(gaussian, rows, is_default=True)
        return get_cavity(posterior.leave_one_out(slice(len(data)))[1])

    cavity = get_cavity(start)
    return propagate_sites(
        gp.likelihood, data, cavity, compute_cavities, _MAX_SWEEPS, ROUGH_TOLERANCE
    )


def compute_objective(method: Method, gp: GP, data: Dataset) -> tuple[float, Array]:
    """At convergence the evidence is stationary in the sites, so its gradient holds them fixed."""
    sites = approximate_sites(gp, data)
    value, gradient = method.objective(set_unit_noise(gp), sites.rows)
    return value + sites.excess, np.append(gradient[:-1], sites.gradient)
