import numpy as np
import pytest

import tensorir
from tensorir import ir, te

PARAMS = "a: T.handle, b: T.handle, m: T.int32"
HEAD = """
n = T.int32()
A = T.match_buffer(a, (n,), "int32")
B = T.match_buffer(b, (n,), "int32")
"""


def allocated_bytes(mod, *arguments):
    """Interpret the lowered program with a counter before each allocation."""
    func = tensorir.lower(mod).entry
    total = ir.build.new_buffer("total", ir.INT64, [ir.ONE])

    def counted(stmt):
        if not isinstance(stmt, ir.Allocate):
            return (stmt,)
        size = ir.build.cast(ir.INT64, stmt.buffer.shape[0]) * stmt.buffer.dtype.bytes
        sum_ = ir.Load(total, (ir.ZERO,)) + ir.build.binary("max", size, 0)
        return ir.Store(total, (ir.ZERO,), sum_), stmt

    func = ir.PrimFunc("main", (*func.params, total), ir.rewrite.map_stmts(func.body, counted))
    tensorir.interpret(tensorir.parse(func.script()), *arguments, found := np.zeros(1, "int64"))
    return int(found[0])


def checked_bytes(mod, n, m):
    """The bytes that a call allocates. The built and the lowered program must give its result."""
    a = np.arange(n, dtype="int32")
    expected, built, lowered = (np.zeros(n, "int32") for _ in range(3))
    tensorir.interpret(mod, a, expected, m)
    tensorir.build(mod)(a, built, m)
    size = allocated_bytes(mod, a, lowered, m)
    assert built.tolist() == lowered.tolist() == expected.tolist()
    return size


def stages(*steps):
    """Each step is a dtype and a multiple of n, and reads the one before in reverse."""
    text, source, size = "", "A", "n"
    for k, (dtype, factor) in enumerate(steps):
        text += f'S{k} = T.decl_buffer((n * {factor},), "{dtype}")\n'
        text += f"for i in range(n * {factor}):\n"
        text += f'    S{k}[i] = T.Cast("{dtype}", {source}[{size} - 1 - i % n]) + T.{dtype}(1)\n'
        source, size = f"S{k}", f"n * {factor}"
    return text + f'for i in range(n):\n    B[i] = T.Cast("int32", {source}[n - 1 - i])\n'


def under(condition, text):
    return f"if {condition}:\n" + "".join(f"    {line}\n" for line in text.splitlines())


def chain(length):
    n = te.var("n")
    x = first = te.placeholder((n,), "int32")
    for _ in range(length):
        x = te.compute((n,), lambda i: x[i] + x[n - 1 - i])  # noqa: B023
    return te.create_prim_func([first, x])


def test_a_chain_of_symbolic_size_needs_two_temporaries():
    assert allocated_bytes(chain(9), np.ones(5, "int32"), np.zeros(5, "int32")) == 2 * 20


@pytest.mark.parametrize("n", [0, 7])
def test_different_sizes_and_dtypes_share(kernel, n):
    steps = ("int8", 3), ("float32", 1), ("int64", 1), ("int16", 5), ("int16", 1)
    size = checked_bytes(kernel(PARAMS, HEAD + stages(*steps)), n, 0)
    assert size == 8 * n + -(-10 * n // 4) * 4


def test_a_size_that_is_loaded_later_does_not_share_with_an_earlier_buffer(kernel):
    later = """
count = B[0]
Late = T.decl_buffer((count,), "int32")
for i in range(count):
    Late[i] = i
for i in range(n):
    B[i] = Late[count - 1 - i % count]
"""
    assert checked_bytes(kernel(PARAMS, HEAD + stages(("int32", 1)) + later), 6, 0) == 24 + 4


def test_an_assertion_still_comes_before_the_allocation_that_it_limits(kernel):
    later = """
assert m < 100, "too large"
Late = T.decl_buffer((m, m), "int32")
for i, j in T.grid(m, m):
    Late[i, j] = i
for i, j in T.grid(m, m):
    B[0] = B[0] + Late[j, i]
"""
    built = tensorir.build(kernel(PARAMS, HEAD + stages(("int32", 1)) + later))
    with pytest.raises(tensorir.KernelError, match="too large"):
        built(np.zeros(2, "int32"), np.zeros(2, "int32"), 2**30)


@pytest.mark.parametrize(("m", "size"), [(0, 0), (1, 40)])
def test_a_branch_on_data_that_is_not_taken_allocates_nothing(kernel, m, size):
    declaration, *rest = stages(("int32", 2)).splitlines()
    body = f"{HEAD}{declaration}\n" + under("A[1] == m", "\n".join(rest))
    assert checked_bytes(kernel(PARAMS, body), 5, m) == size


@pytest.mark.parametrize(("m", "size"), [(0, 20), (1, 400), (2, 0)])
def test_blocks_under_where_allocate_only_what_they_use(kernel, m, size):
    body = 'Small = T.alloc_buffer((n,), "int32")\nLarge = T.alloc_buffer((n * 20,), "int32")\n'
    for case, (name, extent) in enumerate([("Small", "n"), ("Large", "n * 20")]):
        body += f"""
for i in range({extent}):
    with T.block("fill{case}"):
        v = T.axis.spatial({extent}, i)
        T.where(m == {case})
        {name}[v] = v + {case}
for i in range(n):
    with T.block("use{case}"):
        v = T.axis.spatial(n, i)
        T.where(m == {case})
        B[v] = {name}[{extent} - 1 - v]
"""
    assert checked_bytes(kernel(PARAMS, HEAD + body), 5, m) == size


@pytest.mark.slow
def test_an_exported_library_shares_too(tmp_path):
    tensorir.build(chain(5)).export_library(tmp_path / "chain.so")
    loaded = tensorir.load_module(tmp_path / "chain.so")
    for n in 0, 3, 70000:
        loaded(np.ones(n, "int32"), result := np.zeros(n, "int32"))
        assert (result == 32).all()
