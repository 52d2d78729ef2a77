"""Prior function samples that can be evaluated at any input.

Each kernel gives many independent random features g with E[g(a) g(b)] = k(a, b). They add and
multiply as kernels do, and their sum with Gaussian weights is a sample (Rahimi and Recht 2007).
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from scipy import special

from covary.compute import Array, factor, linalg
from covary.compute.dispatch import activate_namespace
from covary.compute.pairs import Cross
from covary.compute.threads import map_parallel, split_rows
from covary.kernels.additive import Additive
from covary.kernels.base import Kernel, Product, Sum
from covary.kernels.categorical import Categorical, compute_float32_cosine
from covary.kernels.coregion import Coregion, Nugget
from covary.kernels.derivatives import WithDerivatives
from covary.kernels.dot import Constant, Linear
from covary.kernels.periodic import Periodic
from covary.kernels.stationary import RBF, Laplace, Matern, RationalQuadratic, Stationary
from covary.kernels.walk import RandomWalk
from covary.kernels.warped import InputMap

type Functions = Callable[[Array], Array]  # From (rows, columns) inputs to (rows, count) values.

_FEATURE_COUNT, _ROWS_PER_BLOCK, _LANDMARK_COUNT = 2048, 64, 600
_MARGIN_DECADES = 2.3
_TAIL_FRACTION, _MAX_DECADES, _DECADES_IN_FLOAT32 = 0.7, 12, 7
_WALK_DECADES = (-4, 5)  # The log10 range of a random walk's frequencies, relative to 1 / RMS.


def sample_prior_functions(
    kernel: Kernel, X: Array, count: int, rng: np.random.Generator, variance_ratio: float = 1.0
) -> Functions:
    """Return `count` functions sampled from the prior of `kernel`.

    `X` holds representative rows, and `variance_ratio` is posterior / prior variance at them.
    """
    features = _build_features(
        kernel,
        X,
        rng,
        min(_MARGIN_DECADES - math.log10(min(variance_ratio, 1) + 1e-300), _MAX_DECADES),
    )
    weights = rng.standard_normal((_FEATURE_COUNT, count)) / math.sqrt(_FEATURE_COUNT)

    def evaluate_samples(points: Array) -> Array:
        def evaluate_block(rows: slice) -> Array:
            with activate_namespace(None):
                return np.asarray(features(points[rows]) @ weights)

        return np.concatenate(
            map_parallel(evaluate_block, split_rows(len(points), _ROWS_PER_BLOCK))
        )

    return evaluate_samples


def generate_white_noise(X: Array, seeds: Array) -> Array:
    """Return (rows, seeds) standard normal values, which are equal only for equal rows."""
    key = np.zeros((len(X), 1), dtype=np.uint64)
    for column in X.T:
        key = _mix_bits(key ^ (column + 0.0).view(np.uint64)[:, None])
    unique_keys, inverse = np.unique(key, return_inverse=True)
    uniform = ((_mix_bits(unique_keys[:, None] ^ seeds) >> np.uint64(12)) + 0.5) / 2.0**52
    return np.asarray(special.ndtri(uniform)[inverse.ravel()])


def draw_seeds(count: int, rng: np.random.Generator) -> Array:
    return rng.integers(2**64, size=count, dtype=np.uint64)


def _mix_bits(key: Array) -> Array:
    for shift in (32, 29, 32):
        key = (key ^ (key >> np.uint64(shift))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(key ^ (key >> np.uint64(31)))


def _build_features(
    kernel: Kernel, X: Array, rng: np.random.Generator, decades: float
) -> Functions:
    """Dispatch on the exact class, because a user's subclass may have a different formula."""
    if isinstance(kernel, Sum | Product):
        combine = operator.add if isinstance(kernel, Sum) else operator.mul
        parts = [_build_features(part, X, rng, decades) for part in kernel.parts]
        return lambda x: reduce(combine, (part(x) for part in parts))
    if isinstance(kernel, InputMap):
        inner = _build_features(kernel.kernel, kernel.transform_inputs(X), rng, decades)
        return lambda x: inner(kernel.transform_inputs(x))
    if isinstance(kernel, WithDerivatives):
        values = _build_features(kernel.kernel, X[:, :-1], rng, decades)
        return lambda x: (stencil := kernel.build_stencil(x))[1] @ values(stencil[0])
    if isinstance(kernel, Stationary) and type(kernel) in _SPECTRAL_KERNELS:
        return _build_spectral_features(kernel, X, rng, decades)
    build: Callable[..., Functions] = _FEATURE_BUILDERS.get(type(kernel), _build_nystrom_features)
    return build(kernel, X, rng)


