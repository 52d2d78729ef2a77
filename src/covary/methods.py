"""Ways to compute a GP posterior. Pass one, or its lower-case name, as `method`."""

from covary.inference import SVGP, Exact, Method, Sparse, StateSpace, Vecchia

__all__ = ["SVGP", "Exact", "Method", "Sparse", "StateSpace", "Vecchia"]
