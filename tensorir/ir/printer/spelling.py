"""How operators and renamed calls are spelt. The printer and the parser share these tables."""

from tensorir.ir.expr import COMPARISONS, Operator

# Python's, loosest first. "not" and UNARY are the levels of the prefix operators.
PRECEDENCE = {
    "or": 1,
    "and": 2,
    "not": 3,
    **dict.fromkeys((*COMPARISONS, "in", "not in", "is", "is not"), 4),
    "|": 5,
    "^": 6,
    "&": 7,
    **dict.fromkeys(("<<", ">>"), 8),
    **dict.fromkeys(("+", "-"), 9),
    **dict.fromkeys(("*", "/", "//", "%"), 10),
    "**": 12,
}
COMPARISON, UNARY, ATOM = 4, 11, 13

# Constructors such as T.Add(a, b) build exactly that node, whereas a + b folds constants.
CONSTRUCTORS: dict[Operator, str] = {
    "+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "truncmod": "Mod", "//": "FloorDiv",
    "%": "FloorMod", "min": "Min", "max": "Max", "==": "EQ", "!=": "NE", "<": "LT", "<=": "LE",
    ">": "GT", ">=": "GE", "and": "And", "or": "Or", "&": "BitwiseAnd", "|": "BitwiseOr",
    "^": "BitwiseXor", "<<": "LShift", ">>": "RShift",
}  # fmt: skip

# The IR keeps the classic names of these opaque calls.
S_TIR_CALLS = {
    "ptx_mma": "ptx_legacy.mma",
    "ptx_ldmatrix": "ptx_legacy.ldmatrix",
    "mma_fill": "cuda.mma_fill_legacy",
    "mma_store": "cuda.mma_store_legacy",
    "make_filled_simdgroup_matrix": "metal.make_filled_simdgroup_matrix",
    "simdgroup_load": "metal.simdgroup_load",
    "simdgroup_store": "metal.simdgroup_store",
    "simdgroup_multiply_accumulate": "metal.simdgroup_multiply_accumulate",
}


def quoted(text: str) -> str:
    """A string literal in double quotes, on one line."""
    escaped = (
        char if char.isprintable() and char != "\\" else char.encode("unicode_escape").decode()
        for char in text
    )
    return '"' + "".join(escaped).replace('"', '\\"') + '"'