def _sample_tail_probabilities(
    count: int, decades: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return (count, features) tail probabilities, and each feature's importance weight.

    With dense data, the posterior variance lies in high frequencies that uniform sampling would
    miss. So in `_TAIL_FRACTION` of the features, one probability is log-uniform over `decades`.
    """
    tail_count = round(_TAIL_FRACTION * _FEATURE_COUNT)
    u = np.maximum(
        np.hstack(
            [
                _sample_latin_hypercube(count, tail_count, rng),
                _sample_latin_hypercube(count, _FEATURE_COUNT - tail_count, rng),
            ]
        ),
        1e-15,
    )
    u[np.arange(tail_count) % count, np.arange(tail_count)] = 10.0 ** (
        -decades * np.sort(_sample_latin_hypercube(1, tail_count, rng)[0])
    )
    density = ((u >= 10.0**-decades) / (u * decades * math.log(10))).mean(axis=0)
    order = rng.permutation(_FEATURE_COUNT)  # Factors of a product must be independent.
    return u[:, order], _FEATURE_COUNT / (_FEATURE_COUNT - tail_count + tail_count * density)[order]


def _sample_latin_hypercube(count: int, size: int, rng: np.random.Generator) -> Array:
    """Return a Latin hypercube sample of shape (count, size)."""
    strata = rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1)
    return np.asarray((strata + rng.random(strata.shape)) / size)


def _sample_directions(dimensions: int, rng: np.random.Generator) -> Array:
    z = rng.standard_normal((dimensions, _FEATURE_COUNT))
    return np.asarray(z / np.linalg.norm(z, axis=0))


def _evaluate_cosines(
    x: Array, frequencies: Array, phases: Array, amplitudes: Array, use_float64: bool = False
) -> Array:
    angles = x @ frequencies
    angles += phases
    return np.asarray(
        (np.cos(angles) if use_float64 else compute_float32_cosine(angles)) * amplitudes
    )


def _build_spectral_features(
    kernel: Stationary, X: Array, rng: np.random.Generator, decades: float
) -> Functions:
    origin = np.median(X, axis=0)

    def compute_coordinates(x: Array) -> Array:
        return kernel.compute_coordinates(x, origin).T

    d = compute_coordinates(X[:1]).shape[1]
    if isinstance(kernel, Laplace):
        u, weights = _sample_tail_probabilities(d, decades, rng)
        frequencies = rng.choice([-1, 1], u.shape) / np.tan(np.pi * u / 2)
    else:
        u, weights = _sample_tail_probabilities(
            1 + isinstance(kernel, RationalQuadratic), decades, rng
        )
        squared_norms = special.chdtri(d, u[0])
        if isinstance(kernel, Matern):  # Student's t, whose squared norm has an F distribution.
            squared_norms = 2 * kernel.nu * (1 / special.betaincinv(kernel.nu, d / 2, u[0]) - 1)
        elif isinstance(kernel, RationalQuadratic):
            squared_norms *= special.gammainccinv(kernel.alpha, u[1]) / kernel.alpha
        frequencies = _sample_directions(d, rng) * np.sqrt(squared_norms)
    phases = rng.uniform(0, 2 * np.pi, _FEATURE_COUNT)
    amplitudes = np.sqrt(2 * kernel.variance * weights)
    return lambda x: _evaluate_cosines(
        compute_coordinates(x), frequencies, phases, amplitudes, decades > _DECADES_IN_FLOAT32
    )


def _build_brownian_features(
    compute_offsets: Functions,
    X: Array,
    directions: Array,
    variance: Array,
    rng: np.random.Generator,
) -> Functions:
    """|r| = ∫ (1 − cos ωr) 2 / (π ω²) dω, with ω sampled log-uniformly."""
    low, high = np.log(10) * np.array(_WALK_DECADES)
    rms = np.sqrt(np.mean((compute_offsets(X) @ directions) ** 2, axis=0))
    quantiles = (np.arange(_FEATURE_COUNT) + rng.random(_FEATURE_COUNT)) / _FEATURE_COUNT
    frequencies = np.exp(low + (high - low) * quantiles) / np.where(rms > 0, rms, 1.0)
    amplitudes = np.sqrt(2 * variance * (high - low) / (np.pi * frequencies))
    phases = rng.uniform(0, 2 * np.pi, _FEATURE_COUNT)
    order = rng.permutation(_FEATURE_COUNT)
    evaluate_cosines = partial(
        _evaluate_cosines,
        frequencies=(directions * frequencies)[:, order],
        phases=phases,
        amplitudes=amplitudes[order],
    )
    origin_values = evaluate_cosines(np.zeros((1, len(directions))))
    return lambda x: evaluate_cosines(compute_offsets(x)) - origin_values


def _build_random_walk_features(
    kernel: RandomWalk, X: Array, rng: np.random.Generator
) -> Functions:
    d, origin = X[:, kernel.selection].shape[1], 0.0 if kernel.origin is None else kernel.origin
    mean_projection = special.beta(d / 2, 0.5) / np.pi  # E|u₁| for a random unit vector u.
    variance = np.full(_FEATURE_COUNT, kernel.variance / mean_projection)
    return _build_brownian_features(
        lambda x: x[:, kernel.selection] - origin, X, _sample_directions(d, rng), variance, rng
    )


def _build_additive_features(kernel: Additive, X: Array, rng: np.random.Generator) -> Functions:
    """Each feature belongs to one column."""
    columns = np.arange(X.shape[1])[kernel.selection]
    feature_columns = rng.permutation(len(columns))[np.arange(_FEATURE_COUNT) % len(columns)]
    variance = len(columns) * np.broadcast_to(kernel.variance, len(columns))[feature_columns]
    if kernel.levels:
        signs = _build_category_signs(
            columns[:, None], feature_columns == np.arange(len(columns))[:, None], rng
        )
        return lambda x: signs(x) * np.sqrt(variance)
    centre = 0.0 if kernel.centre is None else kernel.centre
    directions = np.eye(len(columns))[:, feature_columns]
    return _build_brownian_features(lambda x: x[:, columns] - centre, X, directions, variance, rng)


def _build_category_signs(
    groups: Sequence[Array] | Array, masks: Array, rng: np.random.Generator
) -> Functions:
    """Return random signs; feature j's sign depends on column group i if `masks[i, j]`."""
    seeds = draw_seeds(masks.size, rng).reshape(masks.shape)
    signs = rng.choice([-1.0, 1.0], _FEATURE_COUNT)

    def compute_signs(x: Array) -> Array:
        values = np.tile(signs, (len(x), 1))
        for columns, mask, group_seeds in zip(groups, masks, seeds, strict=True):
            values[:, mask] *= np.sign(generate_white_noise(x[:, columns], group_seeds[mask]))
        return values

    return compute_signs


def _build_categorical_features(
    kernel: Categorical, X: Array, rng: np.random.Generator
) -> Functions:
    columns = np.arange(X.shape[1])[kernel.selection, None]
    correlation = np.exp(-(np.reshape(kernel.lengthscale, (-1, 1)) ** -2.0))
    signs = _build_category_signs(
        columns, rng.random((len(columns), _FEATURE_COUNT)) > correlation, rng
    )
    return lambda x: signs(x) * math.sqrt(kernel.variance)


def _build_nugget_features(kernel: Nugget, X: Array, rng: np.random.Generator) -> Functions:
    columns = np.arange(X.shape[1])[kernel.selection]
    signs = _build_category_signs([columns], np.ones((1, _FEATURE_COUNT), dtype=bool), rng)
    return lambda x: signs(x) * math.sqrt(kernel.variance)


def _sample_mixing_matrix(count: int, rng: np.random.Generator) -> Array:
    """Return (count, features) weights, with orthogonal rows if count ≤ `_FEATURE_COUNT`."""
    z = rng.standard_normal((_FEATURE_COUNT, count))
    return np.linalg.qr(z)[0].T * math.sqrt(_FEATURE_COUNT) if count <= _FEATURE_COUNT else z.T


def _build_linear_features(kernel: Linear, X: Array, rng: np.random.Generator) -> Functions:
    coefficients = _sample_mixing_matrix(X[:, kernel.selection].shape[1], rng) * np.sqrt(
        np.reshape(kernel.variance, (-1, 1))
    )
    return lambda x: x[:, kernel.selection] @ coefficients


def _build_constant_features(kernel: Constant, X: Array, rng: np.random.Generator) -> Functions:
    intercepts = rng.choice([-1, 1], _FEATURE_COUNT) * math.sqrt(kernel.variance)
    return lambda x: np.tile(intercepts, (len(x), 1))


def _build_coregion_features(kernel: Coregion, X: Array, rng: np.random.Generator) -> Functions:
    table = (
        math.sqrt(kernel.variance)
        * kernel.covariance_factor
        @ _sample_mixing_matrix(kernel.covariance_factor.shape[1], rng)
    )
    return lambda x: table[kernel.find_category_indices(x[:, kernel.selection][:, 0])]


def _build_nystrom_features(kernel: Kernel, X: Array, rng: np.random.Generator) -> Functions:
    """Fallback for any kernel: Nyström features near `X`, plus white noise for the residual."""
    Z = X[rng.integers(len(X), size=_LANDMARK_COUNT)]
    Z[_LANDMARK_COUNT // 3 :] += X.std(axis=0) * rng.standard_normal(
        Z[_LANDMARK_COUNT // 3 :].shape
    )
    with activate_namespace(None):
        L = factor.factorize_with_jitter(lambda: kernel.evaluate(Cross(Z, Z))[0], 1e-10)[0]
        whitener = linalg.zero_upper_(factor.invert_lower_(L))
    mixing = _sample_mixing_matrix(_LANDMARK_COUNT, rng)
    noise_features = _build_nugget_features(
        Nugget(variance=1.0, columns=kernel.get_terms()[0].columns), X, rng
    )

    def compute_features(x: Array) -> Array:
        A, variance = kernel.evaluate(Cross(x, Z))[0] @ whitener.T, kernel.compute_diagonal(x)
        residual_variance = np.maximum(variance * (1 - 1e-9) - linalg.compute_row_dots(A, A), 0)
        return np.asarray(
            A @ mixing
            + (
                np.sqrt(residual_variance)[:, None] * noise_features(x)
                if residual_variance.any()
                else 0
            )
        )

    return compute_features


_SPECTRAL_KERNELS = RBF, Matern, RationalQuadratic, Laplace, Periodic
_FEATURE_BUILDERS: dict[type, Callable[..., Functions]] = {
    RandomWalk: _build_random_walk_features,
    Additive: _build_additive_features,
    Categorical: _build_categorical_features,
    Nugget: _build_nugget_features,
    Linear: _build_linear_features,
    Coregion: _build_coregion_features,
    Constant: _build_constant_features,
}
