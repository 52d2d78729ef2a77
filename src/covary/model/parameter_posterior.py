"""A fitted GP's marginal likelihood and posterior, as functions of its parameters."""

import math
from functools import partial

import numpy as np
from scipy import sparse

from covary.compute import Array
from covary.compute.factor import NotPositiveDefiniteError
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace
from covary.core.transforms import Logit
from covary.inference.inducing import CollapsedBound, InducingPosterior
from covary.inference.propagation import PropagatedPosterior
from covary.inference.views import StackedView
from covary.model.fitted import FittedGP
from covary.training import mcmc, propagation
from covary.training.context import FitContext
from covary.training.optimize import Objective, compute_log_posterior

_SAMPLING_TOLERANCE = 1e-3  # In nats of the bound; negligible in an acceptance probability.


class ParameterPosterior:
    """Works in the target's original units: `theta` is the standardized GP's plus `_shift`."""

    def __init__(self, fitted: FittedGP) -> None:
        self._fitted, gp = fitted, fitted.gp
        template = fitted.result.template
        self._space = ParameterSpace(
            gp.replace(kernel=template.kernel, likelihood=template.likelihood), fitted.scales
        )
        self.theta = self._space.extract_theta(gp.to_target_scale(1.0))
        self._shift = self.theta - self._space.extract_theta(gp)

    @property
    def keys(self) -> list[str]:
        """Each free parameter's name, prefixed by its term's index if the kernel has several."""
        *terms, likelihood = self._space.parameters
        prefixes = [f"terms[{i}]." if len(terms) > 1 else "" for i in range(len(terms))]
        kernel_names = {p.name for p in terms[0]} if len(terms) == 1 else set()
        kernel_keys = [
            prefix + p.name
            for prefix, parameters in zip(prefixes, terms, strict=True)
            for p in parameters
            if p.is_free
        ]
        likelihood_keys = [
            f"likelihood.{p.name}" if p.name in kernel_names else p.name
            for p in likelihood
            if p.is_free
        ]
        return kernel_keys + likelihood_keys

    @property
    def names(self) -> list[str]:
        """A name for each entry of theta."""
        return [
            f"{key}[{i}]" if parameter.start.ndim else key
            for key, (parameter, _) in zip(self.keys, self._space.free_slices, strict=True)
            for i in range(parameter.start.size)
        ]

    def _get_data(self) -> Dataset:
        if (data := self._fitted.posterior.data) is None:
            raise ValueError(
                "evaluating the marginal likelihood needs the training rows, which Sparse and SVGP "
                "keep only after an in-memory fit, not after loading or updating; refit the model"
            )
        return data

    def _build_objective(self) -> Objective:
        method, posterior = self._fitted.result.method, self._fitted.posterior
        if isinstance(posterior, StackedView):
            raise ValueError(
                "log_marginal_likelihood(theta) and sample_parameters are not supported for a "
                "joint model of stacked outputs or of gradient observations"
            )
        if isinstance(posterior, PropagatedPosterior):
            return partial(propagation.compute_objective, method, data=self._get_data())
        if isinstance(posterior, InducingPosterior):
            method = method.replace(inducing_points=posterior.Z)
        return partial(method.objective, data=self._get_data())

    def log_marginal_likelihood(self, theta: Array) -> tuple[float, Array]:
        standardized_theta, fitted = theta - self._shift, self._fitted
        value, gradient = self._build_objective()(self._space.build_model(standardized_theta))
        grad_theta = self._space.apply_chain_rule(standardized_theta, gradient)
        return value + fitted.log_jacobian, grad_theta

    def sample(self, count: int, context: FitContext) -> dict[str, Array]:
        """Return samples of each free parameter, with shape (count,) or (count, n_columns)."""
        space, theta_factor = self._space, self._fitted.result.theta_factor
        if not space.free_slices:
            raise ValueError("every parameter of this model is fixed, so there are none to sample")
        if theta_factor is None:
            thetas = self._run_chain(count, context)
        else:
            values, rows, columns = theta_factor
            R = sparse.csr_array((values, (rows, columns)), (len(self.theta), columns.max() + 1))
            deviations = (R @ context.rng.standard_normal((R.shape[1], count))).T
            thetas = np.clip(self.theta - self._shift + deviations, space.low, space.high)
        thetas += self._shift
        return {
            key: p.transform.to_values(thetas[:, indices]).reshape(count, *p.start.shape)
            for key, (p, indices) in zip(self.keys, space.free_slices, strict=True)
        }

    def _run_chain(self, count: int, context: FitContext) -> Array:
        space, posterior, objective = self._space, self._fitted.posterior, self._build_objective()
        if isinstance(posterior, InducingPosterior):
            objective = CollapsedBound(posterior.Z, self._get_data(), _SAMPLING_TOLERANCE)
        # Sample in the scaled logit of theta between its bounds, so the chain is unconstrained.
        # Far from both bounds, this transform is approximately a translation.
        bounded = np.isfinite(space.low) | np.isfinite(space.high)
        fitted_theta = np.clip(self.theta - self._shift, space.low, space.high)
        low = np.maximum(space.low, fitted_theta - 100)[bounded]
        high = np.minimum(space.high, fitted_theta + 100)[bounded] + 1e-12
        logit_transform, logit_scale = Logit(low, high), np.maximum((high - low) / 4, 1.0)

        def to_theta(position: Array) -> Array:
            theta = position.copy()
            theta[..., bounded] = logit_transform.to_values(position[..., bounded] / logit_scale)
            return theta

        def compute_log_density(position: Array) -> tuple[float, Array]:
            try:
                with np.errstate(all="ignore"):
                    value, gradient = compute_log_posterior(space, objective, to_theta(position))
                    logits = position[bounded] / logit_scale
                    derivative = logit_transform.compute_derivative(logits)
                    value += float(np.log(derivative).sum())
            except NotPositiveDefiniteError:
                return -math.inf, np.zeros_like(position)
            gradient[bounded] = (gradient[bounded] * derivative - np.tanh(logits / 2)) / logit_scale
            is_finite = np.isfinite(value + gradient.sum())
            return (value, gradient) if is_finite else (-math.inf, np.zeros_like(position))

        margin = 0.01 * np.minimum(high - low, space.step_scales[bounded])
        start = fitted_theta.copy()
        interior = np.clip(fitted_theta[bounded], low + margin, high - margin)
        start[bounded] = logit_scale * logit_transform.to_theta(interior)
        return to_theta(mcmc.sample(compute_log_density, start, count, context))
