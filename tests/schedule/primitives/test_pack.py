"""`pack_read` and `pack_write`."""

import textwrap

import numpy as np
import pytest
from schedule.checks import (
    accepted,
    assert_interpreted_alike,
    blocks,
    refused,
    refused_unless,
    temporaries,
)
from support import random_arguments, results

import tensorir
from tensorir import Schedule
from tensorir.analysis.accumulations import fusable


def program(body, dtype="float32", shapes=("8, 6", "6", "8")):
    """A function of the buffers A, B and C. Their shapes may use the size n."""
    lines = [
        f'{name} = T.match_buffer({name.lower()}, ({shape},), "{dtype}")'
        for name, shape in zip("ABC", shapes, strict=True)
    ]
    lines = ["n = T.int32()"] * ("n" in "".join(shapes)) + lines
    text = textwrap.indent("\n".join(lines) + textwrap.dedent(body), "    ")
    return tensorir.parse(f"@T.prim_func\ndef main(a: T.handle, b: T.handle, c: T.handle):\n{text}")


def reduction(
    update="C[vi] + A[vi, vk] * B[vk]", init="0", where="True", dtype="float32", rows=8, depth=6
):
    start = f"with T.init(): C[vi] = {init}" if init else ""
    body = f"""
        for i, k in T.grid({rows}, {depth}):
            with T.block("C"):
                vi, vk = T.axis.remap("SR", [i, k])
                T.where({where})
                {start}
                C[vi] = {update}
    """
    return program(body, dtype, (f"{rows}, {depth}", f"{depth}", f"{rows}"))


def interpreted(mod, **sizes):
    return accepted(mod, compare=assert_interpreted_alike, **sizes)


def pad_steps(sch):
    i, k = sch.get_loops("C")
    return sch.pack_write("C", i, [[i]], padded=sch.split(k, [None, 4]))


def test_a_padded_tile_with_packed_operands():
    with accepted(reduction(rows="n")) as sch:
        i, k = sch.get_loops("C")
        (i0, i1), (k0, k1) = sch.split(i, [None, 4]), sch.split(k, [None, 4])
        sch.reorder(k0, k1, i1)
        sch.pack_write("C", k0, [[i1]], padded=[i1, k1])
        sch.pack_read("C", ["A"], k0, [[k0, k1], [i1]])
        sch.pack_read("C", ["B"], i0, [[k0], [k1]])
        sch.vectorize(i1)
        sch.parallel(i0)
    assert temporaries(sch) == {"C_tile": (4,), "A_pack": (8, 4), "B_pack": (2, 4)}
    assert blocks(sch) == ["B_pack", "A_pack", "C", "C_tile"]
    assert str(sch.get("C").predicate) == "T.bool(True)" and fusable(sch.get("C").body[0])


@pytest.mark.parametrize("n", [0, 1, 5])
@pytest.mark.parametrize(("rows", "depth"), [("n", 6), (8, "n")])
def test_symbolic_and_empty_loops(rows, depth, n):
    with interpreted(reduction(init="3", rows=rows, depth=depth), n=n) as sch:
        i, _ = sch.get_loops("C")
        pad_steps(sch)
        sch.pack_read("C", ["A"], i, [[i, *sch.get_loops("C")[1:]]])


def test_loops_of_two_types_that_do_not_start_at_zero():
    mod = program("""
        for i in range(T.int64(2), T.int64(8)):
            for k in range(1, 6):
                with T.block("C"):
                    vi, vk = T.axis.spatial((2, 8), i), T.axis.reduce((1, 6), k)
                    with T.init():
                        C[vi] = A[vi, 0]
                    x = A[vi, vk] * T.Cast("float32", vi + k)
                    C[vi] = C[vi] + x
    """)
    with accepted(mod) as sch:
        i, k = sch.get_loops("C")
        sch.pack_read("C", ["A"], i, [[k, i]])
        sch.pack_write("C", i, [[i]])
    assert temporaries(sch) == {"A_pack": (30,), "C_tile": (6,)}


@pytest.mark.parametrize("extent", ["8", "T.int64(8)"])
def test_an_iterator_that_is_data_keeps_its_exact_value(extent):
    body = f"""
        for i in range(8):
            with T.block("C"):
                v = T.axis.spatial({extent}, i * 1000000007 % 7)
                C[v] = A[v, 0] + v
    """
    with interpreted(program(body, "int32")) as sch:
        (i,) = sch.get_loops("C")
        sch.pack_read("C", ["A"], i, [[i]])


def test_blocks_inside_blocks():
    mod = program("""
        for i in range(8):
            with T.block("row"):
                vi = T.axis.spatial(8, i)
                for k in range(6):
                    with T.block("wrapper"):
                        T.where(k < vi)
                        with T.block("C"):
                            vk = T.axis.reduce(6, k)
                            C[vi] = C[vi] + A[vi, vk] * B[vk]
    """)
    with accepted(mod) as sch:
        (k,) = sch.get_loops("wrapper")
        assert len(sch.pack_write("C", k, [])) == 2
        sch.pack_read("C", ["A", "B"], k, [[k]])
        sch.parallel(*sch.get_loops("row"))


