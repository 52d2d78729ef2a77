"""Parameters: initial values, bounds and priors, and the flat vector theta for optimisers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from covary.compute import Array
from covary.compute.dispatch import to_scalar
from covary.compute.threads import map_columns
from covary.core.priors import DIFFERENCE_STEP, Prior, check_prior
from covary.core.settings import Settings
from covary.core.transforms import POSITIVE, Domain, Identity, Log, Transform, select_transform

_PRIOR_TAIL_PROBABILITY = 1e-9


@dataclass(frozen=True)
class Scales:
    """Statistics of the data from which initial values, default bounds and priors are derived.

    Attributes
    ----------
    std, rms : (columns,) arrays
        Each input's root mean square about its mean, and about zero.
    variance : float
        The target's variance about the prior mean.
    lengthscale_multiplier : float
        A multiplier of the initial lengthscales.
    noise_fraction : float
        The initial `noise_std`, as a fraction of the target's standard deviation.
    isotropic : bool
        Whether all columns have one lengthscale.
    """

    std: Array
    rms: Array
    variance: float
    lengthscale_multiplier: float = 1.0
    noise_fraction: float = 0.3
    isotropic: bool = False

    @classmethod
    def from_data(cls, X: Array, variance: float, weights: Array | None = None) -> Scales:
        """Compute the scales of `X`. A constant column's `std` is its magnitude, or 1 if zero."""
        mean, std = np.empty((2, X.shape[1]))
        fractions = np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()

        def measure_column(i: int) -> None:
            centred = X[:, i] - X[0, i]
            centred -= (shift := fractions @ centred)
            mean[i], std[i] = (
                X[0, i] + shift,
                math.sqrt(fractions @ np.square(centred, out=centred)),
            )

        map_columns(measure_column, range(X.shape[1]), len(X))
        rms = np.hypot(std, mean)
        rms[rms == 0] = 1.0
        return cls(np.where(std > 0, std, rms), rms, variance)


class Typical(NamedTuple):
    """A parameter's initial value, default bounds, and default prior's standard deviation.

    The prior is normal in theta, and centred on `value`. For a positive parameter, `low` and `high`
    are multiples of `value`. A signed parameter is unbounded, and equals theta · `theta_scale`.
    """

    value: Any
    low: float = 1e-6
    high: float = 1e6
    prior_std: float = 4.0
    unit: Any = None


