"""What is measured of a run: its goals, the limits on it, and the results as they are told."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.settings import check_choice
from covary.suggest.constraints import Constraint

FAILED = "failed"
MOST_GOALS = 6
_SPREADS, _SIZES, _EARLY_RUNS = 1000.0, 100.0, 8


@dataclass(frozen=True)
class Outcome:
    """`goal` is "min", "max", "explore", a value to aim at, or None if there are only limits."""

    name: str
    goal: str | float | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def target(self) -> float | None:
        return None if isinstance(self.goal, str | None) else self.goal

    @property
    def sign(self) -> int:
        """The factor that makes high values bad, or 0 if both ends are."""
        if self.goal is None:
            return (self.high < math.inf) - (self.low > -math.inf)
        return {"min": 1, "max": -1}.get(str(self.goal), 0)

    def loss(self, y: Array) -> Array:
        return self.sign * y if self.target is None else np.abs(y - self.target)

    def diverged(self, y: Array) -> Array:
        """Which results are infinite, or lie beyond a gap that dwarfs all the better ones.

        Some early runs must be among the better ones, or they are just the search closing in.
        """
        wild, finite = np.isinf(y), np.isfinite(y)
        if finite.sum() > 3 and self.goal != "explore":
            loss = self.loss(y) if self.sign or self.target is not None else np.abs(y)
            order, early = np.argsort(loss[finite]), np.sort(loss[finite][:_EARLY_RUNS])
            ordered = loss[finite][order]
            limits = [abs(end) for end in (self.low, self.high) if math.isfinite(end)]
            size = np.maximum(
                np.maximum.accumulate(np.abs(y[finite][order])), max(limits, default=0)
            )
            spread, gaps = ordered[:-1] - ordered[0], np.diff(ordered)
            wide = (spread > 0) & (gaps > _SPREADS * spread) & (gaps > _SIZES * size[:-1])
            wide &= ordered[:-1] >= max(early[1], ordered[2])
            wild |= loss > np.append(ordered[:-1][wide], np.inf)[0]
        return np.asarray(wild)


def _goal(value: Any, choices: Sequence[str]) -> str | float:
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    check_choice("goal, if it is not a value to aim at,", value, choices)
    return str(value)


def outcomes_of(goal: Any, limits: Sequence[Constraint], variables: Sequence[str]) -> list[Outcome]:
    """Return the goals, and then the outcomes that only have limits. A lone goal's name is ""."""
    if not isinstance(goal, Mapping):
        found = {"": Outcome("", _goal(goal, ("explore", "min", "max")))}
    elif not 0 < len(goal) <= MOST_GOALS:
        raise ValueError(f"a campaign takes 1 to {MOST_GOALS} goals, not {len(goal):,}")
    else:
        choices = ("min", "max") if len(goal) > 1 else ("explore", "min", "max")
        found = {str(name): Outcome(str(name), _goal(own, choices)) for name, own in goal.items()}
    if both := set(found) & set(variables):
        raise ValueError(f"{both.pop()!r} is a goal, so it cannot be a variable of the space")
    for limit in limits:
        name = next(name for name in limit.weights if name not in variables)
        if "" in found or len(limit.weights) > 1 or limit.equal:
            raise ValueError(
                f"in {limit.text!r}, {name!r} is not among the variables "
                f"({', '.join(variables[:20])}). "
                "A measured outcome can have a limit if it stands alone, with <= or >=, and the "
                "goal has a name, as in goal={'strength': 'max'}"
            )
        own, value = found.get(name, Outcome(name)), limit.bound / limit.weights[name]
        ends = (
            {"high": min(own.high, value)}
            if limit.weights[name] > 0
            else {"low": max(own.low, value)}
        )
        found[name] = own = replace(
            own, low=ends.get("low", own.low), high=ends.get("high", own.high)
        )
        if not own.low < own.high:
            raise ValueError(f"no value of {name!r} lies between its limits")
    return list(found.values())


def _value(value: Any) -> Any:
    """Return a float, a label, FAILED, or None for a result that is not in yet."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, str):
        try:
            return _value(float(value))
        except ValueError:
            return FAILED if value.strip().lower() == FAILED else value.strip() or None
    if value is None or isinstance(value, bool):
        return value
    if str(value) == "<NA>":
        return None
    if not isinstance(value, Real):
        raise ValueError(f"a result must be a number, a label, None or 'failed', not {value!r}")
    return None if math.isnan(value) else float(value)


def by_name(row: Any) -> Any:
    """Return a pandas row, whose index is names, as a dictionary; and anything else as it is."""
    named = hasattr(row, "iloc") and row.ndim == 1 and all(isinstance(k, str) for k in row.index)
    return row.to_dict() if named else row


def result_of(given: Any, names: Sequence[str]) -> Any:
    """Return one run's result as `_value` does; for named outcomes, a dictionary of those."""
    given = by_name(given)
    if names == [""]:
        alone = isinstance(given, Mapping) and len(given) == 1
        return _value(next(iter(given.values())) if alone else given)
    if isinstance(given, Mapping):
        if set(names) - set(given) and (unknown := set(given) - set(names)):
            raise ValueError(
                f"a result has {unknown.pop()!r}, but the outcomes are {', '.join(names)}"
            )
        given = [given.get(name) for name in names]
    elif np.ndim(given) == 0:
        given = [given] * (len(names) if _value(given) in (None, FAILED) else 1)
    if len(values := list(map(_value, given))) != len(names):
        raise ValueError(f"each result needs a value, or None, for each of {', '.join(names)}")
    if FAILED in values:
        return FAILED
    if words := [value for value in values if isinstance(value, str | bool)]:
        raise ValueError(f"the result {words[0]!r} is not a number or 'failed'")
    return None if set(values) == {None} else dict(zip(names, values, strict=True))


def non_dominated(losses: Array) -> Array:
    """Return the places of the rows that no other row beats, in order of the first column."""
    order, kept = np.lexsort(losses.T[::-1]), []
    while len(order):
        kept.append(order[0])
        order = order[(losses[order] < losses[order[0]]).any(axis=1)]
    return np.array(kept, dtype=int)
