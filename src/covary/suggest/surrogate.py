"""The exact GP of one outcome, on features from 0 to 1 and results scaled to unit variance."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from covary.calibration.inflation import compute_inflation
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Scales, Typical
from covary.core.target_transform import TargetTransform
from covary.distributions import Distribution, Negated
from covary.gp import GP
from covary.inference.exact import Exact, ExactPosterior
from covary.kernels import Constant, Matern
from covary.likelihoods import Gaussian
from covary.means import LinearMean
from covary.model.fitted import FittedGP
from covary.training.context import FitContext
from covary.training.optimize import Candidate, optimize_parameters
from covary.training.result import FitResult

_RESULTS_BETWEEN_SEARCHES, _RESULTS_BETWEEN_STEPS = 1.5, 1.12  # As factors.
_LEARNING_ROWS, _LEAST_NOISE = 600, 1e-5
_LENGTH, _LENGTH_STD, _DEGREES = 0.28, 0.55, 3
# The common log lengthscale's prior std, for each variable: of many, most do not matter.
_COMMON_STD = 0.02
# On a result's variance, since runs are chosen where the model errs in their favour.
_OPTIMISM = 1.2
_NOISE, _NOISE_STD, _QUIET_START = 0.15, 2.0, 0.01
# The logarithm is taken of a result's excess over the best, plus this share of the median excess.
_SHIFT, _GAIN_OF_A_LOGARITHM, _FEWEST_RESULTS_TO_BEND = 1.0, 3.0, 6


class _Smooth(Matern):
    """The prior of its lengthscales is in `_build_objective`."""

    def typical(self, scales: Scales) -> dict[str, Typical]:
        reach = _LENGTH * math.sqrt(len(scales.std)) * scales.lengthscale_multiplier * scales.std
        return {
            "lengthscale": Typical(reach, 0.01, 300, math.inf),
            "variance": Typical(1.0, 0.01, 1e4, 1.5),
        }


class _Noise(Gaussian):
    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"noise_std": Typical(_NOISE, _LEAST_NOISE / _NOISE, 2 / _NOISE, _NOISE_STD)}


def _unit_scales(X: Array) -> Scales:
    return Scales(np.ones(X.shape[1]), np.ones(X.shape[1]), 1.0)


class Settings(NamedTuple):
    """Results are multiplied by `sign`. With `may_bend`, high ones may then be compressed."""

    noise_std: float | None = None
    sign: int = 1
    may_bend: bool = False


def _objective(gp: GP, data: Dataset) -> tuple[float, Array]:
    """The evidence, with a Student-t prior on each log lengthscale, about a common value.

    Its narrow middle keeps few results from being overfitted, and its tails let them show that a
    variable does not matter.
    """
    (value, gradient), d = Exact().objective(gp, data), data.X.shape[1]
    lengthscale = gp.kernel.get_terms()[0].get_params()["lengthscale"]
    logs = np.log(lengthscale / (_LENGTH * math.sqrt(d)))
    common, precision = float(np.sort(logs)[d // 2]), (_COMMON_STD * d) ** -2
    for _ in range(6):  # Reweighted means go to its best value, where its own slope is zero.
        weights = (_DEGREES + 1) / (_DEGREES * _LENGTH_STD**2 + (logs - common) ** 2)
        common = weights @ logs / (weights.sum() + precision)
    z, value = (logs - common) / _LENGTH_STD, value - precision * common**2 / 2
    gradient[:d] -= (_DEGREES + 1) * z / (_DEGREES + z**2) / (_LENGTH_STD * lengthscale)
    return value - (_DEGREES + 1) / 2 * float(np.log1p(z**2 / _DEGREES).sum()), gradient


def _template(y: Array, noise_std: float | None, *, bent: bool) -> GP:
    transform = None
    if bent:
        excess = float(np.median(y[y > y.min()]) - y.min())
        low, high = float(y.min()), float(y.max())
        transform = TargetTransform(0.0, low + excess, _SHIFT * excess - low, low, high)
        y = transform(y)
    centre = float(y.mean()) if len(y) else 0.0
    unit = (float(y.std()) if len(y) else 0.0) or abs(centre) or 1.0
    known = None if noise_std is None else max(noise_std / unit, _LEAST_NOISE)
    kernel = _Smooth() + Constant(variance=1.0, fixed=True)
    noise = _Noise(known, fixed=known is not None)
    return GP(
        kernel, noise, mean=LinearMean(np.array([centre])), target_scale=unit, transform=transform
    )


@dataclass(frozen=True)
class Surrogate:
    """`searched` and `moved` count the results when parameters last started afresh, and moved."""

    posterior: ExactPosterior
    learned: Candidate
    searched: int
    moved: int
    sign: int = 1

    @classmethod
    def fit(
        cls, data: Dataset, settings: Settings, earlier: Surrogate | None, rng: np.random.Generator
    ) -> Surrogate:
        data, context = replace(data, y=settings.sign * data.y), FitContext(rng)
        y, sample = data.y[:, 0], data.sample(_LEARNING_ROWS, rng)

        def start(*, bent: bool) -> Candidate:
            return Candidate.from_template(
                _template(y, settings.noise_std, bent=bent), _unit_scales(data.X)
            )

        def learned(first: Candidate, steps: int) -> Candidate:
            objective = partial(_objective, data=first.template.standardize_data(sample))
            return optimize_parameters(first, objective, context, 0.1, steps)

        def merit(own: Candidate) -> float:
            penalty = _GAIN_OF_A_LOGARITHM if own.template.transform else 0.0
            return own.value + own.template.log_jacobian(sample) - penalty

        searched, moved, candidates = earlier.searched if earlier else 0, len(y), []
        if len(y) > 2 and np.ptp(y) > 0:
            may_bend = settings.may_bend and data.known_variance is None and not settings.noise_std
            afresh = len(y) > _RESULTS_BETWEEN_SEARCHES * searched
            if earlier and searched:  # A few more results move the parameters only a little.
                last = earlier.learned
                warm = start(bent=may_bend and bool(last.template.transform))
                warm = replace(warm, optimized_theta=last.optimized_theta, curvature=last.curvature)
                if afresh or not earlier.moved < len(y) < _RESULTS_BETWEEN_STEPS * earlier.moved:
                    warm = learned(warm, 2 + data.X.shape[1] // 5)
                else:
                    moved = earlier.moved
                candidates.append(warm)
            if afresh:
                searched = len(y)
                candidates.append(learned(first := start(bent=False), 40))
                # Noise and detail are competing explanations.
                if (
                    settings.noise_std is None
                    and candidates[-1].gp.gaussian.noise_std > _QUIET_START
                ):
                    quiet = np.append(first.theta[:-1], math.log(_QUIET_START))
                    candidates.append(learned(replace(first, optimized_theta=quiet), 40))
                    candidates.sort(key=merit)
                if may_bend and len(y) >= _FEWEST_RESULTS_TO_BEND:
                    candidates.append(
                        learned(
                            replace(
                                start(bent=True), optimized_theta=candidates[-1].optimized_theta
                            ),
                            20,
                        )
                    )
        best = max(candidates, key=merit) if candidates else start(bent=False)
        gp = best.gp
        return cls(
            Exact().condition(gp, gp.standardize_data(data)), best, searched, moved, settings.sign
        )

    def scaled(self, values: Array | float) -> Array:
        """Return results as the posterior counts them."""
        gp, y = self.posterior.gp, self.sign * np.reshape(values, (-1, 1))
        return gp.standardize_data(Dataset(np.empty((len(y), 0)), y)).y[:, 0]

    def distribution(self, X: Array) -> Distribution:
        """Return that of a new result, widened as few results leave the parameters uncertain."""
        known = self.posterior
        fitted = FittedGP(
            FitResult.from_candidate(Exact(), known, self.learned, len(known.data)),
            len(known.data),
            _unit_scales(X),
            [],
        )
        f = fitted.predict_latent(X)
        found = fitted.build_distribution(
            f._replace(factor=f.factor * _OPTIMISM * compute_inflation(len(known.data), X.shape[1]))
        )
        return found if self.sign > 0 else Negated(found)

    @property
    def noise(self) -> float:
        return float(self.posterior.gp.gaussian.noise_std**2)

    @property
    def smooth(self) -> Matern:
        term = self.posterior.kernel.get_terms()[0]
        assert isinstance(term, Matern)
        return term

    def mean(self, X: Array) -> Array:
        return (
            self.posterior.mean(X)[:, 0]
            if len(X) and len(self.posterior.data)
            else np.zeros(len(X))
        )

    def fantasize(self, X: Array, noise: float) -> Surrogate:
        """Suppose that runs at X came out as predicted. The mean stays, and the variance falls."""
        if not len(X):
            return self
        old, least = self.posterior, max(noise, 1e-7 * self.smooth.variance)
        fantasies = Dataset(X, self.mean(X)[:, None], precision=np.full(len(X), self.noise / least))
        posterior = old.update(fantasies) if len(old.data) else Exact().condition(old.gp, fantasies)
        return replace(self, posterior=posterior)

    def draws(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return (rows, count) posterior functions at X."""
        if not len(self.posterior.data):
            return np.zeros((len(X), count))
        return np.asarray(self.mean(X)[:, None] + self.posterior.sample_functions(count, rng)(X))
