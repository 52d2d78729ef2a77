"""The risk that the process changes after the rows' period, which no held-out row can show."""

from dataclasses import dataclass, replace

import numpy as np

from covary.compute import Array

# On later rows, the errors' scale varies between tables by about 30% of what the posterior expects.
# An unknown scale gives heavy tails, in proportion to the horizon. A quarter of the period on, this
# widens a 50% interval by 4%, and a 95% interval by 35%.
_TAIL_WEIGHT = 0.18
_FULL_HORIZON = 0.5  # As a fraction of the period: where drift has its full weight.


@dataclass(frozen=True)
class TrainingPeriod:
    """The least and the greatest time in the rows, whose index among the inputs is `column`."""

    column: int
    start: float
    end: float

    @classmethod
    def from_rows(cls, X: Array, column: int) -> TrainingPeriod | None:
        start, end = float(X[:, column].min()), float(X[:, column].max())
        return cls(column, start, end) if start < end else None

    def extend_to(self, X: Array) -> TrainingPeriod:
        times = np.append(X[:, self.column], [self.start, self.end])
        return replace(self, start=float(np.nanmin(times)), end=float(np.nanmax(times)))

    def compute_drift(self, X: Array) -> Array:
        """Return a (rows,) weight that rises from 0 at the period's ends to 1 far beyond them."""
        horizon = _FULL_HORIZON * (self.end - self.start)
        knots = self.start - horizon, self.start, self.end, self.end + horizon
        return np.asarray(np.interp(X[:, self.column], knots, (1.0, 0.0, 0.0, 1.0)))


def compute_drift_curve(scores: Array) -> Array:
    """Return what full drift adds to a standardised residual, at standard normal `scores`."""
    return np.asarray(_TAIL_WEIGHT * scores**3)
