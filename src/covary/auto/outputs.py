"""Choosing how outputs are modelled: separately, in one joint GP, or through a few components."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from covary.auto.conditioning import NEGLIGIBLE_SQUARED_ERROR
from covary.auto.config import FitConfig, resolve_method
from covary.auto.coregional import fit_coregional
from covary.auto.fit import fit_gp
from covary.auto.observation import restore_targets
from covary.auto.transform import select_transform
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.inference import Exact, Vecchia
from covary.inference.exact import ExactPosterior
from covary.inference.mixture import Mixture
from covary.inference.posterior import Posterior
from covary.inference.views import StackedView
from covary.likelihoods import Gaussian
from covary.model.fitted import FittedGP
from covary.model.output_basis import OutputBasis, merge_inputs, stack_targets
from covary.model.outputs import Outputs
from covary.training.context import FitContext

OUTPUTS = "auto", "independent", "correlated"
_ROUNDING_FRACTION = 1e-10  # Of the variance, which components of noise-free outputs may omit.


def fit_outputs(
    choice: str,
    config: FitConfig,
    targets: list[Dataset],
    present: Array,
    create_context: Callable[[], FitContext],
) -> tuple[Outputs, list[str]]:
    """Also return notes. `present` says, as (rows, outputs), which rows each of `targets` holds."""
    context, thresholds = create_context(), config.thresholds
    has_many = len(targets) > thresholds.max_stacked_outputs
    obstacle = _find_obstacle(config, targets, has_many)
    if choice == "correlated" and len(targets) > 1 and obstacle:
        raise ValueError(f"outputs='correlated' needs {obstacle}; use 'auto' or 'independent'")
    may_join = choice != "independent" and len(targets) > 1 and not obstacle
    if may_join and has_many and _is_missing_at_random(targets, present, thresholds.significance):
        basis = _fit_basis(config, targets, present)
        variances = (basis.loadings**2).sum(axis=0)
        rank = variances.sum() ** 2 / max((variances**2).sum(), 1e-300)
        # Unrelated outputs on n rows would also seem to have a rank near n.
        unrelated = 1 / (1 / len(targets) + 1 / len(present))
        if variances.any() and (
            choice == "correlated" or rank < thresholds.max_rank_fraction * unrelated
        ):
            low_rank = _fit_components(config, basis, targets, present, create_context)
            return low_rank, [
                f"The {len(targets):,} outputs share {len(low_rank.parts)} components, each a GP."
            ]
    elif may_join and not has_many and choice == "correlated":
        return fit_coregional(config, targets, context), ["The outputs are correlated, in one GP."]
    independent = Outputs([fit_gp(config, data, create_context()) for data in targets])
    is_learned = (
        config.optimize and not context.stop.requested and isinstance(config.likelihood, Gaussian)
    )
    if (
        choice == "independent"
        or len(targets) == 1
        or not is_learned
        or targets[0].in_memory_sample is not targets[0]
    ):
        return independent, []
    scored = np.sort(context.rng.permutation(len(present))[: thresholds.scored_rows[1]])
    is_small = (
        config.kernel is None
        and config.method == "auto"
        and present.sum() <= thresholds.exact_learning_rows
    )
    # A joint GP has no point masses, which matter more than what it would gain.
    may_join = may_join and not any(part.calibration.masses for part in independent.parts)
    if may_join and not has_many and (is_small or not present.all()):
        with context.stop.run_optional():
            joint = fit_coregional(config, targets, context)
            ratio = _compute_error_ratio(joint, independent, present, scored)
            if ratio < 1 - thresholds.min_gain:
                return joint, [
                    "The outputs are correlated, in one GP, as that lowered the error on held-out "
                    f"values by {1 - ratio:.0%}."
                ]
    if (mixing := _fit_mixing(independent, present, scored, thresholds.significance)) is None:
        return independent, []
    return replace(independent, mixing=mixing), [
        "Each output has its own GP. Their held-out errors are correlated, and so are draws."
    ]


def _find_obstacle(config: FitConfig, targets: list[Dataset], has_many: bool) -> str:
    needs = {
        "Gaussian noise": type(config.likelihood) is Gaussian,
        "optimize=True": config.optimize,
        "the rows in memory": targets[0].in_memory_sample is targets[0],
    }
    if has_many:
        is_unscaled = all(data.known_variance is None and data.exposure is None for data in targets)
        needs["neither y_std nor exposure, with this many outputs"] = is_unscaled
        needs["a constant mean, with this many outputs"] = config.mean == "constant"
        needs["a noise_std of 0 or None, with this many outputs"] = not getattr(
            config.likelihood, "noise_std", None
        )
    else:
        needs["the method 'auto', 'exact' or 'vecchia'"] = isinstance(
            resolve_method(config.method), Exact | Vecchia | None
        )
    return next((need for need, met in needs.items() if not met), "")


def _is_missing_at_random(targets: list[Dataset], present: Array, significance: float) -> bool:
    """Whether missing values are independent of the inputs. If not, as when some curves stop
    early, no row shows how the outputs go together there."""
    if present.all():
        return True
    X = merge_inputs(targets, present)
    ranks = np.column_stack([np.searchsorted(np.sort(x), x) for x in X.T]) / len(X) - 0.5
    signals, missing = (
        values - values.mean(axis=0) for values in (np.hstack([ranks, np.abs(ranks)]), ~present)
    )
    sizes = np.outer(np.linalg.norm(signals, axis=0), np.linalg.norm(missing, axis=0)) + 1e-300
    scores = np.abs(signals.T @ missing) / sizes * np.sqrt(len(X))
    return bool(special.ndtr(-scores.max()) * 2 * scores.size > significance)


def _locate_rows(fitted: FittedGP, present: Array, scored: Array) -> Array:
    """Return where those of the scored rows that have this output lie in its posterior's data."""
    index = (np.cumsum(present) - 1)[scored[present[scored]]]
    return np.asarray(index if fitted.row_indices is None else fitted.row_indices[index])


