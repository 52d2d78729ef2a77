"""Periodic and quasi-periodic kernels."""

import math
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from covary.compute import Array, formulas
from covary.compute.plan.builder import (
    ONE,
    Coefficient,
    Expression,
    PlanBuilder,
    multiply_expressions,
)
from covary.core.parameters import Scales, Typical
from covary.core.settings import check_count
from covary.kernels.base import Kernel, Product, Term
from covary.kernels.periodogram import PeriodFinder
from covary.kernels.state_space_form import (
    MAX_COMPONENTS,
    StateSpaceForm,
    build_cosine_form,
    check_component_count,
)
from covary.kernels.stationary import RBF, Matern, Stationary


def _add_sinusoids(
    builder: PlanBuilder,
    sources: Array,
    period: Coefficient,
    amplitude: Coefficient,
    orders: Any = 1,
) -> Array:
    """Return slots of amplitude · cos(2π · order · source / period), and then of the sines."""
    frequencies = period.raise_to(-1, 2 * math.pi * orders)
    angles = builder.add_map(formulas.map_affine, sources, frequencies, centre=True)
    sinusoids = formulas.map_cosine, formulas.map_sine
    return np.concatenate([builder.add_map(sinusoid, angles, amplitude) for sinusoid in sinusoids])


def _compute_harmonic_weights(count: int, falloff: Array) -> tuple[Array, Array]:
    """Return the weights of `count` orders, and their (count, 1) derivatives in `falloff`."""
    log_orders = np.log(np.arange(1.0, count + 1))
    weights = np.exp(-falloff * log_orders)
    weights /= weights.sum()
    return weights, (weights * (weights @ log_orders - log_orders))[:, None]


class _PeriodicTerm(Term):
    """`period` is in the column's units. If unset, it starts at the data's dominant period."""

    _: KW_ONLY
    period: Any = None

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.period is not None:
            return {}
        bounds, columns = (self.bounds or {}).get("period"), np.arange(X.shape[1])[self.selection]
        return {"period": np.array([period_finder.find_next_period(i, bounds) for i in columns])}


class Periodic(Stationary, _PeriodicTerm):
    """exp(−2 Σ sin²(π (a − b) / period) / lengthscale²): exactly periodic functions.

    This is an RBF kernel on each column mapped to a circle, so it is valid in any dimension.
    `lengthscale` is in radians. `period` is in the column's units; if unset, it starts at the
    data's dominant period.
    """

    learnable = ("lengthscale", "period", "variance")
    per_column = ("lengthscale", "period")

    get_formula = RBF.get_formula

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axes is not None:
            raise ValueError("Periodic: axes must be None, because each column has its own period")

    def relevance_to(self, std: Array) -> Any:
        return std * 2 * math.pi / (self.period * self.lengthscale)

    def add_coordinates(
        self, builder: PlanBuilder, sources: Array, parameters: dict[str, Coefficient]
    ) -> Array:
        return _add_sinusoids(
            builder, sources, parameters["period"], parameters["lengthscale"].raise_to(-1)
        )

    def typical(self, scales: Scales) -> dict[str, Typical]:
        std = scales.std[self.selection]
        return {
            "lengthscale": Typical(np.full(len(std), math.sqrt(len(std))), 1e-3, 1e3, 2.5),
            "period": Typical(std * scales.lengthscale_multiplier),
            "variance": Typical(scales.variance),
        }

    def waves(self, tolerance: float) -> StateSpaceForm:
        """exp(x (cos θ − 1)) = Σ exp(−x) I_j(x) cos jθ over integers j, with x = lengthscale⁻²."""
        lengthscale, orders = np.ravel(self.lengthscale)[0], np.arange(MAX_COMPONENTS + 1)
        previous_bessel, bessel, next_bessel = (
            special.ive(orders + shift, lengthscale**-2) for shift in (-1, 0, 1)
        )
        multiplicity = np.where(orders > 0, 2.0, 1.0)
        count = 1 + int(np.sum(1 - np.cumsum(multiplicity * bessel) > tolerance))
        check_component_count(count)
        grad_weights = (
            multiplicity * ((previous_bessel + next_bessel) / 2 - bessel) * -2 / lengthscale**3
        )
        period = np.ravel(self.period)[0]
        return build_cosine_form(
            (multiplicity * bessel)[:count],
            grad_weights[:count],
            period,
            orders[:count],
            self.variance,
        )


