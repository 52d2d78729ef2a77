"""The base class of inference methods."""

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.settings import Settings
from covary.gp import GP
from covary.inference.posterior import Posterior


class Method(Settings):
    """An inference algorithm for a GP with given parameters. `data` is `GP.standardized`."""

    def objective(self, gp: GP, data: Dataset) -> tuple[float, Array]:
        """Return the log marginal likelihood, or its approximation, and its gradient."""
        raise NotImplementedError

    def condition(self, gp: GP, data: Dataset) -> Posterior:
        """Return the posterior of the latent function given `data`."""
        raise NotImplementedError
