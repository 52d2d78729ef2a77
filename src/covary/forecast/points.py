"""Where a series is observed or predicted."""

from dataclasses import dataclass

from covary.compute import Array


@dataclass(frozen=True)
class Points:
    """Times; the same on the model's axis; and the (rows, covariates) values at them."""

    times: Array
    x: Array
    X: Array

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Array | slice) -> Points:
        return Points(self.times[rows], self.x[rows], self.X[rows])
