"""Accesses out of bounds, and cells that were never written."""

import textwrap

import numpy as np
import pytest

from tensorir import KernelError, interpret, parse


def run(body):
    head = '@T.prim_func\ndef main(A: T.Buffer((3, 4), "int32")):\n    Tmp = T.alloc_buffer((4,), "int32")\n'
    a = np.zeros((3, 4), "int32")
    interpret(parse(head + textwrap.indent(textwrap.dedent(body), "    ")), a)
    return a


def test_each_axis_is_checked_and_the_source_is_shown():
    with pytest.raises(KernelError) as error:
        run("""
        for j in range(4):
            with T.block("shift"):
                vj = T.axis.spatial(4, j)
                A[0, vj] = A[1, vj + 1]
        """)
    assert error.value.cause == 'block "shift" reads A[1, 4], out of bounds for its shape (3, 4)'
    assert "A[0, vj] = A[1, vj + 1]" in str(error.value)
    assert "^^^" in str(error.value)


def test_a_negative_index_does_not_count_from_the_end():
    with pytest.raises(KernelError, match=r"writes A\[-1, 0\]"):
        run("A[A[0, 0] - 1, 0] = 1")


OVERHANG = """
for i in range(2, 3):
    with T.block("tile"):
        vi = T.axis.spatial(3, i)
        V = T.match_buffer(A[vi - 1 : vi + 1, vi + 1 : vi + 3], (2, 2), "int32", offset_factor=1)
        V[{}] = 7
"""


def test_a_view_may_overhang_its_source_but_not_be_used_there():
    assert run(OVERHANG.format("1, 0"))[2, 3] == 7
    with pytest.raises(KernelError, match=r"V\[0, 1\], which is A\[1, 4\], out of bounds"):
        run(OVERHANG.format("0, 1"))
    with pytest.raises(KernelError, match=r"V\[-1, 0\], out of bounds for its shape \(2, 2\)"):
        run(OVERHANG.format("vi - 3, 0"))


def test_an_alias_larger_than_its_memory():
    with pytest.raises(KernelError, match=r"Flat\[12\], out of bounds for the 48 bytes of A"):
        run('Flat = T.decl_buffer((13,), "int32", data=A.data)\nFlat[12] = 1')


def test_unwritten_cells_may_be_copied_and_overwritten():
    a = run("""
    Copy = T.alloc_buffer((4,), "int32")
    Tmp[0] = 5
    for i in range(4):
        Copy[i] = T.Select(Tmp[i] > 0, Tmp[i] * 2, 0)
    Copy[1] = 1
    A[0, 0:2] = Copy[0:2]
    """)
    assert a[0].tolist() == [10, 1, 0, 0]


@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("A[0, 0] = Tmp[0] * 0", "is stored to the parameter A"),
        ("A[0, 0] = T.Select(Tmp[0] > 0, 1, 2)", "is stored to the parameter A"),
        ("Tmp[1] = A[Tmp[0], 0]", "is used as an index"),
        ("if Tmp[0] > 0:\n    Tmp[1] = 0", "is used as a condition"),
        ("for i in range(Tmp[0]):\n    Tmp[1] = 0", "is used as an index or a bound"),
    ],
)
def test_the_error_names_the_first_read(statement, use):
    with pytest.raises(KernelError, match=rf"reads Tmp\[3\], which was never written.* {use}"):
        run("Tmp[0] = Tmp[3] + 1\n" + statement)


def test_an_allocation_is_fresh_each_time():
    with pytest.raises(KernelError, match=r'block "row" reads Cell\[0\], which was never written'):
        run("""
        for i in range(2):
            with T.block("row"):
                vi = T.axis.spatial(2, i)
                Cell = T.alloc_buffer((1,), "int32")
                if vi == 0:
                    Cell[0] = 1
                A[vi, 0] = Cell[0]
        """)


def test_a_cell_is_written_once_all_of_its_bytes_are():
    body = """
    Bytes = T.decl_buffer((16,), "uint8", data=Tmp.data)
    for i in range({}):
        Bytes[i] = T.uint8(1)
    A[0, 0] = Tmp[0]
    """
    assert run(body.format(4))[0, 0] == 0x01010101
    with pytest.raises(KernelError, match="never written"):
        run(body.format(3))
