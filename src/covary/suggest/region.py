"""The runs that meet linear constraints on their variables, after rounding to their steps."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
lazy from scipy import linalg, optimize

from covary.compute import Array
from covary.suggest.constraints import Constraint
from covary.suggest.variables import Range, Variable

_TOLERANCE, _STRICT = 1e-11, 1e-7  # As shares of a constraint's size.
_WALKERS, _MOST_SOLVED, _SECONDS_TO_SOLVE = 1024, 8, 10.0


class Region:
    """A x ≤ b, or = b in the `equal` rows, where x is the `columns` of a run's codes."""

    def __init__(self, constraints: Sequence[Constraint], variables: Sequence[Variable]) -> None:
        named = {name for own in constraints for name in own.weights}
        self.columns = [i for i, v in enumerate(variables) if v.name in named]
        self.ranges = [v for v in variables if v.name in named and isinstance(v, Range)]
        if choices := named - {v.name for v in self.ranges}:
            raise ValueError(f"{choices.pop()!r} is not a number, so it cannot be in a constraint")
        self.low, self.high = np.array([(v.low, v.high) for v in self.ranges], dtype=float).T
        A = np.array([[own.weights.get(v.name, 0.0) for v in self.ranges] for own in constraints])
        size = np.abs(A) @ np.maximum(np.abs(self.low), np.abs(self.high)) + 1e-300
        self.A = A / size[:, None]
        self.b = np.array(
            [own.bound / s - _STRICT * own.strict for own, s in zip(constraints, size, strict=True)]
        )
        self.equal = np.array([own.equal for own in constraints])
        self.texts = list(dict.fromkeys(own.text for own in constraints))

    def _misses(self, excess: Array) -> Array:
        return np.asarray(np.where(self.equal, np.abs(excess), np.maximum(excess, 0)).sum(axis=-1))

    def holds(self, codes: Array, tolerance: float = _TOLERANCE) -> Array:
        return np.asarray(self._misses(codes[:, self.columns] @ self.A.T - self.b) <= tolerance)

    def _snapped(self, x: Array) -> Array:
        inside = np.clip(x, self.low, self.high).T
        return np.column_stack([v.snapped(own) for v, own in zip(self.ranges, inside, strict=True)])

    def repaired(self, codes: Array, rng: np.random.Generator) -> Array:
        """Return those runs that meet the constraints, or can by changing one variable at a time.

        Each change settles the worst constraint as far as it can, and is the one that misses least.
        """
        codes, x = codes.copy(), self._snapped(codes[:, self.columns])
        free, rows = np.isinf([v.count for v in self.ranges]), np.arange(len(x))
        for turn in range(2 * len(self.ranges) + 4 * len(self.b) + 4):
            excess = x[rows] @ self.A.T - self.b
            rows, excess = rows[unmet := self._misses(excess) > _TOLERANCE], excess[unmet]
            if not len(rows):
                break
            worst = np.where(self.equal, np.abs(excess), excess).argmax(axis=1)
            weights, gap = self.A[worst], excess[np.arange(len(rows)), worst, None]
            wanted = x[rows] - np.divide(gap, weights, out=0 * weights, where=weights != 0)
            moved = self._snapped(wanted)
            # A continuous value takes more digits where its usual ones would leave a miss.
            exact = np.clip(wanted, self.low, self.high)
            moved = np.where(
                free & (np.abs((moved - exact) * weights) > _TOLERANCE / 4) & (turn > 0),
                exact,
                moved,
            )
            after = self._misses(excess[:, None] + (moved - x[rows])[:, :, None] * self.A.T)
            after = np.where(moved == x[rows], np.inf, after + _TOLERANCE * rng.random(after.shape))
            best = after.argmin(axis=1)
            x[rows, best] = moved[np.arange(len(rows)), best]
        # Equalities that share variables are met together, by the continuous ones.
        unmet = self._misses(x @ self.A.T - self.b) > _TOLERANCE
        if unmet.any() and self.equal.any() and free.any():
            A, given = self.A[self.equal], codes[:, self.columns][unmet]
            near = np.where(free, given, self._snapped(given))
            near[:, free] -= (near @ A.T - self.b[self.equal]) @ np.linalg.pinv(A[:, free]).T
            x[unmet] = np.clip(near, self.low, self.high)
        codes[:, self.columns] = x + 0.0
        return np.asarray(codes[self.holds(codes)])

    def _solved(self, costs: Array, *, on_steps: bool) -> Array | None:
        """Return the point of least cost. It is x = offset + M z, with z whole for steps."""
        blocks, offset, most, picks = [], self.low.copy(), list[float](), []
        for i, v in enumerate(self.ranges):
            if on_steps and v.listed:
                picks.append(np.arange(len(v.listed)) + len(most))
                offset[i], own, top = 0.0, list(v.listed), [1.0] * len(v.listed)
            elif on_steps and v.step:
                own, top = [v.step], [v.count - 1]
            else:
                own, top = [v.high - v.low], [1.0]
            blocks.append([own])
            most += top
        M = linalg.block_diag(*blocks)
        whole = np.repeat(
            [on_steps and np.isfinite(v.count) for v in self.ranges],
            [len(own[0]) for own in blocks],
        )
        room = 1e3 * (self.b - self.A @ offset)  # Scaled, as the solver's tolerance is absolute.
        rules = [
            optimize.LinearConstraint(1e3 * self.A @ M, np.where(self.equal, room, -np.inf), room)
        ]
        rules += [
            optimize.LinearConstraint(np.isin(np.arange(len(most)), own), 1, 1) for own in picks
        ]
        found = optimize.milp(
            costs / (self.high - self.low + (self.high == self.low)) @ M,
            integrality=whole,
            bounds=optimize.Bounds(0, most),
            constraints=rules,
            options={"time_limit": _SECONDS_TO_SOLVE},
        )
        return None if found.x is None else np.asarray(offset + M @ found.x)

    @cached_property
    def anchors(self) -> Array:
        """Some runs' constrained values that meet everything. It is an error if there are none."""
        rng, anchors = np.random.default_rng(0), list[Array]()
        for _ in range(_MOST_SOLVED):
            if (x := self._solved(rng.standard_normal(len(self.ranges)), on_steps=True)) is None:
                break
            codes = np.zeros((1, max(self.columns) + 1))
            codes[:, self.columns] = x
            anchors.extend(self.repaired(codes, rng)[:, self.columns])
        if not anchors:
            steps = "steps" if self._solved(0 * self.low, on_steps=False) is not None else "ranges"
            raise ValueError(
                f"no run within the variables' {steps} meets {' and '.join(self.texts)}"
            )
        return np.array(anchors)

    @cached_property
    def _corners(self) -> Array:
        k = len(self.ranges)
        costs = np.vstack([-np.eye(k), np.random.default_rng(0).standard_normal((k + 4, k))])
        found = (self._solved(own, on_steps=False) for own in costs)
        return np.array([*self.anchors, *(own for own in found if own is not None)])

    @cached_property
    def _walkers(self) -> Array:
        rng = np.random.default_rng(0)
        start = rng.dirichlet(np.full(len(self._corners), 0.5), _WALKERS) @ self._corners
        return self._walked(start, 10 + 4 * len(self.ranges), rng)

    def _walked(self, x: Array, steps: int, rng: np.random.Generator) -> Array:
        """Hit-and-run, which tends to an even spread. It moves only along the corners' own span."""
        spans, eye = self._corners - self._corners.mean(axis=0), np.eye(len(self.ranges))
        scale = 1 / (self.high - self.low + (self.high == self.low))
        A = np.vstack([self.A[~self.equal], eye * scale, -eye * scale])
        b = np.concatenate([self.b[~self.equal], self.high * scale, -self.low * scale])
        for _ in range(steps):
            direction = rng.standard_normal((len(x), len(spans))) @ spans
            rate, room = direction @ A.T, np.maximum(b - x @ A.T, 0)
            reach = room / np.where(np.abs(rate) > 1e-8, rate, np.nan)
            back = np.max(reach, axis=1, where=rate < -1e-8, initial=-1e3)
            ahead = np.min(reach, axis=1, where=rate > 1e-8, initial=1e3)
            x = x + (back + (ahead - back) * rng.random(len(x)))[:, None] * direction
        return x

    def spread(self, codes: Array, rng: np.random.Generator) -> Array:
        """Return about as many runs that meet the constraints, keeping those that already do."""
        codes, outside = codes.copy(), np.flatnonzero(~self.holds(codes))
        if len(outside):
            x = self._walked(self._walkers[rng.integers(_WALKERS, size=len(outside))], 3, rng)
            codes[np.ix_(outside, self.columns)] = x
        if len(found := self.repaired(codes, rng)) > len(codes) // 10:
            return found
        codes[:, self.columns] = self.anchors[rng.integers(len(self.anchors), size=len(codes))]
        return np.vstack([found, codes])
