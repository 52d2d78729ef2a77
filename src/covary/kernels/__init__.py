"""Covariance functions. Combine them with `+` and `*`; `kernel(A, B)` is the kernel matrix."""

from covary.kernels.additive import Additive
from covary.kernels.base import Kernel, Product, Sum, Term
from covary.kernels.categorical import Categorical
from covary.kernels.check import check_gradients
from covary.kernels.coregion import Coregion, Nugget
from covary.kernels.dot import Constant, Linear
from covary.kernels.network import NNGP
from covary.kernels.periodic import Harmonics, Oscillator, Periodic
from covary.kernels.place import Place
from covary.kernels.state_space_form import StateSpaceForm
from covary.kernels.stationary import RBF, Laplace, Matern, RationalQuadratic, Stationary
from covary.kernels.walk import DampedTrend, RandomWalk
from covary.kernels.warped import Asinh, Warped

__all__ = [
    "NNGP",
    "RBF",
    "Additive",
    "Asinh",
    "Categorical",
    "Constant",
    "Coregion",
    "DampedTrend",
    "Harmonics",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Nugget",
    "Oscillator",
    "Periodic",
    "Place",
    "Product",
    "RandomWalk",
    "RationalQuadratic",
    "StateSpaceForm",
    "Stationary",
    "Sum",
    "Term",
    "Warped",
    "check_gradients",
]