class Parametrised(Settings):
    """Settings of which some, named in `learnable`, are parameters.

    A parameter is positive, unless `domains` gives it another open interval.

    Parameters
    ----------
    fixed : name, names or True
        The parameters that keep their values while the others are learned.
    bounds : dict, optional
        `(low, high)` by parameter name.
    priors : dict, optional
        SciPy distributions of the values, by parameter name.
    """

    learnable: ClassVar[tuple[str, ...]] = ()
    domains: ClassVar[Mapping[str, Domain]] = {}
    _: KW_ONLY
    fixed: bool | str | Sequence[str] = ()
    bounds: Mapping[str, Sequence[float]] | None = None
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        class_name = type(self).__name__
        for option, example in (("bounds", "(0.1, 9)"), ("priors", "scipy.stats.gamma(2)")):
            if not isinstance(getattr(self, option), Mapping | None):
                raise ValueError(
                    f"{class_name}: {option} must be a dict such as {{'lengthscale': {example}}}"
                )
        for name in (*self.get_fixed_names(), *(self.bounds or ()), *(self.priors or ())):
            if name not in self.learnable:
                raise ValueError(
                    f"{class_name} has no parameter {name!r}; it has {', '.join(self.learnable)}"
                )
        for name in self.learnable:
            low, high = domain = self.get_domain(name)
            if self.bounds and name in self.bounds:
                pair = self.bounds[name]
                if np.shape(pair) != (2,) or not (
                    low < pair[0] <= pair[1] and (pair[1] < high or np.isinf(high))
                ):
                    constraint = f"{low:g} < low <= high" + (
                        f" < {high:g}" if high < np.inf else ""
                    )
                    raise ValueError(
                        f"{class_name}: bounds of {name} must be {constraint}, not {pair}"
                    )
                domain = pair[0], pair[1]
            if self.priors and name in self.priors:
                check_prior(f"{class_name}: the prior of {name}", self.priors[name], domain)
            if (setting := getattr(self, name)) is not None:
                value = np.asarray(setting)
                is_numeric = value.dtype.kind in "iuf" and value.ndim <= 1 and value.size > 0
                if not (is_numeric and ((low < value) & (value < high)).all()):
                    constraint = (
                        "positive and finite"
                        if (low, high) == POSITIVE
                        else f"in ({low:g}, {high:g})"
                    )
                    raise ValueError(f"{class_name}: {name} must be {constraint}, not {setting!r}")

    def get_domain(self, name: str) -> Domain:
        return self.domains.get(name, POSITIVE)

    def get_default_value(self, name: str) -> float:
        """Return the value at theta = 0: 1 if positive, 0 if signed, or the domain's midpoint."""
        domain = self.get_domain(name)
        return 1.0 if domain == POSITIVE else float(select_transform(domain).to_values(0.0))

    def get_fixed_names(self) -> Sequence[str]:
        if isinstance(self.fixed, bool):
            return self.learnable if self.fixed else ()
        return [self.fixed] if isinstance(self.fixed, str) else self.fixed

    def scale_parameter(self, name: str, factor: float) -> Self:
        """Return a copy with parameter `name`, its bounds and its prior multiplied by `factor`."""
        value, bounds, priors = getattr(self, name), self.bounds, self.priors
        if priors and name in priors:
            priors = {**priors, name: Prior.from_distribution(priors[name]).scale_by(factor)}
        if bounds and name in bounds:
            bounds = {**bounds, name: tuple(factor * bound for bound in bounds[name])}
        return self.replace(
            bounds=bounds, priors=priors, **{name: None if value is None else value * factor}
        )

    def typical(self, scales: Scales) -> dict[str, Typical]:
        """Return, by parameter name, the defaults that can be derived from `scales`."""
        return {}

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        """Yield each component that has parameters, with its scales, in gradient order."""
        yield self, scales

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        """Return a copy in which each leaf is updated with the next item of `changes`."""
        return self.replace(**next(changes))

    def reuse_structure(self, other: Self) -> None:
        """Reuse the compiled structure of `other`, which differs only in parameter values."""


class Parameter(NamedTuple):
    """One named parameter: a scalar, or one value per column, bounded by `low` and `high`.

    An unset parameter is initialised from the data, and has a normal prior of `precision` in theta,
    centred on `start`. An explicitly set one has no prior. A user's `prior` overrides both cases.
    """

    name: str
    start: Array
    transform: Transform
    low: Any
    high: Any
    precision: float
    prior: Prior | None
    is_free: bool

    @classmethod
    def from_owner(cls, owner: Parametrised, name: str, defaults: Typical | None) -> Parameter:
        setting, domain = getattr(owner, name), owner.get_domain(name)
        defaults = defaults or Typical(
            owner.get_default_value(name) if setting is None else setting
        )
        start = np.asarray(defaults.value if setting is None else setting, dtype=float)
        if name in owner.get_fixed_names():
            return cls(name, start, Identity(), start, start, 0.0, None, False)
        transform, low, high = _compute_default_bounds(defaults, domain)
        low, high = np.minimum(start, low), np.maximum(start, high)
        if start.ndim == 0:
            low, high = low.min(), high.max()
        prior = (
            Prior.from_distribution(owner.priors[name])
            if owner.priors and name in owner.priors
            else None
        )
        if prior:
            min_value, min_start, max_start, max_value = prior.compute_quantiles(
                1e-9, 0.01, 0.99, 1 - 1e-9
            )
            low = np.minimum(low, min_value) if min_value > domain[0] else low
            high = np.maximum(high, max_value) if max_value < domain[1] else high
            start = np.clip(start, min_start, max_start) if setting is None else start
        low, high = (owner.bounds or {}).get(name, (low, high))
        if prior:
            low, high = _clip_to_support(prior, transform, low, high)
        precision = defaults.prior_std**-2 if setting is None and not prior else 0.0
        return cls(
            name,
            np.asarray(np.minimum(np.maximum(start, low), high)),
            transform,
            low,
            high,
            precision,
            prior,
            True,
        )


