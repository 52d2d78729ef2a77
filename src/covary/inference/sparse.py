"""The variational bound with q(u) at its optimum: for Gaussian noise, that of Titsias (2009)."""

from covary.inference.inducing import InducingMethod


class Sparse(InducingMethod):
    """Inducing points with the optimal q(u); for Gaussian noise, one pass over the rows finds it.

    Parameters are learned on a sample of 40 rows for each point, and at least 10,000.

    Parameters
    ----------
    n_inducing : int, default 500
    inducing_points : (points, columns) array, optional
        In the inputs' units. By default they start from k-means.
    learn_inducing : bool, optional
        By default, points from k-means are learned and given points are held fixed.
    """