def test_bools():
    with accepted(reduction("C[vi] or (A[vi, vk] and B[vk])", "False", dtype="bool")) as sch:
        i, k = sch.get_loops("C")
        _, i1 = sch.split(i, [None, 3])
        sch.pack_write("C", i1, [[i1]], padded=[i1])
        with refused(sch, "no expression of A alone that is always evaluated"):
            sch.pack_read("C", ["A"], i1, [[i1, k]])


# Reading


def test_an_expression_is_stored_in_a_narrower_type():
    update = 'C[vi] + A[vi, vk] * (B[vk] % 100 - 50) + T.Cast("int32", T.Cast("int8", A[vi, 0]))'
    with accepted(reduction(update, dtype="int32")) as sch:
        i, k = sch.get_loops("C")
        with refused(sch, "uint8 might not hold every value"):
            sch.pack_read("C", ["B"], i, [[k]], dtype="uint8")
        copy = sch.pack_read("C", ["B"], i, [[k]], dtype="int8")
        assert sch.get(copy).writes[0].buffer.dtype == "int8"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "float"}, 'unknown type "float"'),
        ({"dtype": "int8x4"}, "must be a scalar number type"),
        ({"dtype": "float16"}, "float16 might not hold"),
        ({"storage_scope": "fast"}, "is not the name of a storage scope"),
        ({"buffers": []}, "no buffers to pack"),
        ({"buffers": ["C"]}, 'block "C" writes C'),
        ({"buffers": ["D"]}, 'uses no buffer "D"'),
        ({"axes": []}, "is the same for all i, k"),
        ({"axes": [0]}, "axes must be a list in which each is a list"),
    ],
)
def test_bad_arguments(change, cause):
    sch = Schedule(reduction())
    i, k = sch.get_loops("C")
    with refused(sch, cause):
        sch.pack_read("C", **{"buffers": ["A"], "loop": i, "axes": [[i], [k]], **change})


def test_bad_loops():
    sch = Schedule(reduction(rows=2**20, depth=2**20))
    i, k = sch.get_loops("C")
    for loop, axes in (i, [[i], [k, i]]), (k, [[i, k]]):
        with refused(sch, "loop i must be listed once"):
            sch.pack_read("C", ["A"], loop, axes)
    with refused(sch, "the cache would have more than"):
        sch.pack_read("C", ["A"], i, [[i, k]])
    with refused(sch, "loop i indexes C, but is not in axes"):
        sch.pack_write("C", i, [])
    sch = Schedule(reduction())
    i, k = sch.get_loops("C")
    with refused(sch, "different values of k may write one element of C"):
        sch.pack_write("C", i, [[i, k]])
    other = sch.get_loops(sch.cache_read("C", 0, "local"))
    with refused(sch, 'loop ax0 is not one of the loops of block "C"'):
        sch.pack_write("C", i, [[i]], padded=other)


def test_an_alias_of_the_output():
    sch = Schedule(
        program("""
            D = T.decl_buffer((8,), "float32", data=C.data)
            for i in range(7):
                with T.block("C"):
                    v = T.axis.spatial(7, i)
                    C[v + 1] = D[v] + 1.0
        """)
    )
    (i,) = sch.get_loops("C")
    with refused(sch, "may write", "in loop i"):
        sch.pack_read("C", ["D"], i, [[i]])
    with refused(sch, "may use C while it is in the cache"):
        sch.pack_write("C", i, [[i]])


def test_names_that_are_defined_inside_the_loop():
    mod = program("""
        for i in range(8):
            x = B[0]
            D = T.decl_buffer((6,), "float32", data=A.data, elem_offset=i * 6)
            with T.block("C"):
                v = T.axis.spatial(8, i)
                D[0] = C[v] * x + B[1]
    """)
    with interpreted(mod) as sch:
        (i,) = sch.get_loops("C")
        with refused(sch, "D is declared inside loop i"):
            sch.pack_write("C", i, [[i]])
        assert str(sch.get(sch.pack_read("C", ["C"], i, [[i]])).body[0].value) == "C[vi]"


@pytest.mark.parametrize(
    ("skip", "cause"),
    [("if k >= 6: continue", 'left early by "continue"'), ("if k < 6:", "B might be read out of")],
)
def test_a_read_is_not_hoisted_past_its_guard(skip, cause):
    indent = " " * 4 * skip.endswith(":")
    mod = program(f"""
        for i, k in T.grid(8, 9):
            {skip}
            {indent}with T.block("C"):
                {indent}C[i] = C[i] + B[k]
    """)
    sch = Schedule(mod)
    i, k = sch.get_loops("C")
    with refused(sch, cause):
        sch.pack_read("C", ["B"], i, [[k]])


