"""The text of `summary()`, and its HTML form for notebooks."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from covary.auto.default_kernel import has_hierarchical_prior
from covary.compute import Array
from covary.core.formatting import format_count, format_number
from covary.estimators.coordinates import Coordinates
from covary.kernels import (
    Additive,
    Categorical,
    Laplace,
    Linear,
    Matern,
    Nugget,
    Place,
    RationalQuadratic,
)
from covary.kernels.warped import InputMap
from covary.model.fitted import FittedGP

_MAX_COEFFICIENTS, _MAX_COLUMNS = 12, 15
_TERM_DESCRIPTIONS = {
    RationalQuadratic: "smooth interactions",
    Laplace: "rough interactions",
    Categorical: "interactions of categories",
    Matern: "further interactions",
    Nugget: "noise that outputs share",
    Linear: "a trend in each column",
    Additive: "a curve for each column",
}


def describe_fit(
    fitted: FittedGP, inputs: Sequence[str], coefficients: Mapping[str, Any] | None = None
) -> list[str]:
    """Return the summary lines for the method, kernel, likelihood, mean and fit result."""
    return [
        f"Method: {fitted.result.method!r}",
        *_describe_kernel(fitted, inputs),
        f"Likelihood: {fitted.likelihood!r}",
        *([_describe_mean(**coefficients)] if coefficients else []),
        *describe_fit_result(fitted),
    ]


def _describe_kernel(fitted: FittedGP, inputs: Sequence[str]) -> list[str]:
    """Return the kernel's lines. The default has many parameters, so list only each term's std."""
    terms = fitted.kernel.get_terms()
    ranges = [_describe_range(term) for term in terms if isinstance(term, Place)]
    is_default = has_hierarchical_prior(fitted.kernel) or (
        isinstance(terms[0], Place) and terms[0].inputs
    )
    if not (is_default and fitted.result.history.size):
        return [f"Kernel: {fitted.kernel!r}", *ranges]
    lines = ["Kernel: these parts, with their prior standard deviations; see kernel_ for the rest."]
    spatial_terms = [
        inner_term
        for term in terms
        if isinstance(term, Place)
        for inner_term in term.kernel.get_terms()
    ]
    for term in terms:
        if (
            isinstance(term, InputMap)
            or term in spatial_terms
            or "variance" in term.get_fixed_names()
        ):
            continue
        input_names, variance = np.array(inputs)[term.selection], np.ravel(term.variance)
        name = (
            "an offset for each level"
            if getattr(term, "levels", False)
            else _TERM_DESCRIPTIONS.get(type(term), "a part")
        )
        largest_input_text = (
            f", most for {input_names[variance.argmax()]}" if len(variance) > 1 else ""
        )
        lines.append(
            f"  {type(term).__name__}, {name}: {np.sqrt(variance.sum()):.3g}{largest_input_text}"
        )
    return lines + ranges


def _describe_range(term: Place) -> str:
    longest, shortest, bearing = term.ranges()
    n_features, unit = (3, " km") if term.sphere else (2, "")
    std = math.sqrt(term.kernel(np.zeros((1, n_features)))[0, 0])
    range_text = f"{format_number(longest, 3)}{unit}"
    if longest > 1.05 * shortest:
        range_text += (
            f" along {bearing:.0f}° from north, and {format_number(shortest, 3)}{unit} across"
        )
    kinds = " + ".join(
        f"{type(inner_term).__name__} {getattr(inner_term, 'nu', '')}".strip()
        for inner_term in term.kernel.get_terms()
    )
    return f"  Place, {kinds}: {std:.3g}" + (
        f", with a range of {range_text}" if math.isfinite(longest) else ""
    )


def describe_coordinates(coordinates: Coordinates | None) -> list[str]:
    if coordinates is None:
        return []
    geometry = "on the sphere" if coordinates.sphere else "on a plane"
    return [f"{' and '.join(map(repr, coordinates.names))} are one place, {geometry}."]


def _describe_mean(name: list[str], mean: Array, std: Array) -> str:
    """Format the intercept and the top coefficients by |mean| / std, up to _MAX_COEFFICIENTS."""
    if mean.ndim > 1:
        name = [
            f"{coefficient} of class {i + 1}" for i in range(mean.shape[1]) for coefficient in name
        ]
        mean, std = mean.T.ravel(), std.T.ravel()
    order = 1 + np.argsort(-np.abs(mean[1:]) / np.maximum(std[1:], 1e-300), kind="stable")
    shown = sorted([0, *order[: _MAX_COEFFICIENTS - 1]])
    listed = ", ".join(f"{name[i]} {mean[i]:.4g} ± {std[i]:.2g}" for i in shown)
    omitted_count = len(mean) - len(shown)
    return f"Mean: {listed}" + (
        f", and {omitted_count:,} more in mean_coefficients_" if omitted_count else ""
    )


def describe_fit_result(fitted: FittedGP) -> list[str]:
    kind = fitted.posterior.evidence_kind
    lines = [f"Log marginal likelihood: {fitted.log_evidence:,.2f} ({kind})", *fitted.notes]
    if fitted.result.converged is False:
        lines.append("The optimiser stopped before it converged.")
    return lines


def format_ranking(names: Sequence[str], importances: Array, relevances: Array) -> list[str]:
    """Return the lines of a table of the columns, the most important first."""
    shown, omitted = np.split(np.argsort(-importances, kind="stable"), [_MAX_COLUMNS])
    width = max(len(name) for name in ("Column", *(names[i] for i in shown)))
    lines = [f"{'Column':<{width}}  Importance  ARD relevance"] + [
        f"{names[i]:<{width}}  {importances[i]:10.3f}  {relevances[i]:13.3g}" for i in shown
    ]
    if len(omitted):
        lines.append(
            f"{format_count(len(omitted), 'more column')}, "
            f"together {importances[omitted].sum():.3f}; "
            "feature_importances_ has them all."
        )
    return lines


def format_html(text: str, names: Sequence[str], importances: Array) -> str:
    """Return the summary with a bar for each of the most important columns."""
    title, *lines = text.splitlines()
    items = "".join(f"<li>{escape(line)}</li>" for line in lines if line)
    rows = "".join(
        f'<tr><td>{escape(names[i])}</td><td><meter value="{importances[i]:.3f}"></meter> '
        f"{importances[i]:.1%}</td></tr>"
        for i in np.argsort(-importances, kind="stable")[:20]
    )
    header = "<tr><th>Column</th><th>Importance</th></tr>" if rows else ""
    return f"<div><b>{escape(title)}</b><ul>{items}</ul><table>{header}{rows}</table></div>"