def _fit_mixing(
    independent: Outputs, present: Array, scored: Array, significance: float
) -> Array | None:
    """Return the symmetric root of the held-out errors' correlation, if that is significant."""
    is_observed = present[scored]
    z = np.zeros(is_observed.shape)
    for i, fitted in enumerate(independent.parts):
        if is_observed[:, i].any():
            rows, (mean, variance, _) = fitted.posterior.leave_one_out(
                _locate_rows(fitted, present[:, i], scored)
            )
            total = variance[:, 0] + fitted.gp.gaussian.compute_noise_variance(rows) + 1e-300
            z[is_observed[:, i], i] = (rows.y - mean)[:, 0] / np.sqrt(total)
    squares, pairs = z.T**2 @ is_observed, np.triu_indices(is_observed.shape[1], 1)
    correlation = z.T @ z / (np.sqrt(squares * squares.T) + 1e-300)
    np.fill_diagonal(correlation, 1.0)
    statistic = ((is_observed.T @ (is_observed + 0.0)) * correlation**2)[pairs].sum()
    if not special.chdtrc(len(pairs[0]), statistic) < significance:
        return None
    values, vectors = np.linalg.eigh(correlation)
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    return np.asarray(root / np.linalg.norm(root, axis=1, keepdims=True))


def _get_central(posterior: Posterior) -> Posterior:
    return posterior.members[0] if isinstance(posterior, Mixture) else posterior


def _compute_error_ratio(
    joint: Outputs, independent: Outputs, present: Array, scored: Array
) -> float:
    """Return the joint model's RMSE over the separate ones', as a geometric mean over outputs.

    An output is predicted at new rows, and where it is missing. So the error with a whole row left
    out and that with one value left out are mixed. Missing values raise the weights of the second
    and of the output.
    """
    views = [part.posterior for part in joint.parts if isinstance(part.posterior, StackedView)]
    posterior, is_observed = _get_central(views[0].joint), present[scored]
    assert posterior.data is not None
    indices = np.full(is_observed.shape, -1)
    for i, (fitted, view) in enumerate(zip(joint.parts, views, strict=True)):
        indices[is_observed[:, i], i] = view.row_indices[
            _locate_rows(fitted, present[:, i], scored)
        ]
    without_row = np.zeros(is_observed.shape)
    if isinstance(posterior, ExactPosterior):
        for means, row_indices, known in zip(without_row, indices, is_observed, strict=True):
            means[known] = posterior.predict_held_out_group(row_indices[known])[:, 0]
    else:
        kept = posterior.data[np.setdiff1d(np.arange(len(posterior.data)), indices[is_observed])]
        rest = joint.parts[0].result.method.condition(posterior.gp, kept)
        without_row[is_observed] = rest.mean(posterior.data.X[indices[is_observed]])[:, 0]
    logs, weights = [], []
    for i in np.flatnonzero(is_observed.any(axis=0)).tolist():
        joint_part, separate_part, index = (
            joint.parts[i],
            independent.parts[i],
            indices[is_observed[:, i], i],
        )
        rows, moments = _get_central(separate_part.posterior).leave_one_out(
            _locate_rows(separate_part, present[:, i], scored)
        )
        y = _to_target_units(separate_part, rows.X, rows.y[:, 0])
        missing = np.sqrt(1 - present[:, i].mean())
        weights.append(1 / present.shape[1] + missing)
        separate, by_row, by_value = (
            np.mean((_to_target_units(fitted, rows.X, mean) - y) ** 2)
            + NEGLIGIBLE_SQUARED_ERROR * y.var()
            + 1e-300
            for fitted, mean in (
                (separate_part, moments.mean[:, 0]),
                (joint_part, without_row[is_observed[:, i], i]),
                (joint_part, posterior.leave_one_out(index)[1].mean[:, 0]),
            )
        )
        logs.append(np.log((1 - missing) * by_row + missing * by_value) - np.log(separate))
    return float(np.exp(np.average(logs, weights=weights) / 2))


