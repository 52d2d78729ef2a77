"""The kernels of a table that has coordinates."""

from collections.abc import Sequence
from typing import NamedTuple

from covary.kernels import Kernel, Matern, Place


class Geography(NamedTuple):
    """The inputs that run east and north. If the rows `circle` the globe, only `Place` can read
    their longitude without a jump."""

    columns: list[int]
    sphere: bool
    circle: bool

    def build_spatial_term(self, kernel: Kernel) -> Place:
        return Place(kernel, columns=self.columns, sphere=self.sphere)

    def apply_to_kernel(self, kernel: Kernel, n_inputs: int, categorical: Sequence[int]) -> Kernel:
        """Make a kernel that names no columns spatial, times a Matérn of other numbers."""
        if any(term.columns is not None or isinstance(term, Place) for term in kernel.get_terms()):
            return kernel
        others = sorted(set(range(n_inputs)) - {*self.columns, *categorical})
        spatial = self.build_spatial_term(kernel)
        return (
            spatial * Matern(variance=1.0, columns=others, fixed="variance") if others else spatial
        )
