import numpy as np
import pytest

import tensorir
from tensorir.ir.traverse import substmts
from tensorir.lowering.cpu.constant_tables import pack_constant_tables

COUNT = 300


def statements(mod):
    return len([*substmts(pack_constant_tables(mod)["main"].body)])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", lambda k: k / 7 - 9),
        ("bfloat16", lambda k: k / 7 - 9),
        ("int8", lambda k: k % 256 - 128),
        ("bool", lambda k: k % 3 == 0),
    ],
)
def test_a_table_is_one_loop_with_the_same_values(kernel, dtype, value):
    body = f"""
        p = T.allocate_const({[*map(value, range(COUNT))]}, "{dtype}", [{COUNT}])
        W = T.decl_buffer(({COUNT},), "{dtype}", data=p)
        W[5] = W[0]
        for i in range({COUNT}):
            B[i] = T.Cast("float64", W[{COUNT} - 1 - i])
    """
    mod = kernel(f'B: T.Buffer(({COUNT},), "float64")', body)
    tensorir.interpret(mod, expected := np.zeros(COUNT))
    assert statements(mod) < 10
    assert tensorir.build(mod).apply().tolist() == expected.tolist()


def test_a_run_ends_at_a_gap_and_at_the_end_of_a_row(kernel):
    cells = [(0, k) for k in range(3, COUNT)] + [(1, k) for k in range(COUNT) if k != 280]
    body = "".join(f"B[{row}, {k}] = {row * 1000 + k}\n" for row, k in cells)
    mod = kernel(f'B: T.Buffer((2, {COUNT}), "int32")', body)
    tensorir.interpret(mod, expected := np.zeros((2, COUNT), "int32"))
    assert statements(mod) == 2 + 2 + 19
    assert tensorir.build(mod).apply().tolist() == expected.tolist()


def test_a_store_past_the_end_of_a_run_is_still_refused(kernel):
    body = "".join(f"B[{k}] = {k}\n" for k in range(COUNT + 1))
    with pytest.raises(tensorir.BuildError, match=rf"B\[{COUNT}\]"):
        tensorir.build(kernel(f'B: T.Buffer(({COUNT},), "int32")', body))
