"""The choice of learner and method, as a pure function of the data's shape and the settings.

Free memory may later refuse a plan, and never changes it.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from covary.auto.config import FitConfig, resolve_method
from covary.auto.thresholds import Thresholds
from covary.inference import SVGP, Exact, Method, Sparse, StateSpace, Vecchia
from covary.inference.inducing import InducingMethod
from covary.kernels import NNGP, Kernel
from covary.kernels.state_space_form import NoStateSpaceError
from covary.likelihoods import Gaussian


class DataShape(NamedTuple):
    """`row_count` is that of distinct rows, or of a whole stream."""

    row_count: int
    input_count: int
    is_streamed: bool = False


@dataclass(frozen=True)
class FitPlan:
    """How to learn the parameters, and how to condition on the rows.

    Attributes
    ----------
    reason : why `method` was chosen; empty if the user named it.
    is_adaptive : whether held-out rows then set the numbers of neighbours and inducing points.
    exact_learning_rows : if set, the MAP learner uses Exact on a sample of that many rows.
    uses_clusters : whether the stochastic learner sees only dense clusters of the rows.
    step_count : of the stochastic learner.
    pair_count : the pairs of batches in each of those steps, which run in parallel.
    tuning_weight : that of further steps on each row's true neighbours.
    mixture_pairs : the antithetic pairs of parameter draws that predictions are averaged over.
    tries_matern : whether one Matérn kernel competes with the default kernel.
    """

    learner: Literal["stochastic", "map", "svgp"]
    method: Method
    reason: str = ""
    is_adaptive: bool = False
    exact_learning_rows: int | None = None
    uses_clusters: bool = False
    step_count: int = 0
    pair_count: int = 1
    tuning_weight: float = 0.0
    mixture_pairs: int = 0
    tries_matern: bool = False

    def describe(self) -> list[str]:
        """Return the lines that `summary()` prints."""
        lines = [f"Chose {type(self.method).__name__}: {self.reason}."] if self.reason else []
        if self.exact_learning_rows:
            lines.append(
                f"Learned the parameters from a sample of {self.exact_learning_rows:,} rows."
            )
        return lines


def plan_fit(shape: DataShape, config: FitConfig, kernel: Kernel) -> FitPlan:
    """`kernel` is the user's, or the one that stands for none; only its structure is read."""
    if config.is_default:
        return plan_default(shape, config.thresholds)
    method = resolve_method(config.method)
    if shape.is_streamed:
        require_streaming(method or SVGP(), shape.row_count)
        plan = FitPlan("map", method) if method else FitPlan("map", SVGP(), "the rows are streamed")
    elif not isinstance(config.likelihood, Gaussian):
        plan = _plan_variational(shape, config, method)
    elif method:
        is_adaptive = isinstance(method, Vecchia) and method.n_neighbors is None
        plan = FitPlan("map", method, is_adaptive=is_adaptive)
    else:
        plan = _plan_gaussian(shape, config, kernel)
    return replace(plan, learner="svgp") if isinstance(plan.method, SVGP) else plan


