"""The stochastic variational GP of Hensman, Fusi and Lawrence (2013)."""

from covary.core.settings import check_choice, check_count, check_range
from covary.inference.inducing import InducingMethod


class SVGP(InducingMethod):
    """Inducing points with an explicit q(u), trained on minibatches.

    A step costs O(batch_size · m² + m³), however many rows there are. Learned points are trained
    in stages, each with three times the points of the one before.

    Parameters
    ----------
    n_inducing : int, default 500
    inducing_points : (points, columns) array, optional
        In the inputs' units. By default they start from k-means.
    learn_inducing : bool, optional
        By default, points from k-means are learned and given points are held fixed.
    batch_size : int, optional
        By default 1,024, or three rows per inducing point if that is larger.
    natural_step : float in (0, 1], optional
        The first natural-gradient step on q(u); later ones are smaller. By default 0.15, or the
        batch's fraction of the rows if that is larger.
    learning_rate, momentum : float
        Adam's step and first-moment decay, for log parameters and for inducing points.
    max_steps : int, optional
        The maximum number of steps, over all stages. By default a stage takes enough steps for
        each point to be learned from many rows, whatever `batch_size` is.
    tol : float, optional
        A stage ends early when the last third of its steps so far has raised the bound by less
        than `tol` per row; by default 0.001, and less beyond 50 points. 0 disables early stopping.
    closing_pass : bool
        Whether to end with a pass over all rows for the optimal q(u).
    precision : "auto", "float32" or "float64"
        The dtype of computations on blocks of rows. "auto" uses float32 while periodic checks show
        that its bound and gradient match those in float64.
    """

    batch_size: int | None = None
    natural_step: float | None = None
    learning_rate: float = 0.04
    momentum: float = 0.9
    max_steps: int | None = None
    tol: float | None = None
    closing_pass: bool = True
    precision: str = "auto"

    def get_batch_size(self, n_points: int) -> int:
        """Return the batch size. Below 3 · `n_points` rows, factorisation would dominate a step."""
        return self.batch_size or max(1024, 3 * n_points)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_size", self.batch_size)
        check_count("max_steps", self.max_steps)
        if self.natural_step is not None:
            check_range("natural_step", self.natural_step, 0, 1, "(]")
        check_range("learning_rate", self.learning_rate, 0)
        check_range("momentum", self.momentum, 0, 1)
        if self.tol is not None:
            check_range("tol", self.tol, 0)
        check_choice("precision", self.precision, ("auto", "float32", "float64"))
