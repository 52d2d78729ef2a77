"""The default kernel, and the prior that ties its parameters across columns and terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from covary.auto.geography import Geography
from covary.auto.identifiers import compute_between_variance, is_unordered, may_be_identifier
from covary.auto.thresholds import InitialValues, PriorStds, Thresholds
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Parameter, ParameterSpace, Scales
from covary.kernels import (
    Additive,
    Asinh,
    Categorical,
    Coregion,
    Kernel,
    Laplace,
    Linear,
    Matern,
    Place,
    RationalQuadratic,
    Sum,
    Term,
    Warped,
)
from covary.kernels.warped import InputMap


def build_matern_kernel(
    input_count: int, categorical: Sequence[int], geography: Geography | None = None
) -> Kernel:
    """Return a Matérn kernel on the numeric inputs, plus an offset for each category."""
    numeric = sorted(set(range(input_count)) - set(categorical))
    terms: list[Kernel] = [Categorical(columns=[column]) for column in categorical]
    if geography:
        rough, smooth = (Matern(nu=nu) for nu in InitialValues().spatial_smoothnesses)
        terms.insert(0, geography.apply_to_kernel(smooth + rough, input_count, categorical))
    elif numeric:
        terms.insert(0, Matern(columns=numeric if categorical else None))
    return Sum.from_kernels(*terms) if len(terms) > 1 else terms[0]


def build_default_kernel(
    data: Dataset,
    categorical: Sequence[int],
    variance: float,
    thresholds: Thresholds,
    geography: Geography | None = None,
    time_input: int | None = None,
    *,
    has_trend: bool = True,
) -> Kernel:
    """With coordinates, a rough and a smooth spatial term join the terms of the columns.

    A `time_input` then adds a rough term in space × time. A linear mean replaces the trend term,
    as the rows cannot tell their slopes apart.
    """
    initial = thresholds.initial
    columns = list(range(data.X.shape[1]))
    build_column_terms = partial(
        _build_column_terms, data, categorical, variance, thresholds, time_input, has_trend
    )
    if geography is None:
        return build_column_terms(columns)
    others = [c for c in columns if c not in (*geography.columns, *categorical)]
    is_spatial_only = len(columns) == len(geography.columns)
    spatial_variance = variance * (
        initial.smooth_variance if is_spatial_only else initial.spatial_variance
    )
    parts: list[Kernel] = [
        geography.build_spatial_term(Matern(nu=nu, variance=spatial_variance))
        for nu in initial.spatial_smoothnesses
    ]
    if is_spatial_only:
        return Sum.from_kernels(*parts)
    if time_input in others and not geography.circle:
        in_time = Laplace(
            [initial.time_lengthscale], variance=1.0, columns=[time_input], fixed="variance"
        )
        rough = Matern(
            nu=initial.spatial_smoothnesses[0], variance=initial.rough_variance * variance
        )
        parts.append(geography.build_spatial_term(rough) * Asinh(in_time, columns=[time_input]))
    if geography.circle:
        columns.remove(geography.columns[0])
        if others:
            lengths = np.full(len(others), initial.lengthscale * len(others))
            factor = Asinh(
                Laplace(lengths, variance=1.0, columns=others, fixed="variance"), columns=others
            )
            parts = [part * factor for part in parts]
    return Sum.from_kernels(build_column_terms(columns), *parts)


def _build_column_terms(
    data: Dataset,
    categorical: Sequence[int],
    variance: float,
    thresholds: Thresholds,
    time_input: int | None,
    has_trend: bool,
    columns: list[int],
) -> Kernel:
    """Return a smooth part, a rough part and an additive part, with starts for that `variance`.

    A number that recurs may be an identifier, as of a route or a site. So the rough and the
    additive parts also ask whether two such values are equal. Whole numbers whose order says
    nothing of the target also get the terms of a category.
    """
    rows = data[:: max(1, len(data) // thresholds.sample_rows)]
    categories, sample = list(categorical), rows.X
    numeric = sorted(set(columns) - set(categories))
    categories += [c for c in numeric if is_unordered(sample[:, c], rows.y, thresholds)]
    others = (c for c in numeric if c not in categories)
    labels = categories + [c for c in others if may_be_identifier(sample, c, categories)]
    d, initial = len(columns), thresholds.initial
    weights = np.where(np.isin(labels, categories), 1.0, initial.equality_weight) / d

    def multiply_by_labels(kernel: Kernel, columns: list[int], weights: Array) -> Kernel:
        if not columns:
            return kernel
        return kernel * Categorical(weights**-0.5, variance=1.0, columns=columns, fixed="variance")

    parts: list[Kernel] = []
    if numeric:
        ones = np.ones(len(numeric))
        compressed = Asinh(
            Linear(), columns=numeric, reach=initial.linear_range
        ).initialize_from_data(sample, sample[:, :1])
        contrasts = _find_contrasts(compressed.transform_inputs(sample)[:, numeric], thresholds)
        lengths = np.append(ones, np.full(len(contrasts), 1 / initial.contrast_weight))
        smooth = RationalQuadratic(
            initial.lengthscale * math.sqrt(d) * lengths,
            variance=initial.smooth_variance * variance,
            columns=numeric,
            axes=np.vstack([np.diag(ones), contrasts]) if len(contrasts) else None,
        )
        rough = Laplace(d * ones, variance=initial.rough_variance * variance, columns=numeric)
        linear = Linear(variance=initial.additive_variance * variance / d * ones, columns=numeric)
        walks = Additive(variance=initial.additive_variance * variance / d * ones, columns=numeric)
        category_weights = weights[: len(categories)] * initial.smooth_category_weight
        interactions = multiply_by_labels(smooth, categories, category_weights)
        parts = [
            Asinh(interactions + linear if has_trend else interactions, columns=numeric),
            Warped(multiply_by_labels(rough, labels, weights) + walks, columns=numeric),
        ]
    else:
        parts = [
            Categorical(weights**-0.5, variance=initial.smooth_variance * variance, columns=labels)
        ]
    if time_input in numeric and (units := [c for c in categories if c != time_input]):
        # Without this term, the columns that change slowly take the credit for each unit's drift.
        drift = Matern(
            [initial.drift_lengthscale],
            nu=1.5,
            variance=initial.additive_variance * variance,
            columns=[time_input],
        )
        unit_weights = np.full(len(units), initial.drift_category_weight)
        parts.append(Asinh(multiply_by_labels(drift, units, unit_weights), columns=[time_input]))
    if labels:
        offsets = initial.additive_variance * variance * weights
        for i, column in enumerate(categories):
            between = compute_between_variance(sample[:, column], rows.y)
            offsets[i] = max(offsets[i], between / len(categories))
        parts.append(Additive(variance=offsets, columns=labels, levels=True))
    return Sum.from_kernels(*parts)


def _find_contrasts(X: Array, thresholds: Thresholds) -> Array:
    """Return directions, scaled to unit variance, in which correlated columns differ little.

    Distances that are measured column by column all but ignore those.
    """
    centred = X - X.mean(axis=0)
    variances, directions = np.linalg.eigh(centred.T @ centred / len(X))
    low, high = thresholds.contrast_variances
    kept = np.flatnonzero((low < variances) & (variances < high))[-thresholds.max_contrasts :]
    return np.asarray((directions[:, kept] / np.sqrt(variances[kept])).T)


def has_hierarchical_prior(kernel: Kernel) -> bool:
    """Whether a kernel is of the default's family, whose many parameters need its prior.

    A period is not, as it must be found far more precisely than batches allow.
    """
    terms = kernel.get_terms()
    has_period = any("period" in term.learnable for term in terms)
    return any(isinstance(term, Asinh | Warped | Additive) for term in terms) and not has_period


@dataclass(frozen=True)
class HierarchicalPrior:
    """theta = start + loadings @ effects, where the effects are independent normals of `std`.

    What a column does in a term is the sum of three effects: the term's, the column's in all terms,
    and its own.
    """

    loadings: sparse.csr_array
    std: Array

    @classmethod
    def from_space(
        cls, space: ParameterSpace, scales: Scales, categorical: Sequence[int], prior: PriorStds
    ) -> HierarchicalPrior:
        d = len(scales.std)
        stds, entries = [prior.column] * (2 * d), [(np.empty(0), np.empty(0), np.empty(0))]

        def add_loadings(indices: Array, effects: Array | int, weight: float) -> None:
            entries.append((indices, effects + 0 * indices, np.full(len(indices), weight)))

        def add_effects(
            indices: Array, weight: float, std: Array | float, *, is_common: bool = False
        ) -> None:
            count = 1 if is_common else len(indices)
            add_loadings(indices, len(stds) + np.arange(count), weight)
            stds.extend(np.broadcast_to(std, count))

        owners = (leaf for leaf, _ in space.owner.iter_leaves(scales))
        free = [
            (o, p)
            for o, parameters in zip(owners, space.parameters, strict=True)
            for p in parameters
            if p.is_free
        ]
        for (owner, parameter), (_, span) in zip(free, space.free_slices, strict=True):
            indices, weight = np.arange(span.start, span.stop), _get_loading(owner, parameter)
            if not parameter.start.ndim or not isinstance(owner, Term):
                add_effects(indices, weight, prior.amplitude)
            elif isinstance(owner, Place):
                add_effects(indices, weight, prior.anisotropy)
            elif isinstance(owner, Coregion):
                add_effects(
                    indices,
                    weight,
                    prior.loading if parameter.name == "loadings" else prior.output_variance,
                )
            elif isinstance(owner, Warped):
                add_effects(indices, weight, prior.segment_slope)
            elif isinstance(owner, InputMap):
                add_effects(indices, weight, prior.linear_range)
                add_effects(indices, weight, prior.linear_range, is_common=True)
            else:
                columns = np.arange(d)[owner.selection]
                equality = owner.is_categorical & ~np.isin(columns, categorical)
                is_lengthscale = parameter.name == "lengthscale"
                std = prior.lengthscale if is_lengthscale else prior.variance
                indices, contrasts = indices[: len(columns)], indices[len(columns) :]
                add_effects(indices, weight, std + prior.equality * equality[: len(indices)])
                add_effects(
                    indices,
                    weight,
                    prior.term if is_lengthscale else prior.amplitude,
                    is_common=True,
                )
                add_loadings(indices, (columns + d * equality)[: len(indices)], weight)
                if len(contrasts):
                    add_effects(contrasts, weight, prior.variance)
                    add_effects(contrasts, weight, prior.term, is_common=True)
        rows, columns, weights = map(np.concatenate, zip(*entries, strict=True))
        cells = rows.astype(int), columns.astype(int)
        return cls(
            sparse.csr_array((weights, cells), (len(space.start), len(stds))), np.array(stds)
        )


def _get_loading(owner: object, parameter: Parameter) -> float:
    """Effects are on the logarithm of a variance, or of how much a column adds to a distance."""
    if parameter.name == "lengthscale":
        return -0.5 if isinstance(owner, Categorical) else -1.0
    return 0.5 if parameter.name == "noise_std" else 1.0