def plan_default(shape: DataShape, thresholds: Thresholds) -> FitPlan:
    row_count, (small_steps, max_steps) = shape.row_count, thresholds.step_counts
    tuning_weight = 1 - thresholds.pool_rows / row_count
    pair_count = int(np.clip(row_count // thresholds.pool_rows, 1, thresholds.max_pair_count))
    plan = FitPlan(
        "stochastic",
        Exact(),
        _describe_exact(row_count),
        step_count=min(
            thresholds.tiny_table_steps + max(0, row_count - thresholds.tiny_table_rows),
            small_steps + row_count // thresholds.rows_per_step,
            max(max_steps // pair_count, thresholds.min_long_table_steps),
            max_steps,
        ),
        pair_count=pair_count,
        uses_clusters=shape.is_streamed or row_count > thresholds.max_unclustered_rows,
        tuning_weight=tuning_weight if tuning_weight > thresholds.min_gain else 0.0,
    )
    if row_count <= thresholds.max_exact_rows and not shape.is_streamed:
        return replace(
            plan,
            mixture_pairs=sum(row_count <= rows for rows in thresholds.max_mixture_rows),
            tries_matern=shape.input_count < row_count <= thresholds.batch_rows,
        )
    min_neighbours, max_neighbours = thresholds.neighbour_counts
    method = Vecchia(
        int(np.clip(row_count // thresholds.rows_per_neighbour, min_neighbours, max_neighbours)),
        likelihood_neighbors=min_neighbours,
        likelihood_rows=thresholds.scored_rows[0],
    )
    return replace(plan, method=method, reason=_describe_vecchia(row_count), is_adaptive=True)


def require_streaming(method: Method, row_count: int) -> None:
    if not isinstance(method, InducingMethod):
        raise ValueError(
            f"{type(method).__name__} needs all {row_count:,} rows in memory, and these are "
            "streamed; pass them as one table, or use method='svgp'"
        )


def has_small_state_space(kernel: Kernel, thresholds: Thresholds) -> bool:
    """Whether a kernel on one input has a state-space form with few enough states to be quick."""
    try:
        waves = kernel.fill_unit_defaults().waves(StateSpace.tolerance)
    except NoStateSpaceError:
        return False
    return len(waves) <= thresholds.max_state_space_waves


def _describe_exact(row_count: int) -> str:
    return f"{row_count:,} rows are few enough to need no approximation"


def _describe_vecchia(row_count: int) -> str:
    return f"{row_count:,} rows are too many for Exact"


def _plan_gaussian(shape: DataShape, config: FitConfig, kernel: Kernel) -> FitPlan:
    (row_count, input_count, _), thresholds = shape, config.thresholds
    is_long_series = input_count == 1 and row_count > thresholds.min_state_space_rows
    if is_long_series and has_small_state_space(kernel, thresholds):
        reason = "on one input, with this kernel, it is exact and linear in rows"
        return FitPlan("map", StateSpace(), reason)
    is_wide_network = input_count > thresholds.max_network_columns and any(
        isinstance(term, NNGP) for term in kernel.get_terms()
    )
    # Exact then factorises all the rows only once.
    is_cheap = is_wide_network or not config.optimize
    max_exact_rows = thresholds.pilot_rows if is_cheap else thresholds.max_given_exact_rows
    # Twice the rank, and a margin, span the kernel's features from any k-means centres.
    point_count = 2 * kernel.rank(input_count) + 10
    has_noise = getattr(config.likelihood, "noise_std", None) != 0
    is_long = row_count > (thresholds.max_exact_rows if config.optimize else max_exact_rows)
    if is_long and has_noise and point_count < min(row_count, thresholds.max_exact_rows):
        reason = "this kernel has so few features that inducing points span them"
        return FitPlan("map", Sparse(int(point_count), learn_inducing=False), reason)
    learning_rows = thresholds.exact_learning_rows
    sample_size = learning_rows if config.optimize and row_count > learning_rows else None
    if row_count <= max_exact_rows:
        return FitPlan("map", Exact(), _describe_exact(row_count), exact_learning_rows=sample_size)
    sample_size = sample_size if is_wide_network else None
    reason = _describe_vecchia(row_count)
    return FitPlan("map", Vecchia(), reason, is_adaptive=True, exact_learning_rows=sample_size)


def _plan_variational(shape: DataShape, config: FitConfig, method: Method | None) -> FitPlan:
    """Plan for a likelihood other than the Gaussian."""
    name, row_count, thresholds = (
        type(config.likelihood).__name__,
        shape.row_count,
        config.thresholds,
    )
    reason = f"{name} needs a variational posterior"
    match method:
        case Vecchia() | StateSpace():
            raise ValueError(
                f"{type(method).__name__} needs Gaussian noise; for {name}, use method='auto' or "
                "'svgp'"
            )
        case Exact():
            return FitPlan("map", Sparse(row_count), f"{reason}, here on all the rows")
        case Method():
            return FitPlan("map", method)
    if row_count > thresholds.sample_rows:
        reason = f"{reason}, and {row_count:,} rows need batches"
        return FitPlan("svgp", SVGP(thresholds.sparse_point_counts[1]), reason)
    return FitPlan("map", Sparse(), reason, is_adaptive=True)
