"""An estimator's settings, as a fit reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from covary.auto.default_kernel import has_hierarchical_prior
from covary.auto.geography import Geography
from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.inference import SVGP, Exact, Method, Sparse, StateSpace, Vecchia
from covary.kernels import Kernel
from covary.likelihoods import Binomial, Likelihood, Ordinal, StudentT
from covary.likelihoods.additive import NormalNoise
from covary.likelihoods.counts import CountLikelihood

type Bounds = Literal["auto"] | tuple[float, float] | None
METHODS: dict[str, type[Method]] = {
    "exact": Exact,
    "sparse": Sparse,
    "statespace": StateSpace,
    "svgp": SVGP,
    "vecchia": Vecchia,
}


def resolve_method(method: str | Method) -> Method | None:
    """Return a new object for `method`, or None for "auto"."""
    if isinstance(method, Method):
        return method.replace()
    if isinstance(method, str):
        method = method.replace("_", "").replace("-", "")
    if not isinstance(method, str) or method not in ("auto", *METHODS):
        raise ValueError(
            f"method must be one of 'auto', {', '.join(map(repr, METHODS))}, or an object from "
            f"covary.methods, not {method!r}"
        )
    return None if method == "auto" else METHODS[method]()


@dataclass(frozen=True)
class FitConfig:
    """The settings, with what the encoding of the columns found.

    Attributes
    ----------
    categorical : the indices of the inputs that hold category codes.
    has_labels : whether the targets are classes, as columns of 0 and 1.
    is_literal : fixes the mean at its least-squares estimate, and merges no repeated rows.
    transform : of the target: "auto", "none" or "log"; or "bounds", for bounds with no power.
    bounds : of the target: "auto", None, or a lower and an upper one, which may be infinite.
    inputs : their names, for the default kernel to record.
    time_input : the index of the input that most likely measures time.
    group_count : the number of last inputs that hold groups. Predictions are for new ones.
    should_calibrate : whether predictions may be corrected by held-out errors.
    """

    kernel: Kernel | None
    method: str | Method
    likelihood: Likelihood
    mean: str | Callable[[Array], Any]
    optimize: bool
    categorical: Sequence[int] = ()
    has_labels: bool = False
    is_literal: bool = False
    transform: str = "none"
    inputs: Sequence[str] = ()
    geography: Geography | None = None
    time_input: int | None = None
    group_count: int = 0
    should_calibrate: bool = True
    bounds: Bounds = "auto"
    thresholds: Thresholds = field(default_factory=Thresholds)

    def select_group_input(self, X: Array) -> int | None:
        """Return the index of the input with the fewest groups, by which rows are held out."""
        indices = range(X.shape[1] - self.group_count, X.shape[1])
        counts = {index: len(np.unique(X[:, index])) for index in indices}
        return min((i for i in indices if counts[i] > 1), key=counts.__getitem__, default=None)

    @property
    def is_default(self) -> bool:
        """Whether to fit the default model, and not a given kernel or one Matérn."""
        likelihood = self.likelihood
        is_supported = isinstance(likelihood, Binomial | CountLikelihood | Ordinal | StudentT) or (
            isinstance(likelihood, NormalNoise) and likelihood.noise_std != 0
        )
        return (
            self.method == "auto"
            and is_supported
            and (self.kernel is None or has_hierarchical_prior(self.kernel))
            and self.optimize
            and not self.is_literal
        )