def test_an_index_that_may_be_uninitialized_is_not_hoisted():
    body = """
        Index = T.alloc_buffer((6,), "int32")
        for k in range(3):
            Index[k] = B[k]
        for i, k in T.grid(8, 6):
            if k < 3:
                with T.block("C"):
                    C[i] = C[i] + A[0, Index[k] % 6]
    """
    sch = Schedule(program(body, "int32"))
    i, k = sch.get_loops("C")
    with refused(sch, "Index is used in an index, and might be uninitialized"):
        sch.pack_read("C", ["A", "Index"], i, [[k]])


# Writing


def test_an_update_in_place_is_copied_in():
    with interpreted(reduction(init="", where="i + k > 7")) as sch:
        i, _ = sch.get_loops("C")
        sch.pack_write("C", i, [[i]])
    assert blocks(sch) == ["C_tile_in", "C", "C_tile"]


def test_elements_that_the_block_skips_are_not_overwritten():
    mod = program("""
        for i in range(8):
            if i < 4:
                with T.block("C"):
                    C[i] = 1.0
            else:
                C[i] = 2.0
        for i, j in T.grid(4, 4):
            if j == 0:
                with T.block("diagonal"):
                    C[i + j] = 3.0
    """)
    sch = Schedule(mod)
    (i,) = sch.get_loops("C")
    with refused(sch, "may use C while it is in the cache"):
        sch.pack_write("C", i, [[i]])
    i, j = sch.get_loops("diagonal")
    with refused(sch, "may write one element of C"):
        sch.pack_write("diagonal", i, [[i], [j]])


def test_a_vector_store():
    sch = Schedule(
        program("""
            for i in range(2):
                with T.block("C"):
                    C[T.Ramp(i * 4, 1, 4)] = A[i, T.Ramp(0, 1, 4)]
        """)
    )
    (i,) = sch.get_loops("C")
    with refused(sch, "does not store to just one element of C"):
        sch.pack_write("C", i, [[i]])
    with refused(sch, "no expression of A alone"):
        sch.pack_read("C", ["A"], i, [[i]])


@pytest.mark.parametrize(
    ("term", "dtype"),
    [
        ("A[vi, vk] * vi", "int32"),
        ("(A[vi, vk] - 3) * (vk + 1) * 5", "int32"),
        ('T.Cast("float32", T.float16(2))', "float32"),
        ("T.exp(A[vi, vk]) * 0.5", "float32"),
    ],
)
def test_extra_steps_add_zero(term, dtype):
    with interpreted(reduction(f"C[vi] + {term}", dtype=dtype)) as sch:
        pad_steps(sch)


@pytest.mark.parametrize("term", ["A[vi, vk] * B[0]", "B[0] * A[vi, vk] * -2.0"])
@pytest.mark.parametrize("value", [np.inf, np.nan, 0.0, -0.0])
def test_extra_steps_keep_infinities_and_the_sign_of_zero(term, value):
    mod = reduction(f"C[vi] + {term}", init="")
    sch = Schedule(mod)
    pad_steps(sch)
    arguments = random_arguments(mod)
    arguments[0][...], arguments[1][...], arguments[2][...] = 1.0, value, -0.0
    got, wanted = (
        results(lambda *x, m=m: tensorir.interpret(m, *x), arguments) for m in (sch.mod, mod)
    )
    assert repr(got[2]) == repr(wanted[2])


def test_padding_does_not_fuse_a_rounded_product():
    sch = Schedule(reduction('C[vi] + T.Cast("float32", A[vi, vk] * B[vk])'))
    pad_steps(sch)
    assert not fusable(sch.get("C").body[0])


@pytest.mark.parametrize(
    "update",
    [
        "T.max(C[vi], A[vi, vk])",
        "C[vi] * A[vi, vk]",
        "C[vi] + 1.0",
        'C[vi] + A[vi, vk] * T.float32("inf")',
        "A[vi, vk]",
    ],
)
def test_only_a_sum_has_extra_steps(update):
    sch = Schedule(reduction(update, where="k < 5"))
    i, k = sch.get_loops("C")
    with refused(sch, "extra steps", "could change the result"):
        sch.pack_write("C", i, [[i]], padded=[k])


def test_an_extra_step_does_not_run_the_init():
    sch = Schedule(reduction(where="k < i"))
    i, k = sch.get_loops("C")
    with refused(sch, "might run its init"):
        sch.pack_write("C", i, [[i]], padded=[k])


@pytest.mark.parametrize(("first", "is_legal"), [("k + 1", True), ("k", False)])
def test_pack_write_of_a_block_that_reads_other_elements_of_its_output(first, is_legal):
    original = tensorir.parse(f"""
@T.prim_func
def main(A: T.Buffer((8,), "int32")):
    for k in range(4):
        for t, j in T.grid(2, 3):
            with T.block("A"):
                vk = T.axis.scan(4, k)
                vt = T.axis.scan(2, t)
                vj = T.axis.scan(8, {first} + j)
                A[vj] = A[vj] - A[vk] * vt
""")
    with accepted(original) as sch:
        _, t, j = sch.get_loops("A")
        with refused_unless(is_legal, sch, "A"):
            sch.pack_write("A", t, [[j]])
