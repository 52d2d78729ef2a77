"""The result of fitting one inference method."""

from dataclasses import dataclass

import numpy as np

from covary.compute import Array
from covary.gp import GP
from covary.inference import Method
from covary.inference.posterior import Posterior
from covary.training.optimize import Candidate


@dataclass(frozen=True)
class FitResult:
    """A posterior, with its training settings and history.

    Attributes
    ----------
    method : the inference method, with automatically chosen settings filled in.
    template : the model before learning. Parameters that it leaves unset have default priors.
    history : the objective at each step of the last stage of learning, scaled to all the rows.
    converged : whether that stage met its tolerance; None if nothing was learned.
    keeps_rows : whether the posterior holds training rows.
    variance_inflation : the small-sample correction factor on the learned variances.
    theta_factor : if learning gave a normal posterior over theta, the values, rows and columns of a
        sparse R, such that its covariance is R Rᵀ.
    """

    method: Method
    posterior: Posterior
    template: GP
    history: Array
    converged: bool | None = None
    keeps_rows: bool = True
    variance_inflation: float = 1.0
    theta_factor: tuple[Array, Array, Array] | None = None

    @classmethod
    def from_candidate(
        cls, method: Method, posterior: Posterior, best: Candidate, row_count: int
    ) -> FitResult:
        """Rescale the history of `best`, which may be from a subsample, to `row_count` rows."""
        history = np.array(best.history) * (row_count / (best.row_count or row_count or 1))
        return cls(method, posterior, best.template, history, best.converged)

    @property
    def gp(self) -> GP:
        return self.posterior.gp
