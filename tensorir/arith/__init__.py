"""Integer arithmetic: one canonical form, and proofs, bounds and inverses over it."""

from tensorir.arith.algebra import (
    ceildiv,
    floordiv,
    floormod,
    maximum,
    minimum,
    recombine,
    substitute,
)
from tensorir.arith.convert import data_poly, index_poly, is_expressible, natural_type, to_expr
from tensorir.arith.facts import Facts
from tensorir.arith.guards import Clause, Either, Guard, assume, decide, proves, read_guard
from tensorir.arith.mixed_radix import solve
from tensorir.arith.poly import Atom, Poly, variable
from tensorir.arith.simplifier import simplify, simplify_condition
from tensorir.arith.symbolic_bounds import bounds, hull

__all__ = [
    "Atom", "Clause", "Either", "Facts", "Guard", "Poly", "assume", "bounds", "ceildiv",
    "data_poly", "decide", "floordiv", "floormod", "hull", "index_poly", "is_expressible",
    "maximum", "minimum", "natural_type", "proves", "read_guard",
    "recombine", "simplify", "simplify_condition", "solve", "substitute", "to_expr", "variable",
]  # fmt: skip
