"""Random arguments for a function, with the defaults that suit tests."""

import numpy as np

from tensorir import ir
from tensorir.testing import arguments


def symbolic_sizes(program):
    """The variables in the parameters' shapes."""
    return arguments.shape_variables(ir.as_module(program).entry)


def random_arguments(program, *, seed=0, sizes=None, whole=False):
    """One value for each parameter, outputs included.

    Floats lie in [-1, 1], or with `whole` are small whole numbers, whose sums are exact in any
    order. Integers lie in [-20, 20]. `sizes` gives symbolic sizes and scalar parameters by name;
    the sizes that it leaves out are drawn from 2 to 9.
    """
    func, rng = ir.as_module(program).entry, np.random.default_rng(seed)
    sizes = {var.name: int(rng.integers(2, 10)) for var in symbolic_sizes(func)} | (sizes or {})
    values = arguments.random_arguments(func, sizes, arguments.Integers(limits_bytes=True), rng)
    for position, param in enumerate(func.params):
        if whole and param.dtype.is_float and param.name not in sizes:
            drawn = rng.integers(-3, 4, np.shape(values[position]))
            if isinstance(param, ir.Buffer):
                values[position][...] = drawn
            else:
                values[position] = float(drawn)
    return values
