"""What a learner is given: a model with unset parameters, and its standardized rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.training.context import FitContext
from covary.training.optimize import Candidate


@dataclass(frozen=True)
class Problem:
    """A `template` model, whose unset parameters start from `scales`.

    Attributes
    ----------
    choose_kernel : whether the user gave no kernel, so that its form may change.
    categorical : the indices of the inputs that hold category codes.
    """

    template: GP
    data: Dataset
    scales: Scales
    context: FitContext
    optimize: bool = True
    choose_kernel: bool = False
    categorical: Sequence[int] = ()

    @property
    def is_learning(self) -> bool:
        return self.optimize and not self.context.stop.requested

    @cached_property
    def space(self) -> ParameterSpace:
        return ParameterSpace(self.template, self.scales)

    @cached_property
    def start_gp(self) -> GP:
        """The template at its starting values."""
        gp: GP = self.space.build_model()
        return gp

    def build_start(self, template: GP | None = None, like: GP | None = None) -> Candidate:
        """Start from the data, or at the values of `like`, which has the same parameters."""
        return Candidate.from_template(template or self.template, self.scales, like)

    def scale_start(self, template: GP, lengthscale_multiplier: float, **scales: float) -> GP:
        """Return `template` at its starting values, with changes to the `Scales`."""
        changes: Any = {"lengthscale_multiplier": lengthscale_multiplier, **scales}
        gp: GP = ParameterSpace(template, replace(self.scales, **changes)).build_model()
        return gp

    def fix_mean(self) -> Problem:
        """Return the problem with the mean fixed at its least-squares estimate.

        StateSpace, Vecchia and SVGP then learn much faster, and on many rows it hardly moves the
        optimum.
        """
        return replace(self, template=self.template.replace(basis=None))

    def sample_rows(self, row_count: int) -> Dataset:
        return self.data.sample(row_count, self.context.rng)
