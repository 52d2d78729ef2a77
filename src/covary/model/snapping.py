"""Rounding errors in the numeric inputs that a kernel tests for equality."""

import numpy as np

from covary.compute import Array
from covary.compute.threads import map_columns, map_row_blocks
from covary.kernels import Kernel

_RELATIVE_TOLERANCE = 2e-7  # It covers a float32 copy.


class Snapper:
    """Moves an input to a training value from which it differs only by rounding."""

    def __init__(self, kernel: Kernel, X: Array) -> None:
        terms = [term for term in kernel.get_terms() if term.columns is not None]
        equal, numeric = (
            {
                column
                for term in terms
                if bool(term.is_categorical) is kind
                for column in term.columns
            }
            for kind in (True, False)
        )

        def build_table(column: int) -> tuple[int, Array, Array, Array]:
            values = np.unique(X[:, column])
            tolerances = _RELATIVE_TOLERANCE * np.maximum(np.abs(values), 0.1 * np.ptp(values))
            # Large identifiers differ by little, so the neighbouring values limit it too.
            gaps = np.diff(values, prepend=-np.inf, append=np.inf)
            tolerances = np.minimum(tolerances, np.minimum(gaps[1:], gaps[:-1]) / 4)
            return column, values[:-1] + gaps[1:-1] / 2, values, tolerances

        self._tables = map_columns(build_table, sorted(equal & numeric), len(X))

    def snap_inputs(self, X: Array) -> Array:
        """`X` is not modified."""
        if not self._tables:
            return X
        return map_row_blocks(lambda rows: self._snap_block(X[rows]), len(X))

    def _snap_block(self, X: Array) -> Array:
        snapped = X
        for column, midpoints, values, tolerances in self._tables:
            indices = midpoints.searchsorted(x := X[:, column])
            distances = np.abs(values[indices] - x)
            if np.count_nonzero(is_near := (distances > 0) & (distances <= tolerances[indices])):
                snapped = X.copy() if snapped is X else snapped
                snapped[is_near, column] = values[indices[is_near]]
        return snapped
