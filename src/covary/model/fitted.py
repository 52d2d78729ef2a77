"""A fitted GP that predicts in the target's original units."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from covary.calibration import Calibration
from covary.calibration.additive import stack_predictors
from covary.calibration.conformal import rescale_probabilities, scale_odds
from covary.calibration.distribution import TargetDistribution
from covary.calibration.extrapolation import compute_unbounded_probability
from covary.calibration.label_link import expand_classes
from covary.calibration.point_masses import expose_rates
from covary.calibration.variance import NEAR_FRACTION, NoiseVarianceModel, compute_variance_ratio
from covary.compute import Array
from covary.compute.factor import transform_white_noise
from covary.compute.neighbours import subsample_rows
from covary.compute.threads import map_parallel, split_rows
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.core.target_transform import IDENTITY, TargetTransform
from covary.distributions import Predictive
from covary.gp import GP
from covary.inference.inducing import InducingPosterior
from covary.inference.mixture import Mixture
from covary.inference.posterior import LowRankPosterior, Moments, Posterior
from covary.inference.propagation import PropagatedPosterior
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.kernels import Kernel
from covary.kernels.random_features import Functions
from covary.kernels.warped import Asinh, Warped
from covary.likelihoods import Additive, Binomial, Likelihood, RegressionLikelihood
from covary.likelihoods.counts import CountLikelihood
from covary.likelihoods.labels import ClassificationLikelihood
from covary.means import LinearMean
from covary.model.monotone import MonotoneMean
from covary.model.snapping import Snapper
from covary.model.successes import Successes
from covary.training.regions import find_regions, update_posterior
from covary.training.result import FitResult

type NumericDistribution = Predictive | TargetDistribution | Successes

_IMPUTED_BLOCK_ROWS, _CALIBRATED_BLOCK_ROWS = 2000, 16_384


class Latent(NamedTuple):
    """The latent mean and variance, with shape (n_rows, n_functions), before scaling by `factor`.

    `factor` multiplies both the latent and the noise variance. `nearness` is 1 near the training
    inputs and 0 far from them. `offsets` are added to a `LabelLink`'s class scores, or are the
    probabilities of `PointMasses`. `drift` is that of `TrainingPeriod`.
    """

    mean: Array
    variance: Array
    factor: Array
    nearness: Array
    offsets: Array
    drift: Array


@dataclass(frozen=True)
class FittedGP:
    """A `FitResult`, with the calibration that was fitted on held-out rows.

    NaN inputs are missing values. Predictions are then averaged over the rows of `imputed`, which
    hold representative input values, and their variance is added to the posterior variance.

    Attributes
    ----------
    notes : messages that record automatic choices and numerical repairs.
    log_jacobian : the term that converts a log density from standardized to original targets.
    unit_weight : if merged copies were rescaled, the weight that counts as one observation.
    row_indices : if duplicate rows were merged, each original row's index in the merged data.
    updated_transform : the GP's transform, with any warp, and without bounds that new rows violate.
    noise_model : the heteroscedastic noise model with which the posterior was conditioned.
    monotone : a constrained mean, on which predictive distributions are then centred.
    """

    result: FitResult
    n_rows: int
    scales: Scales
    notes: list[str]
    log_jacobian: float = 0.0
    unit_weight: float | None = None
    row_indices: Array | None = None
    imputed: Array | None = None
    updated_transform: TargetTransform | None = None
    noise_model: NoiseVarianceModel | None = None
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    monotone: MonotoneMean | None = None

    @cached_property
    def transform(self) -> TargetTransform | None:
        return self.updated_transform or self.gp.transform

    @cached_property
    def snapper(self) -> Snapper | None:
        data = self.posterior.data if self.result.keeps_rows else None
        return Snapper(self.gp.kernel, data.X) if data else None

    @property
    def posterior(self) -> Posterior:
        return self.result.posterior

    @cached_property
    def gp(self) -> GP:
        return self.posterior.gp

    @property
    def target_scale(self) -> float:
        return self.gp.target_scale

    def add_rows(self, data: Dataset) -> FittedGP:
        """Condition on `data`, which is in original units and may be a stream."""
        data = data.map_rows(partial(Dataset.divide_weights, unit_weight=self.unit_weight))
        row_indices = self.row_indices
        rows = data.map_rows(self.gp.standardize_data)
        posterior = update_posterior(
            self.posterior, self.noise_model.set_precisions(rows) if self.noise_model else rows
        )
        log_jacobian = self.log_jacobian
        if find_regions(posterior) is find_regions(self.posterior):
            log_jacobian += self.gp.log_jacobian(data)
        else:  # The evidence is that of a new sample.
            assert posterior.data is not None and self.posterior.data is not None
            log_jacobian *= len(posterior.data) / len(self.posterior.data)
            row_indices = None
        transform = self.transform
        if transform and not self.calibration.masses:  # A point mass needs its bound.
            transform = transform.drop_violated_bounds(data.y)
        period = self.calibration.period and self.calibration.period.extend_to(data.X)
        if row_indices is not None and posterior.data:
            row_indices = np.append(row_indices, len(posterior.data) + np.arange(-len(data), 0))
        return dataclasses.replace(
            self,
            result=dataclasses.replace(self.result, posterior=posterior),
            n_rows=self.n_rows + len(data),
            log_jacobian=log_jacobian,
            row_indices=row_indices,
            updated_transform=transform,
            calibration=dataclasses.replace(self.calibration, period=period),
        )

    @cached_property
    def kernel(self) -> Kernel:
        return self.gp.to_target_scale(1.0).kernel

    @cached_property
    def likelihood(self) -> Likelihood:
        return self.gp.likelihood.scale_target(self.target_scale)

    @property
    def log_evidence(self) -> float:
        return self.posterior.log_evidence + self.log_jacobian

    @property
    def history(self) -> Array:
        return self.result.history + self.log_jacobian

    def compute_mean_coefficients(self) -> tuple[Array, Array] | None:
        """Return the intercept and any slopes, and their standard errors, per latent function."""
        beta, basis, prior_mean = self.posterior.coefficients, self.gp.basis, self.gp.mean
        if not (beta and basis and isinstance(prior_mean, LinearMean)):
            return None
        expansion = self.target_scale * basis.coefficient_matrix
        values = expansion @ beta.mean.T
        std = np.linalg.norm(expansion @ beta.covariance_factor, axis=2).T
        values[:1] += prior_mean(np.zeros((1, len(self.scales.std))))
        if prior_mean.slopes is not None:
            values[1:] += prior_mean.slopes
        return values, np.broadcast_to(std, values.shape)

    def predict(self, X: Array) -> Array:
        """Return the latent mean, with shape (n_rows, n_functions)."""
        if self.monotone or math.isnan(X.sum()):
            return self.predict_latent(X).mean
        return self._to_target_units(X, self.posterior.mean(X))

    def _to_target_units(self, X: Array, posterior_mean: Array) -> Array:
        mean = self.gp.evaluate_mean(X) + self.target_scale * posterior_mean
        if (shift := self.calibration.mean_shift) is not None:
            mean += np.interp(posterior_mean, shift[0], shift[1])
        return mean

    @cached_property
    def members(self) -> list[FittedGP]:
        """One `FittedGP` for each member of a `Mixture`, or for the single posterior."""
        posterior = self.posterior
        members = posterior.members if isinstance(posterior, Mixture) else [posterior]
        results = (dataclasses.replace(self.result, posterior=member) for member in members)
        return [dataclasses.replace(self, result=result) for result in results]

    @property
    def inducing_points(self) -> Array | None:
        return self.posterior.Z if isinstance(self.posterior, InducingPosterior) else None

    @property
    def is_direct(self) -> bool:
        """Whether the predictive mean equals the latent mean, and so needs no variance."""
        return isinstance(self.gp.likelihood, Additive) and not (
            self.transform or self.calibration.link or self.calibration.conformal or self.monotone
        )

    def compute_noise_factor(self, X: Array) -> Array:
        """Return the (n_rows,) noise variance multiplier from `noise_model`, or ones."""
        return self.noise_model(X) if self.noise_model else np.ones(len(X))

    def compute_reference_variance(self, X: Array) -> Array:
        """Return the capped prior variance, against which nearness measures the posterior's."""
        return np.asarray(
            np.minimum(self.posterior.compute_prior_variance(X), self._max_prior_variance)
        )

    @cached_property
    def _max_prior_variance(self) -> float:
        """A cap for the default kernel's unbounded prior variance: its maximum over the data."""
        data, X = self.posterior.data, self.inducing_points
        X = data.X if X is None and data else X
        if X is not None and any(isinstance(t, Asinh | Warped) for t in self.gp.kernel.get_terms()):
            return float(self.posterior.compute_prior_variance(subsample_rows(X)).max())
        return math.inf

    @cached_property
    def _min_prior_variance(self) -> float:
        """A lower bound on `posterior.compute_prior_variance`."""
        posterior = self.posterior
        if isinstance(posterior, Mixture):
            return min(member.kernel.compute_min_variance() for member in posterior.members)
        if isinstance(posterior, LowRankPosterior | VecchiaPosterior | PropagatedPosterior):
            return posterior.kernel.compute_min_variance()
        return 0.0

    def compute_nearness(self, X: Array, moments: Moments) -> Array:
        near_ratio = self.calibration.near_ratio
        if moments.variance.max() < near_ratio * self._min_prior_variance:
            return np.ones(len(X))
        ratio = compute_variance_ratio(moments, self.compute_reference_variance(X))
        return np.asarray(np.minimum(np.maximum(1 + (near_ratio - ratio) / NEAR_FRACTION, 0), 1))

    def calibrate_moments(self, X: Array, moments: Moments) -> Latent:
        if len(X) <= _CALIBRATED_BLOCK_ROWS:
            return self._calibrate_block(X, moments)
        blocks = map_parallel(
            lambda rows: self._calibrate_block(X[rows], Moments(*(m[rows] for m in moments))),
            split_rows(len(X), _CALIBRATED_BLOCK_ROWS),
        )
        return Latent(*map(np.concatenate, zip(*blocks, strict=True)))

    def _calibrate_block(self, X: Array, moments: Moments) -> Latent:
        gp, factor, calibration = self.gp, self.compute_noise_factor(X), self.calibration
        needs_nearness = calibration.needs_nearness
        nearness = self.compute_nearness(X, moments) if needs_nearness else np.ones(len(X))
        zeros = np.zeros(len(X))
        offsets = calibration.link.compute_offsets(X) if calibration.link else zeros[:, None]
        mean = self._to_target_units(X, moments.mean)
        variance = gp.target_scale**2 * moments.variance
        if self.noise_model:
            variance /= factor[:, None]
        if calibration.variance:
            noise = gp.normal_noise.noise_std**2 * factor
            predictors = stack_predictors(X.take(calibration.variance.columns, 1), moments, noise)
            factor = factor * calibration.variance.compute_factor(predictors, nearness)
            if masses := calibration.masses:
                offsets = masses.compute_probabilities(predictors)
                mean += gp.target_scale * masses.compute_location(predictors)[:, None]
        period = calibration.period
        drift = period.compute_drift(X) if period else zeros
        return Latent(mean, variance, factor, nearness, offsets, drift)

    def _impute_rows(self, X: Array) -> Array:
        """Return X with missing values imputed, with shape (n_imputations, n_rows, n_columns)."""
        assert self.imputed is not None
        return np.where(np.isnan(X), self.imputed[:, None], X)

    def predict_latent(self, X: Array) -> Latent:
        f = self._predict_unconstrained(X)
        if self.monotone is None:
            return f

        def compute_mean(shift: Array) -> Array:
            return self.without_corrections.compute_response(
                f._replace(mean=f.mean + shift[:, None])
            )[:, -1]

        shift = self.monotone.find_shift(self._predict_monotone(X), compute_mean, self.target_scale)
        return f._replace(mean=f.mean + shift[:, None])

    @cached_property
    def without_corrections(self) -> FittedGP:
        """This model with no class weights, and no calibration from unseen rows."""
        return self.replace_calibration(conformal=None, rescaling=None, class_weights=None)

    def replace_calibration(self, **changes: Any) -> FittedGP:
        return dataclasses.replace(
            self, calibration=dataclasses.replace(self.calibration, **changes)
        )

    def _predict_monotone(self, X: Array) -> Array:
        assert self.monotone is not None
        mean = self.monotone(self.fill_missing(X))
        missing_rows = np.flatnonzero(np.isnan(X).any(axis=1))
        for block in split_rows(len(missing_rows), _IMPUTED_BLOCK_ROWS):
            imputations = self._impute_rows(X[rows := missing_rows[block]])
            mean[rows] = (
                self.monotone(np.concatenate(imputations)).reshape(-1, len(rows)).mean(axis=0)
            )
        return mean

    @property
    def keeps_rows(self) -> bool:
        remainder = self.monotone and self.monotone.remainder
        return self.result.keeps_rows or (isinstance(remainder, FittedGP) and remainder.keeps_rows)

    @property
    def has_classes(self) -> bool:
        return bool(self.calibration.link) or not isinstance(self.likelihood, RegressionLikelihood)

    def compute_response(self, f: Latent) -> Array:
        """Return (n_rows, n_classes) probabilities, or for regression the (n_rows, 1) mean."""
        if self.has_classes:
            return self.compute_probabilities(f)
        return self.build_distribution(f).mean[:, None]

    def predict_response(self, X: Array) -> Array:
        """Return `compute_response` at X, with no variances where it needs none."""
        if self.monotone:
            mean = self._predict_monotone(X)[:, None]
            return self._correct_probabilities(expand_classes(mean)) if self.has_classes else mean
        return self.predict(X) if self.is_direct else self.compute_response(self.predict_latent(X))

    def _predict_unconstrained(self, X: Array) -> Latent:
        if not math.isnan(X.sum()):
            return self.calibrate_moments(X, self.posterior.predict_moments(X))
        missing_rows = np.flatnonzero(np.isnan(X).any(axis=1))
        fields = [np.array(field) for field in self._predict_unconstrained(self.fill_missing(X))]
        fields[1] = np.broadcast_to(fields[1], fields[0].shape).copy()
        for block in split_rows(len(missing_rows), _IMPUTED_BLOCK_ROWS):
            imputations = self._impute_rows(X[rows := missing_rows[block]])
            mean, variance, factor, nearness, offsets, drift = (
                field.reshape(len(imputations), len(rows), -1)
                for field in self._predict_unconstrained(imputations.reshape(-1, X.shape[1]))
            )
            mean_factor = factor.mean(axis=0)
            averaged = (
                mean.mean(axis=0),
                (mean.var(axis=0) + (factor * variance).mean(axis=0)) / mean_factor,
                mean_factor[:, 0],
                nearness.mean(axis=0)[:, 0],
                offsets.mean(axis=0),
                drift.mean(axis=0)[:, 0],
            )
            for field, values in zip(fields, averaged, strict=True):
                field[rows] = values
        return Latent(*fields)

    def build_transformed_predictive(self, f: Latent) -> Predictive:
        """Return the predictive distribution of the transformed target, per unit of exposure."""
        assert isinstance(self.likelihood, RegressionLikelihood)
        predictive = Predictive(self.likelihood, f.mean[:, 0], f.variance[:, 0], np.sqrt(f.factor))
        if self._max_log_rate is None:
            return predictive
        return predictive.linearize_above(self._max_log_rate)

    @cached_property
    def _max_log_rate(self) -> float | None:
        """The maximum training log rate, above which the exponential link is linearized.

        The default kernel's large variances would otherwise give extreme mean counts.
        """
        posterior, mean = self.posterior, self.gp.mean
        is_constant_mean = isinstance(mean, LinearMean) and mean.slopes is None
        if not (isinstance(posterior, PropagatedPosterior) and is_constant_mean):
            return None
        if not isinstance(self.likelihood, CountLikelihood):
            return None
        rows = posterior.data
        exposure = 1.0 if rows.exposure is None else rows.exposure[:, None]
        return float(np.max(np.log1p(rows.y) - np.log(exposure)))

    def build_distribution(self, f: Latent, exposure: Array | None = None) -> NumericDistribution:
        """Return the distribution of a numeric target."""
        if isinstance(self.likelihood, Binomial):
            trials = np.ones(len(f.mean)) if exposure is None else exposure
            return Successes(f.mean[:, 0], np.sqrt(f.variance[:, 0]), trials)
        per_unit = self.build_transformed_predictive(f)
        transform, calibration = self.transform, self.calibration
        masses, conformal = f.offsets if calibration.masses else None, calibration.conformal
        if calibration.masses and conformal:
            masses = scale_odds(f.offsets, conformal.odds, calibration.masses.has_exposure)
        if masses is not None and calibration.masses and calibration.masses.has_exposure:
            units = np.ones(len(f.mean)) if exposure is None else exposure
            masses, multiplier = expose_rates(masses, units)
            inner = per_unit.scale_values(multiplier)
        elif exposure is not None and (
            calibration.masses or (transform and not transform.is_scale_free)
        ):
            raise ValueError(
                "exposure is not supported by a model with a target transform; refit with an "
                "exposure, or with transform='none'"
            )
        else:
            inner = per_unit if exposure is None else per_unit.apply_exposure(exposure)
        shape, nearness = calibration.shape, f.nearness
        if conformal:
            inner, shape, nearness = conformal.shift_mean(inner), conformal.shape, 0 * nearness + 1
        if not (shape or transform):
            return inner
        return TargetDistribution(
            inner,
            transform or IDENTITY,
            shape.select_curves(per_unit.f_mean, nearness, f.drift) if shape else None,
            masses,
            compute_unbounded_probability(per_unit, transform, calibration.mean_range)
            if transform
            else None,
        )

    def predict_distribution(self, X: Array, exposure: Array | None = None) -> NumericDistribution:
        return self.build_distribution(self.predict_latent(X), exposure)

    def leave_one_out(self) -> tuple[Array, Array]:
        """Return the leave-one-out mean and standard deviation of each training target."""
        data = self.posterior.data
        if data and len(data if self.row_indices is None else self.row_indices) < self.n_rows:
            raise ValueError(
                "leave-one-out predictions need the training rows in their order, and this model "
                "was fitted to a stream; fit it to one table"
            )
        rows, moments = self.posterior.leave_one_out(slice(None))
        target = self.build_distribution(self.calibrate_moments(rows.X, moments), rows.exposure)
        variance = target.std() ** 2
        if rows.known_variance is not None:
            # Undo the division by exposure, precision and target_scale².
            factors = [factor for factor in (rows.exposure, rows.precision) if factor is not None]
            variance += math.prod(factors, start=rows.known_variance * self.target_scale**2)
        index = slice(None) if self.row_indices is None else self.row_indices
        return target.mean[index], np.sqrt(variance)[index]

    def compute_probabilities(self, f: Latent) -> Array:
        """Return class probabilities, with shape (n_rows, n_classes)."""
        return self._correct_probabilities(self._compute_unweighted_probabilities(f))

    def _correct_probabilities(self, probabilities: Array) -> Array:
        if (rescaling := self.calibration.rescaling) is not None:
            probabilities = rescale_probabilities(probabilities, rescaling)
        if (class_weights := self.calibration.class_weights) is not None:
            probabilities = probabilities * class_weights
            probabilities /= probabilities.sum(axis=1, keepdims=True)
        return probabilities

    def _compute_unweighted_probabilities(self, f: Latent) -> Array:
        if isinstance(self.likelihood, ClassificationLikelihood):
            return self.likelihood.compute_probabilities(f.mean, f.variance)
        assert self.calibration.link is not None
        noise = (self.target_scale * self.gp.gaussian.noise_std) ** 2
        return self.calibration.link.compute_probabilities(
            f.mean, f.variance + noise, f.nearness[:, None], f.offsets
        )

    def fill_missing(self, X: Array) -> Array:
        if not math.isnan(X.sum()):
            return X
        return np.where(np.isnan(X), self._impute_rows(np.full_like(X[:1], np.nan))[0], X)

    def predict_covariance(self, X: Array) -> Array:
        """Return the (n_rows, n_rows) latent covariance, before scaling by `Latent.factor`."""
        missing_rows = np.flatnonzero(np.isnan(X).any(axis=1))
        covariance = self.posterior.predict_covariance(self.fill_missing(X))
        covariance *= self.target_scale**2
        if self.noise_model:
            noise_scale = np.sqrt(self.noise_model(self.fill_missing(X)))
            covariance /= np.outer(noise_scale, noise_scale)
        if len(missing_rows):  # Treat rows with missing inputs as independent of all other rows.
            covariance[missing_rows], covariance[:, missing_rows] = 0.0, 0.0
            variance = self.predict_latent(X[missing_rows]).variance[:, 0]
            covariance[missing_rows, missing_rows] = variance
        return covariance

    def sample_deviations(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return (count, n_rows) zero-mean joint samples, before scaling by `Latent.factor`."""
        if math.isnan(X.sum()):
            covariance = self.predict_covariance(X)
            return transform_white_noise(covariance, rng.standard_normal((len(X), count))).T
        deviations = self.target_scale * self.posterior.sample_deviations(X, count, rng)
        return np.asarray(deviations / np.sqrt(self.compute_noise_factor(X)))

    def sample_functions(self, count: int, rng: np.random.Generator) -> Functions:
        """Return a function from X to (n_rows, count) deviations, as in `sample_deviations`."""
        functions = self.posterior.sample_functions(count, rng)
        return lambda X: functions(self.fill_missing(X)) * self.compute_deviation_scale(X)[:, None]

    def compute_deviation_scale(self, X: Array) -> Array:
        """Return the multiplier from posterior deviations at `fill_missing(X)` to those at X."""
        filled = self.fill_missing(X)
        scale = self.target_scale / np.sqrt(self.compute_noise_factor(filled))
        if len(missing_rows := np.flatnonzero(np.isnan(X).any(axis=1))):
            marginal_variance = self.predict_latent(X[missing_rows]).variance[:, 0]
            filled_variance = self.predict_latent(filled[missing_rows]).variance[:, 0]
            scale[missing_rows] *= np.sqrt(marginal_variance / np.maximum(filled_variance, 1e-300))
        return np.asarray(scale)
