"""One GP for a series, with the user's own kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from covary.auto.config import FitConfig
from covary.auto.fit import fit_gp
from covary.auto.plan import has_small_state_space
from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.core.dataset import Dataset, ProgressCallback, ignore_progress
from covary.distributions import Distribution, LogNormal, Predictive
from covary.forecast.points import Points
from covary.inference import StateSpace
from covary.inference.state_space.posterior import StateSpacePosterior
from covary.kernels import Kernel, Sum
from covary.likelihoods import Gaussian
from covary.model.fitted import FittedGP
from covary.training.context import FitContext


@dataclass(frozen=True)
class SingleGP:
    """`owners` names the component of each part of the kernel's sum."""

    owners: Sequence[str]
    log: bool
    fitted: FittedGP

    @classmethod
    def of(
        cls, kernel: Kernel, log: bool, points: Points, y: Array, progress: ProgressCallback
    ) -> SingleGP:
        parts = kernel.parts if isinstance(kernel, Sum) else [kernel]
        names = [f"{i + 1}: {type(part).__name__}" for i, part in enumerate(parts)]
        learned = _fitted(Sum(list(parts)), Gaussian(), points, np.log(y) if log else y, progress)
        return cls(names, log, learned)

    def kernels(self) -> tuple[dict[str, Kernel], float]:
        kernel, noise = self.fitted.kernel, self.fitted.likelihood
        assert isinstance(kernel, Sum) and isinstance(noise, Gaussian)
        parts: dict[str, Kernel] = {}
        for name, part in zip(self.owners, kernel.parts, strict=True):
            parts[name] = parts[name] + part if name in parts else part
        return parts, noise.noise_std

    @property
    def seasons(self) -> dict[str, float]:
        terms = (
            (name, term) for name, part in self.kernels()[0].items() for term in part.get_terms()
        )
        return {name: float(np.ravel(t.period)[0]) for name, t in terms if hasattr(t, "period")}

    def _on_scale(self, modelled: Predictive) -> Distribution:
        return LogNormal(modelled) if self.log else modelled

    def distribution(self, points: Points) -> Distribution:
        return self._on_scale(_predictive(self.fitted, points.x))

    def rolling(self, points: Points, y: Array, stretches: Sequence[slice]) -> Distribution:
        """Forecast each stretch of a longer series from the rows before it, learning nothing."""
        kernel, noise, y = self.fitted.kernel, self.fitted.likelihood, np.log(y) if self.log else y
        assert isinstance(noise, Gaussian)
        parts = [
            _predictive(
                _fitted(kernel, noise, points[: own.start], y[: own.start], None), points.x[own]
            )
            for own in stretches
        ]
        mean, std = np.hstack([(own.mean, own.std()) for own in parts])
        return self._on_scale(Predictive.from_normal(mean, std**2))

    def draws(self, points: Points, count: int, rng: np.random.Generator) -> Array:
        deviations = self.fitted.sample_deviations(points.x[:, None], count, rng)
        drawn = _predictive(self.fitted, points.x).transform_draws(deviations, False, rng)
        return np.exp(drawn) if self.log else drawn

    def components(self, points: Points, names: Sequence[str]) -> Iterator[tuple[str, Predictive]]:
        """Yield each component, or if `log` its logarithm. The first has the constant mean."""
        fitted, posterior, x = self.fitted, self.fitted.posterior, points.x[:, None]
        if not isinstance(posterior, StateSpacePosterior):
            raise ValueError("components need a kernel that StateSpace takes; use Matern for RBF")
        for name in names:
            parts = [i for i, owner in enumerate(self.owners) if owner == name]
            mean, variance = posterior.predict_parts(x, parts)
            mean = fitted.target_scale * mean + (
                fitted.gp.evaluate_mean(x)[:, 0] if 0 in parts else 0
            )
            yield name, Predictive.from_normal(mean, fitted.target_scale**2 * variance)


def _fitted(
    kernel: Kernel, noise: Gaussian, points: Points, y: Array, progress: ProgressCallback | None
) -> FittedGP:
    """Parameters are learned if there is a `progress` to report to."""
    kernel = kernel.bind_columns(1)
    method = StateSpace() if has_small_state_space(kernel, Thresholds()) else "auto"
    config = FitConfig(kernel, method, noise, "constant", progress is not None, is_literal=True)
    context = FitContext(np.random.default_rng(0), progress or ignore_progress)
    return fit_gp(config, Dataset(points.x[:, None], y[:, None]), context)


def _predictive(fitted: FittedGP, x: Array) -> Predictive:
    found = fitted.predict_distribution(x[:, None]) if len(x) else Predictive.from_normal(x, 0.0)
    assert isinstance(found, Predictive)
    return found
