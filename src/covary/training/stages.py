"""Each method's objective on a subsample of rows, as a `Stage` of the MAP learner."""

from functools import partial

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference import Exact, StateSpace
from covary.inference.inducing import CollapsedBound
from covary.inference.optimum import optimize_q
from covary.inference.variational import InducingPoints
from covary.training.map_learner import BRIEF, Stage, StoppingRule
from covary.training.optimize import Objective
lazy from covary.inference.vecchia.conditionals import ConditioningSets
lazy from covary.inference.vecchia.metrics import build_metrics
lazy from covary.inference.vecchia.ordering import build_ordered_sets

_RUN_COUNT = 10
_POOL_RATIO = 50  # Neighbours come from this many times the scored rows, which bounds a search.
# float32 serves if it changes the log likelihood of this many groups by under this many nats.
_PRECISION_GROUPS, _PRECISION_TOLERANCE = 256, 0.25
_MIN_SINGLE_PRECISION_ROWS = 1000


def count_pilot_rows(row_count: int, parameter_count: int, min_rows: int) -> int:
    """Return a third of the rows, with four for each parameter; or all, if that saves little."""
    min_rows = max(min_rows, 4 * parameter_count)
    return row_count if row_count < 2 * min_rows else max(min_rows, row_count // 3)


def build_exact_stage(rows: Dataset, rule: StoppingRule) -> Stage:
    objective = partial(Exact().objective, data=rows)
    return Stage(len(rows), lambda _: objective, partial(Exact().compute_evidence, data=rows), rule)


def build_state_space_stage(method: StateSpace, rows: Dataset, rule: StoppingRule) -> Stage:
    def compute_score(gp: GP) -> float:
        return method.condition(gp, rows).log_evidence

    return Stage(len(rows), lambda _: partial(method.objective, data=rows), compute_score, rule)


def build_sparse_stage(Z: Array, rows: Dataset, rule: StoppingRule) -> Stage:
    """`Z` is the inducing points, which stay fixed."""

    def compute_score(gp: GP) -> float:
        return optimize_q(InducingPoints(gp, Z), gp.likelihood, rows, tolerance=1.0)[1]

    return Stage(
        len(rows), lambda _: CollapsedBound(Z, rows, rule.tolerance / 2), compute_score, rule
    )


def build_vecchia_stage(inputs: DistinctInputs, neighbour_count: int, row_count: int) -> Stage:
    """Score about `row_count` of the shuffled `inputs`, each given its nearest earlier ones."""
    k = max(1, min(neighbour_count, len(inputs) - 1))

    def build_groups(gp: GP) -> ConditioningSets:
        X = inputs.X[: _POOL_RATIO * row_count]
        members = build_ordered_sets(X, build_metrics(gp.kernel, X), k, row_count)[0]
        if len(inputs) < _MIN_SINGLE_PRECISION_ROWS:
            return ConditioningSets(inputs, members)
        single, double = (
            ConditioningSets(
                inputs, members[:_PRECISION_GROUPS], dtype
            ).compute_log_likelihood_value(gp)
            for dtype in ("float32", "float64")
        )
        is_single = abs(single - double) < _PRECISION_TOLERANCE
        return ConditioningSets(inputs, members, "float32" if is_single else "float64")

    def build_objective(gp: GP) -> Objective:
        return build_groups(gp).log_likelihood

    return Stage(
        min(row_count, len(inputs)),
        build_objective,
        lambda gp: build_groups(gp).compute_log_likelihood_value(gp),
        BRIEF,
    )


def thin_series(row_count: int, size: int, rng: np.random.Generator) -> Array:
    """Return about `size` indices: random ones for long scales, and runs for short scales."""
    if row_count <= 1.2 * size:
        return np.arange(row_count)
    run_length = size // (3 * _RUN_COUNT)
    starts = np.linspace(0, row_count - run_length, _RUN_COUNT).astype(int)
    runs = starts[:, None] + np.arange(run_length)
    return np.union1d(runs, rng.choice(row_count, size - runs.size, replace=False))
