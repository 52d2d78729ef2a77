"""The exact GP on one input, by Kalman filtering (Hartikainen and Särkkä 2010)."""

from functools import partial

import numpy as np

from covary.compute import Array
from covary.compute.factor import NotPositiveDefiniteError
from covary.core.dataset import Dataset
from covary.core.settings import check_range
from covary.gp import GP
from covary.inference.base import Method
from covary.inference.state_space.posterior import StateSpacePosterior
from covary.kernels.state_space_form import NoStateSpaceError


class StateSpace(Method):
    """Exact inference on one input column, with time and memory linear in the row count.

    It supports `Matern`, `Periodic`, `Harmonics`, `Linear`, `Constant` and `RandomWalk` kernels,
    and their sums and products. A model stores its training rows.

    Parameters
    ----------
    tolerance : float
        The maximum fraction of a `Periodic` kernel's variance lost by truncating its cosine series.
    """

    tolerance: float = 1e-10

    def __post_init__(self) -> None:
        check_range("tolerance", self.tolerance, 1e-14, 1)

    def objective(self, gp: GP, data: Dataset) -> tuple[float, Array]:
        objective_without_basis = partial(self.objective, gp.replace(basis=None))
        try:
            posterior = self.condition(gp, data)
        except NoStateSpaceError as error:  # Make the optimiser reject this step.
            raise NotPositiveDefiniteError(str(error)) from error
        value = posterior.log_evidence
        if gp.basis and posterior.coefficients:
            grad_gain = posterior.coefficients.compute_gain_gradient(
                objective_without_basis, data, gp.basis(data.X)
            )
            return value, objective_without_basis(data)[1] + grad_gain
        grad_kernel, grad_noise = posterior.smoother.compute_gradient()
        grad_variance = float(grad_noise @ data.relative_noise_variance[posterior.order])
        grad_variance += gp.gaussian.compute_replicate_log_density(data)[1]
        return value, np.append(grad_kernel, gp.gaussian.apply_chain_rule(grad_variance))

    def _check_inputs(self, data: Dataset) -> None:
        if data.X.shape[1] != 1:
            raise ValueError(
                f"StateSpace takes one input, not {data.X.shape[1]}; use method='auto'"
            )

    def check_support(self, gp: GP, data: Dataset) -> None:
        """Raise unless there is one input, and the kernel has a state-space form."""
        self._check_inputs(data)
        gp.kernel.waves(self.tolerance)

    def condition(self, gp: GP, data: Dataset) -> StateSpacePosterior:
        self._check_inputs(data)
        return StateSpacePosterior(gp, data, self.tolerance).finish_conditioning()