class Oscillator(_PeriodicTerm):
    """exp(−|a − b| / lengthscale) cos(2π (a − b) / period): quasi-periodic functions.

    Phase and amplitude decorrelate over `lengthscale`, in the column's units. With several
    columns, the distance is Euclidean, and the cosine is the mean of the per-column cosines.
    """

    learnable = ("lengthscale", "period", "variance")
    per_column = ("lengthscale", "period")
    lengthscale: Any = None

    def _to_product(self) -> Kernel:
        """Return an equal product, with parameters (lengthscale, 1, falloff, period, variance)."""
        envelope = Matern(nu=0.5, variance=1.0, columns=self.columns)
        harmonic = Harmonics(count=1, falloff=1.0, columns=self.columns)
        envelope = envelope.replace(lengthscale=self.lengthscale)
        harmonic = harmonic.replace(period=self.period, variance=self.variance)
        return Product([envelope, harmonic])

    def _drop_constant_parameters(self, derivatives: Array, offset: int) -> Array:
        """Drop the derivatives in the equivalent product's two constant parameters."""
        index = offset + np.size(self.lengthscale)
        return derivatives[..., np.delete(np.arange(derivatives.shape[-1]), [index, index + 1])]

    def relevance_to(self, std: Array) -> Any:
        return std * (2 * math.pi / self.period + 1 / self.lengthscale)

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        sources, parameters = inputs[self.selection], self.declare_parameters(builder)
        envelope = Matern().add_distance(
            builder, sources, parameters, profile=formulas.apply_matern12
        )
        sinusoids = _add_sinusoids(builder, sources, parameters["period"], ONE)
        amplitude = parameters["variance"].multiply_scale(1 / len(sources))
        cosine = builder.add_factor(formulas.multiply_features, sinusoids, amplitude=amplitude)
        return multiply_expressions([envelope, cosine])

    def waves(self, tolerance: float) -> StateSpaceForm:
        form = self._to_product().waves(tolerance)
        arrays = (
            self._drop_constant_parameters(array, 1)
            for array in (form.polynomial, form.rate, form.frequency)
        )
        return StateSpaceForm.of(*arrays)

    def typical(self, scales: Scales) -> dict[str, Typical]:
        std = scales.std[self.selection]
        return {
            "lengthscale": Typical(
                std * math.sqrt(len(std)) * scales.lengthscale_multiplier, 1e-6, 1e4, 2.5
            ),
            "period": Typical(std * scales.lengthscale_multiplier),
            "variance": Typical(scales.variance),
        }


class Harmonics(_PeriodicTerm):
    """Σ weight_j cos(2π j (a − b) / period) for j = 1 … count: zero-mean seasonality.

    Weights decay as j^−falloff and sum to 1, so a non-smooth pattern needs far fewer terms than
    `Periodic` does. With several columns it is the mean of the per-column kernels.
    """

    learnable = ("falloff", "period", "variance")
    per_column = ("period",)
    _: KW_ONLY
    count: int = 6
    falloff: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count)
        check_component_count(self.count)

    def relevance_to(self, std: Array) -> Any:
        return std * 2 * math.pi / self.period

    def rank(self, n_columns: int) -> float:
        return 2 * self.count * n_columns

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        sources, parameters = inputs[self.selection], self.declare_parameters(builder)
        compute_weights = partial(_compute_harmonic_weights, self.count)
        weights = builder.derive_values(compute_weights, parameters["falloff"], self.count)
        order, column = np.divmod(np.arange(self.count * len(sources)), len(sources))
        period = parameters["period"].select_entries(column)
        amplitudes = weights.select_entries(order).raise_to(0.5)
        sinusoids = _add_sinusoids(builder, sources[column], period, amplitudes, order + 1)
        amplitude = parameters["variance"].multiply_scale(1 / len(sources))
        return builder.add_factor(formulas.multiply_features, sinusoids, amplitude=amplitude)

    def waves(self, tolerance: float) -> StateSpaceForm:
        weights, grad_weights = _compute_harmonic_weights(self.count, self.falloff)
        orders = np.arange(1.0, self.count + 1)
        return build_cosine_form(
            weights, grad_weights[:, 0], np.ravel(self.period)[0], orders, self.variance
        )

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {
            "falloff": Typical(2.0, 0.01, 10, 1.5),
            "period": Typical(scales.std[self.selection] * scales.lengthscale_multiplier),
            "variance": Typical(scales.variance),
        }
