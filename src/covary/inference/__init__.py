"""Each method's `objective` and `condition`, and the posteriors that they return."""

from covary.inference.base import Method
from covary.inference.exact import Exact
from covary.inference.sparse import Sparse
from covary.inference.state_space import StateSpace
from covary.inference.svgp import SVGP
from covary.inference.vecchia import Vecchia

__all__ = ["SVGP", "Exact", "Method", "Sparse", "StateSpace", "Vecchia"]