def _compute_default_bounds(defaults: Typical, domain: Domain) -> tuple[Transform, Any, Any]:
    if domain == POSITIVE:
        return (
            Log(),
            np.multiply(defaults.value, defaults.low),
            np.multiply(defaults.value, defaults.high),
        )
    magnitude = float(np.max(np.abs(defaults.value))) or 1.0
    transform = select_transform(domain, magnitude if defaults.unit is None else defaults.unit)
    if isinstance(transform, Identity):
        return transform, -np.inf, np.inf
    centre = transform.to_theta(np.asarray(defaults.value))
    low, high = (
        transform.to_values(centre + np.log(factor)) for factor in (defaults.low, defaults.high)
    )
    return transform, low, high


def _clip_to_support(
    prior: Prior, transform: Transform, low: Any, high: Any
) -> tuple[Array, Array]:
    """Clip `low` and `high` to the prior's support, with a margin for finite differences."""
    support = [np.clip(bound, low, high) for bound in prior.compute_quantiles(0.0, 1.0)]
    return (
        transform.to_values(transform.to_theta(support[0]) + 2 * DIFFERENCE_STEP),
        transform.to_values(transform.to_theta(support[1]) - 2 * DIFFERENCE_STEP),
    )


def _is_standard_log(transform: Transform) -> bool:
    return isinstance(transform, Log) and transform == Log()


