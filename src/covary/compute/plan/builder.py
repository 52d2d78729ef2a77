"""The builder API to which a kernel is lowered, and the assembly of its `KernelPlan`."""

from collections.abc import Callable, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.formulas import (
    CATEGORICAL_METRICS,
    MAPS,
    METRICS,
    PROFILES,
    Formula,
    apply_identity,
)
from covary.compute.plan.kernel_plan import Derivation, KernelPlan


class Coefficient(NamedTuple):
    """scale · value[index] ** power, where the values are 1, the parameters, and any derived ones.

    The fields are numbers, or arrays that broadcast together.
    """

    slot: Any = 0
    power: Any = 1.0
    scale: Any = 1.0

    def raise_to(self, power: float, scale: Any = 1.0) -> Coefficient:
        """Return `scale` times this parameter to the `power`."""
        return Coefficient(self.slot, power, scale)

    def multiply_scale(self, scale: Any) -> Coefficient:
        return self._replace(scale=self.scale * scale)

    def select_entries(self, indices: Array) -> Coefficient:
        """Index a per-column parameter. A shared one is returned as it is."""
        return self._replace(slot=self.slot[indices]) if np.size(self.slot) > 1 else self


ONE = Coefficient()


class Factor(NamedTuple):
    """amplitude · profile(Σ metric, shape), summed over the features from `start` to `stop`."""

    metric: Formula
    profile: Formula
    start: int
    stop: int
    amplitude: Coefficient
    shape: Coefficient


type Expression = list[tuple[Factor, ...]]  # A sum of products.


def multiply_expressions(expressions: Sequence[Expression]) -> Expression:
    return [tuple(chain.from_iterable(terms)) for terms in product(*expressions)]


def _stack_columns(columns: Sequence[Any], count: int) -> Array:
    """Return numbers or (count,) arrays as the columns of a table."""
    table = np.empty((count, len(columns)))
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


class PlanBuilder:
    """A slot holds one number for each point. The first slots are the `inputs`."""

    def __init__(self, column_count: int, parameter_count: int) -> None:
        self.inputs = np.arange(column_count)
        self._slot_count, self._next_parameter = column_count, 1
        self._value_count, self._parameter_count = 1 + parameter_count, parameter_count
        self._derivations: list[Derivation] = []
        self._stages = [np.empty((0, 10))]
        self._features, self._feature_count = [np.empty((0, 5))], 0

    def add_parameter(self, size: int) -> Coefficient:
        """Allocate the next `size` entries of the parameter vector."""
        self._next_parameter += size
        return Coefficient(np.arange(self._next_parameter - size, self._next_parameter))

    def derive_values(
        self, function: Callable[[Array], tuple[Array, Array]], parameter: Coefficient, count: int
    ) -> Coefficient:
        """`function` takes the parameter, and returns `count` values and their Jacobian."""
        self._derivations.append(Derivation(function, parameter.slot, self._value_count))
        self._value_count += count
        return Coefficient(np.arange(self._value_count - count, self._value_count))

    def add_slots(self, count: int) -> Array:
        """Return new slots, which start at zero."""
        self._slot_count += count
        return np.arange(self._slot_count - count, self._slot_count)

    def add_map(
        self,
        formula: Formula,
        sources: Array,
        coefficient: Coefficient = ONE,
        constants: Sequence[Any] = (),
        *,
        targets: Array | None = None,
        centre: bool = False,
    ) -> Array:
        """Add `formula` of each of `sources` to the `targets`, by default new slots; return those.

        With `centre`, the first constant of a map of an input is an origin near the points. That
        suits features that are only differenced, as large offsets then lose no precision.
        """
        targets = self.add_slots(len(sources)) if targets is None else targets
        is_centred = centre and sources < len(self.inputs)
        operation = MAPS.index(formula), sources, targets, is_centred
        columns = *operation, *constants, *[0.0] * (3 - len(constants)), *coefficient
        self._stages.append(_stack_columns(columns, len(sources)))
        return targets

    def add_features(
        self, slots: Array, weights: Coefficient = ONE, is_label: bool = False
    ) -> None:
        self._features.append(_stack_columns((slots, is_label, *weights), len(slots)))
        self._feature_count += len(slots)

    def add_factor(
        self,
        metric: Formula,
        slots: Array,
        profile: Formula = apply_identity,
        *,
        amplitude: Coefficient = ONE,
        shape: Coefficient = ONE,
        weights: Coefficient = ONE,
    ) -> Expression:
        """Return one factor of the features in `slots`. Categorical metrics read the `weights`."""
        start = self._feature_count
        self.add_features(slots, weights, metric in CATEGORICAL_METRICS)
        return [(Factor(metric, profile, start, self._feature_count, amplitude, shape),)]

    def build_plan(self, expression: Expression) -> KernelPlan:
        table: list[tuple[int, ...]] = []
        for term in expression:
            first = len(table)
            table += [
                (
                    METRICS.index(f.metric),
                    PROFILES.index(f.profile),
                    f.start,
                    f.stop,
                    first,
                    first + len(term),
                )
                for f in term
            ]
        factors = list(chain.from_iterable(expression))
        scalars = [
            _stack_columns(coefficient, 1)
            for coefficient in (*(f.amplitude for f in factors), *(f.shape for f in factors))
        ]
        stages, features = np.concatenate(self._stages), np.concatenate(self._features)
        slots, powers, scales = np.concatenate([stages[:, 7:], *scalars, features[:, 2:]]).T.copy()
        return KernelPlan(
            operations=stages[:, :4].astype(np.int64),
            constants=stages[:, 4:7].copy(),
            stage_ends=np.cumsum([len(stage) for stage in self._stages]).tolist(),
            slot_count=self._slot_count,
            outputs=features[:, 0].astype(np.int64),
            is_label=features[:, 1].astype(bool),
            factors=np.array(table, dtype=np.int64).reshape(-1, 6),
            parameter_count=self._parameter_count,
            derivations=self._derivations,
            value_indices=slots.astype(np.int64),
            powers=powers,
            scales=scales,
        )
