"""What a call accepts."""

import numpy as np
import pytest

from tensorir import ArgumentError, interpret, parse

SCALE = """
@T.prim_func
def main(a: T.handle, out: T.handle, by: T.int8):
    n = T.int32()
    row = T.int32()
    step = T.int32()
    A = T.match_buffer(a, (n, 2), "int32", strides=[row, step])
    Out = T.match_buffer(out, (n * 2,), "int32")
    for i, j in T.grid(n, 2):
        Out[i * 2 + j] = A[i, j] * T.Cast("int32", by)
"""


def ints(*shape):
    return np.arange(np.prod(shape), dtype="int32").reshape(shape)


@pytest.mark.parametrize(
    "a",
    [
        ints(3, 2),
        ints(0, 2),
        ints(2, 3).T,
        ints(6, 6)[::-2, 1::3],
        np.broadcast_to(ints(2), (3, 2)),
    ],
)
def test_sizes_and_strides_come_from_the_array(a):
    out = ints(a.size)
    interpret(parse(SCALE), a, out, -3)
    assert out.tolist() == (a.ravel() * -3).tolist()


def test_an_unaligned_array():
    out = np.zeros(25, "uint8")[1:].view("int32")
    interpret(parse(SCALE), ints(3, 2), out, 2)
    assert out.tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((ints(3, 2), ints(6)), "takes 3 arguments, but got 2"),
        (([[1, 2]], ints(2), 1), '"A" expects an array in CPU memory, but got list'),
        ((np.zeros((3, 2)), ints(6), 1), '"A" expects dtype int32, but got float64'),
        ((ints(6), ints(6), 1), '"A" expects 2 dimensions, but got shape (6,)'),
        ((ints(3, 2), ints(5), 1), '"Out" expects shape (6,), but got (5,)'),
        ((ints(3, 2), ints(12)[::2], 1), '"Out" expects byte strides (4,), but got (8,)'),
        ((ints(3, 2), np.broadcast_to(ints(6), 6), 1), '"Out" expects a writable array'),
        ((ints(3, 2), ints(6), 1.5), '"by" expects a scalar of type int8, but got float'),
        ((ints(3, 2), ints(6), 200), '"by" expects a value that fits in int8, but got 200'),
    ],
)
def test_wrong_arguments(arguments, cause):
    with pytest.raises(ArgumentError) as error:
        interpret(parse(SCALE), *arguments)
    assert cause in str(error.value)


def test_overlapping_arguments_share_their_memory():
    memory = np.ones(8, "int32")
    interpret(parse(SCALE), memory[:6].reshape(3, 2), memory[1:7], 2)
    assert memory.tolist() == [1, 2, 4, 8, 16, 32, 64, 1]


def test_text_is_not_a_program():
    with pytest.raises(ArgumentError, match=r"tensorir\.parse"):
        interpret(SCALE)