def _to_target_units(fitted: FittedGP, X: Array, values: Array) -> Array:
    y = restore_targets(fitted, X, values)
    return fitted.transform.clip_to_bounds(y) if fitted.transform else y


def _fit_basis(config: FitConfig, targets: list[Dataset], present: Array) -> OutputBasis:
    """Return the principal components. Missing values are imputed from the leading ones."""
    # Only a requested logarithm applies, as powers of low-rank outputs are not low in rank.
    config = replace(config, transform="bounds") if config.transform == "auto" else config
    transforms = [select_transform(config, data) for data in targets]
    y = stack_targets(targets, present)[:: 1 + len(present) // config.thresholds.pilot_rows]
    basis = OutputBasis(transforms, np.zeros(1), np.ones(1), np.empty(0))
    z, is_observed = basis.standardize_targets(y), ~np.isnan(y)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    centre = np.nansum(z, axis=0) / counts
    std = np.sqrt(np.nansum((z - centre) ** 2, axis=0) / counts)
    scale = np.where(std > 1e-12 * np.abs(centre), std, np.maximum(np.abs(centre), 1.0))
    filled = z = np.where(is_observed, (z - centre) / scale, 0.0)
    max_rank = _count_components(present, round_count := config.thresholds.max_components)
    for rank in np.geomspace(1, max_rank, 1 if is_observed.all() else round_count):
        left, values, right = np.linalg.svd(filled, full_matrices=False)
        shrunk = np.maximum(values - np.append(values, 0)[int(rank)] ** 2 / (values + 1e-300), 0)
        filled = np.where(is_observed, z, left * shrunk @ right)
    is_nonzero = values > 1e-7 * values[0]
    return OutputBasis(
        transforms, centre, scale, (right.T * values)[:, is_nonzero] / np.sqrt(len(z))
    )


def _count_components(present: Array, limit: int) -> int:
    return max(
        1,
        min(
            limit,
            len(present) - 1,
            present.shape[1] // (1 if present.all() else 2),
        ),
    )


def _fit_components(
    config: FitConfig,
    basis: OutputBasis,
    targets: list[Dataset],
    present: Array,
    create_context: Callable[[], FitContext],
) -> Outputs:
    """Fit components until successive ones are unpredictable, or the rest are negligible."""
    config = replace(config, transform="none", should_calibrate=False)
    thresholds = config.thresholds
    max_count = _count_components(present, thresholds.max_components)
    variances, parts, error, miss_count = (basis.loadings**2).sum(axis=0), [], 0.0, 0
    for i, rows in enumerate(basis.build_component_rows(targets, present, max_count)):
        parts.append(fitted := fit_gp(config, rows, create_context()))
        assert fitted.posterior.data is not None
        scored = create_context().rng.permutation(len(fitted.posterior.data))[
            : thresholds.scored_rows[1]
        ]
        held_out, moments = fitted.posterior.leave_one_out(scored)
        unexplained = np.mean((held_out.y - moments.mean) ** 2) / (np.mean(held_out.y**2) + 1e-300)
        error += variances[i] * min(unexplained, 1.0)
        miss_count = miss_count + 1 if unexplained > (1 - thresholds.min_gain) ** 2 else 0
        if getattr(config.likelihood, "noise_std", None) == 0:  # What is left out would be noise.
            if variances[i + 1 :].sum() < _ROUNDING_FRACTION * variances.sum():
                break
        elif miss_count > 1 or variances[i + 1 :].sum() < thresholds.min_gain * error:
            break
    return Outputs(parts, basis=basis, component_count=max_count)