class ParameterSpace:
    """The free parameters of a kernel or a model as one vector, theta, from `low` to `high`.

    Attributes
    ----------
    parameters : for each of the owner's leaves, its parameters.
    free_slices : each free parameter, with its slice of theta.
    """

    def __init__(self, owner: Parametrised, scales: Scales) -> None:
        self.owner, self._scales = owner, scales
        self._first_built: Parametrised | None = None
        self.parameters: list[list[Parameter]] = []
        for leaf, leaf_scales in owner.iter_leaves(scales):
            defaults = leaf.typical(leaf_scales)
            self.parameters.append(
                [Parameter.from_owner(leaf, n, defaults.get(n)) for n in leaf.learnable]
            )
        flat_parameters = [parameter for leaf in self.parameters for parameter in leaf]
        self._is_free = np.repeat(
            [p.is_free for p in flat_parameters], [p.start.size for p in flat_parameters]
        ).astype(bool)
        self.free_slices: list[tuple[Parameter, slice]] = []
        table = np.empty((4, int(self._is_free.sum())))
        for p in (p for p in flat_parameters if p.is_free):
            offset = self.free_slices[-1][1].stop if self.free_slices else 0
            self.free_slices.append((p, indices := slice(offset, offset + p.start.size)))
            table[0, indices], table[1, indices], table[2, indices] = p.start, p.low, p.high
            table[:3, indices], table[3, indices] = (
                p.transform.to_theta(table[:3, indices]),
                p.precision,
            )
        self.start, self.low, self.high, self._precision = table
        self._start_values = np.hstack([np.empty(0), *(p.start for p in flat_parameters)])
        # Nearly every transform is `Log()`, so one vectorised call handles those entries.
        self._non_log_slices = [
            (p, indices) for p, indices in self.free_slices if not _is_standard_log(p.transform)
        ]
        self._is_log = np.ones(len(self.start))
        for _, indices in self._non_log_slices:
            self._is_log[indices] = 0.0

    def compute_values(self, theta: Array) -> Array:
        """Return every parameter's values at `theta`, fixed ones too, in the order of gradients."""
        free, values = np.exp(theta * self._is_log), self._start_values.copy()
        for parameter, indices in self._non_log_slices:
            free[indices] = parameter.transform.to_values(theta[indices])
        values[self._is_free] = free
        return values

    def split_values(self, values: Array, leaves: slice) -> list[dict[str, Any]]:
        """Split the flat `values` of consecutive `leaves` into one dict per leaf, by name."""
        settings, stop = [], 0
        for leaf in self.parameters[leaves]:
            settings.append(dict[str, Any]())
            for p in leaf:
                start, stop = stop, stop + p.start.size
                settings[-1][p.name] = values[start:stop] if p.start.ndim else values.item(start)
        return settings

    def build_model(self, theta: Array | None = None) -> Any:
        """Return a copy of `owner` with its parameters at `theta`, or at their initial values."""
        slices = iter(self.free_slices)

        def compute_value(parameter: Parameter) -> Any:
            values = parameter.start
            if parameter.is_free and theta is not None:
                values = parameter.transform.to_values(theta[next(slices)[1]])
            return values.copy() if parameter.start.ndim else to_scalar(values)

        owner = self.owner.replace_parameters(
            {p.name: compute_value(p) for p in leaf} for leaf in self.parameters
        )
        self._first_built = self._first_built or owner
        owner.reuse_structure(self._first_built)
        return owner

    def extract_theta(self, other: Parametrised) -> Array:
        """Return theta for the parameter values of `other`, which has the structure of `owner`."""
        parts = [
            p.transform.to_theta(np.ravel(getattr(leaf, p.name)))
            for (leaf, _), parameters in zip(
                other.iter_leaves(self._scales), self.parameters, strict=True
            )
            for p in parameters
            if p.is_free
        ]
        return np.concatenate([np.empty(0), *parts])

    def apply_chain_rule(self, theta: Array, gradient: Array) -> Array:
        """Convert `gradient`, with respect to all values (fixed too), to a gradient in theta."""
        derivatives = np.exp(theta * self._is_log)
        for parameter, indices in self._non_log_slices:
            derivatives[indices] = parameter.transform.compute_derivative(theta[indices])
        grad_theta: Array = gradient[self._is_free] * derivatives
        return grad_theta

    def log_prior(self, theta: Array) -> tuple[float, Array]:
        """Return the log prior of theta, up to a constant, and its gradient."""
        gradient: Array = self._precision * (self.start - theta)
        total = -0.5 * to_scalar(gradient @ (self.start - theta))
        for parameter, indices in self.free_slices:
            if parameter.prior:
                value, gradient[indices] = parameter.prior.log_density(
                    np.asarray(theta[indices]), parameter.transform
                )
                total += value
        return total, gradient

    def move_from_prior_tails(self, theta: Array) -> Array:
        """Reset entries in a prior's far tail to its median, since their gradients dominate."""
        moved = np.array(theta)
        for parameter, indices in self.free_slices:
            if parameter.prior:
                tails = parameter.prior.compute_quantiles(
                    _PRIOR_TAIL_PROBABILITY, 1 - _PRIOR_TAIL_PROBABILITY
                )
                low, high = (np.clip(tail, parameter.low, parameter.high) for tail in tails)
                values = parameter.transform.to_values(theta[indices])
                is_far = (values < low) | (values > high)
                if is_far.any():
                    median = np.clip(
                        parameter.prior.compute_quantiles(0.5)[0], parameter.low, parameter.high
                    )
                    moved[indices] = np.where(
                        is_far, parameter.transform.to_theta(median), theta[indices]
                    )
        return moved

    @cached_property
    def step_scales(self) -> Array:
        """The step scale of each entry of theta: 1, or the prior's approximate std if smaller."""
        scales = np.ones(len(self.start))
        for p, indices in self.free_slices:
            if p.prior:
                lower, median, upper = p.prior.compute_quantiles(0.16, 0.5, 0.84)
                derivative = p.transform.compute_derivative(
                    p.transform.to_theta(np.clip(median, p.low, p.high))
                )
                scales[indices] = np.minimum((upper - lower) / (2 * derivative), 1.0)
        return scales
