"""Non-stationary kernels defined by a variogram."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from covary.compute import Array, formulas
from covary.compute.formulas import Formula
from covary.compute.plan.builder import (
    ONE,
    Expression,
    PlanBuilder,
)
from covary.core.parameters import Scales, Typical
from covary.kernels.base import Term
from covary.kernels.periodogram import PeriodFinder
from covary.kernels.state_space_form import StateSpaceForm


class _VariogramTerm(Term):
    """variance · (g(|a|) + g(|b|) − g(|a − b|)) / 2, measured from `origin`, for a variogram g."""

    variogram: ClassVar[Formula]
    _: KW_ONLY
    origin: Any = None

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.origin is not None:
            return {}
        low, span = X[:, self.selection].min(axis=0), np.ptp(X[:, self.selection], axis=0)
        return {"origin": low - np.where(span > 0, span, 1.0)}

    @property
    def _origin(self) -> Any:
        return 0.0 if self.origin is None else self.origin

    def lower_to_plan(self, builder: PlanBuilder, inputs: Array) -> Expression:
        sources, parameters = inputs[self.selection], self.declare_parameters(builder)
        half_variance = parameters["variance"].multiply_scale(0.5)
        shape = parameters.get("lengthscale", ONE)
        squared_radius = builder.add_slots(1)
        builder.add_map(
            formulas.map_square, sources, constants=[self._origin], targets=squared_radius
        )
        from_origin = builder.add_map(self.variogram, squared_radius, shape)
        offsets = builder.add_map(formulas.map_affine, sources, centre=True)
        return [
            *builder.add_factor(formulas.add_features, from_origin, amplitude=half_variance),
            *builder.add_factor(
                formulas.compute_squared_difference,
                offsets,
                self.variogram,
                amplitude=half_variance.multiply_scale(-1),
                shape=shape,
            ),
        ]


class RandomWalk(_VariogramTerm):
    """variance · (|a| + |b| − |a − b|) / 2, measured from `origin`: Brownian motion.

    It is not mean-reverting, so prediction intervals keep widening. `variance` is per unit of
    input. The function is zero at `origin`, by default min(x) − (max(x) − min(x)).
    """

    learnable = ("variance",)
    variogram = staticmethod(formulas.apply_walk_variogram)

    def waves(self, tolerance: float) -> StateSpaceForm:
        origin = np.ravel(self._origin)[0]
        after = (np.ones_like, lambda s: np.maximum(s - origin, 0))
        before = (lambda t: np.maximum(origin - t, 0), np.ones_like)
        return StateSpaceForm.of([[[self.variance, 1]]] * 2, envelopes=[(after,), (before,)])

    def typical(self, scales: Scales) -> dict[str, Typical]:
        input_scale = float(np.linalg.norm(scales.std[self.selection]))
        return {"variance": Typical(scales.variance / input_scale, 1e-8, 1e8)}


class DampedTrend(_VariogramTerm):
    """An integrated Ornstein-Uhlenbeck process, whose derivative decays over `lengthscale`.

    Its forecast extrapolates the last trend, and converges to a constant. `variance` is that of
    the derivative. The function is zero at `origin`, as a `RandomWalk` is.
    """

    learnable = ("lengthscale", "variance")
    lengthscale: Any = None
    variogram = staticmethod(formulas.apply_damped_variogram)

    def typical(self, scales: Scales) -> dict[str, Typical]:
        input_scale = float(np.linalg.norm(scales.std[self.selection]))
        return {
            "lengthscale": Typical(input_scale * scales.lengthscale_multiplier, 1e-4, 1e3, 2.5),
            "variance": Typical(scales.variance / input_scale**2, 1e-8, 1e8),
        }
