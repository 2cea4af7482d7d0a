import numpy as np
import pytest
from schedule.checks import accepted, assert_replays, blocks, loops, refused, temporaries, tile
from schedule.programs import (
    alloc,
    block,
    chain,
    double,
    every_size,
    kernel,
    matmul,
    matmul_relu,
    nested,
    relax,
    row_sum,
    window,
)
from support import assert_matches_numpy

import tensorir
from tensorir import IndexMap, Schedule


@every_size
@pytest.mark.parametrize("pad_value", [None, -1.0])
def test_transform_layout_of_a_temporary(n, pad_value):
    with accepted(matmul_relu(n)) as sch:
        sch.transform_layout("C", ("write", 0), lambda i, j: (j // 4, i, j % 4), pad_value)
        assert temporaries(sch)["C"][2] == 4
        assert ("buffer_C_padding" in blocks(sch)) == (pad_value is not None)


@pytest.mark.parametrize(
    ("index_map", "shape"),
    [
        (lambda i, j: [i * 8 + j], (64,)),
        (lambda *axes: axes[::-1], (8, 8)),
        (lambda i, j: (i, (i + j) % 8), (8, 8)),
        (lambda i, j: (7 - i, 0, j + 2), (8, 1, 10)),
        (IndexMap.from_func(lambda i, j: (i // 2, j // 4, i % 2, j % 4)), (4, 2, 2, 4)),
    ],
)
def test_transform_layout_maps(index_map, shape):
    with accepted(chain()) as sch:
        sch.transform_layout(block="C", buffer="B", index_map=index_map)
        assert temporaries(sch) == {"B": shape}


def test_transform_layout_inside_a_block_with_a_function_for_the_padding():
    with accepted(nested(7)) as sch:
        sch.transform_layout("Row", "Row", lambda j: (j // 4, j % 4), pad_value=lambda a, b: 0.0)


def test_transform_layout_of_parameters_changes_what_is_passed():
    sch = Schedule(double(3))
    sch.transform_layout("B", ("read", 0), lambda i, j: (j, i))
    sch.transform_layout("B", ("write", 0), lambda i, j: (i, j // 2, j % 2), pad_value=9.0)

    def reference(A, B):
        B[:] = np.pad(A.T * 2, [(0, 0), (0, 1)], constant_values=9).reshape(3, 2, 2)

    assert_matches_numpy(sch.mod, reference)
    assert_replays(double(3), sch)


def test_padding_of_an_input_is_assumed():
    sch = Schedule(kernel(block("B", "B[vi] = A[vi]", i=3), A="3", B="3"))
    sch.transform_layout("B", "A", lambda i: (i // 2, i % 2), pad_value=0.0)
    assert blocks(sch) == ["buffer_A_assumptions", "B"]
    assert_matches_numpy(
        sch.mod, lambda A, B: np.copyto(B, A.ravel()[:3]), lambda A, B: A.put(3, 0)
    )


def test_a_writer_of_one_row_does_not_fill_the_whole_padded_buffer():
    nest = """
    for i in range(5):
        with T.block("row"):
            vi = T.axis.spatial(5, i)
            Row[0] = A[vi, 0]
            for j in range(4):
                with T.block("B"):
                    vr, vj = T.axis.spatial(5, vi), T.axis.spatial(4, j)
                    B[vr, vj] = Row[0]
    """
    use = block("C", "C[vi, vj] = B[vi, vj]", i=5, j=4)
    with accepted(
        kernel(alloc("B", "5, 4"), alloc("Row", 4), nest, use, A="5, 4", C="5, 4")
    ) as sch:
        sch.transform_layout("B", "B", lambda i, j: (i + j, i), pad_value=0.0)


def test_storage_align_keeps_a_view_contiguous_for_a_call():
    clear = 'V = T.match_buffer(B[vi, 0:4], [4])\nT.call_extern("handle", "memset", V.data, 0, T.int64(16))'
    use = block("C", "C[vi, vj] = B[vi, vj]", i=2, j=4)
    sch = Schedule(kernel(alloc("B", "2, 4"), block("B", f"{clear}\n# vi", i=2), use, C="2, 4"))
    with refused(sch, "must stay contiguous"):
        sch.storage_align("B", 0, 1, 2, 0)
    sch.storage_align("B", 0, 0, 8, 1)
    c = np.ones((2, 4), "float32")
    tensorir.build(sch.mod)(c)
    assert not c.any()


def test_transform_layout_refuses():
    sch = Schedule(chain(2))
    with refused(sch, "sends both B[0, 1] and B[1, 0] to one element"):
        sch.transform_layout("C", "B", lambda i, j: (i + j,), assume_injective_transform=True)
    with refused(sch, "may be negative"):
        sch.transform_layout("C", "B", lambda i, j: (i - 1, j))
    with refused(sch, "takes 1 indices, but needs 2"):
        sch.transform_layout("C", "B", lambda i: (i,))


@every_size
def test_transform_block_layout(n):
    with accepted(matmul(n)) as sch:
        sch.transform_block_layout("C", lambda i, j, k: (j // 4, k, i, j % 4))
        assert [it.kind[0] for it in sch.get("C").iter_vars] == ["s", "r", "s", "s"]
        assert loops(sch, "C").endswith(" ax3:4")


def test_transform_block_layout_after_tiling():
    with accepted(matmul()) as sch:
        tile(sch, "C", 2, 4, 2)
        sch.transform_block_layout("C", lambda i, j, k: (i * 8 + j, k))
        assert loops(sch, "C") == "ax0:64 ax1:8"


def test_transform_block_layout_refuses():
    sch = Schedule(row_sum())
    with refused(sch, "mixes reduce and spatial iterators"):
        sch.transform_block_layout("S", lambda i, k: (i * 8 + k,))
    with refused(sch, "cannot find an inverse"):
        sch.transform_block_layout("S", lambda i, k: (i // 2, k))
    with refused(sch, "moves the first step of the reduction"):
        sch.transform_block_layout("S", lambda i, k: (i, 7 - k))


def test_transform_block_layout_keeps_dependences():
    with accepted(relax()) as sch:
        with refused(sch, 'block "relax" would read A[1, 1] before it is written'):
            sch.transform_block_layout("relax", lambda i, j: (j, i))
        sch.transform_block_layout("relax", lambda i, j: (2 * i + j, i))


def test_reorder_block_iter_var():
    with accepted(matmul()) as sch:
        with refused(sch, "each of 0 to 2 once"):
            sch.reorder_block_iter_var("C", [0, 0, 1])
        sch.reorder_block_iter_var("C", [2, 0, 1])
        assert [it.var.name for it in sch.get("C").iter_vars] == ["vk", "vi", "vj"]
        assert loops(sch, "C") == "i:8 j:8 k:8"


@every_size
def test_pad_einsum(n):
    with accepted(matmul(n)) as sch:
        sch.pad_einsum("C", [2, 4, 3])
        assert blocks(sch) == ["A_pad", "B_pad", "C", "C_pad"]
        tile(sch, "C", 2, 4, 3)
        assert "T.where" not in str(sch.get("C"))


def test_pad_einsum_copies_only_what_grows():
    with accepted(matmul()) as sch:
        sch.pad_einsum("C", [4, 8, 1])
        assert blocks(sch) == ["C"]
        sch.pad_einsum("C", [3, 1, 1])
        assert temporaries(sch) == {"A_pad": (9, 8), "C_pad": (9, 8)}


def test_pad_einsum_after_reindex():
    with accepted(window()) as sch:
        with refused(sch, "B is not indexed by plain iterators", hint="reindex"):
            sch.pad_einsum("C", [3, 4])
        sch.reindex("C", "B")
        sch.pad_einsum("C", [3, 4])


def test_pad_einsum_refuses():
    sch = Schedule(row_sum(update="S[vi] += T.exp(A[vi, vk])"))
    with refused(sch, "extra steps along vk could change the result", hint="spatial"):
        sch.pad_einsum("S", [1, 3])
    with refused(sch, "for each of 2 iterators"):
        sch.pad_einsum("S", [3])
    sch.split(sch.get_loops("S")[0], [2, 4])
    with refused(sch, "its own unsplit loop", hint="before splitting"):
        sch.pad_einsum("S", [3, 1])


def padded(n):
    inside = "1 <= vi and vi < n + 1 and 2 <= vj and vj < n + 2"
    store = f"B[vi, vj] = T.if_then_else({inside}, A[vi - 1, vj - 2], -1.0)"
    return kernel(block("B", store, i="n + 2", j="n + 4"), n=n, A="n, n", B="n + 2, n + 4")


@every_size
@pytest.mark.parametrize("is_tiled", [False, True])
def test_decompose_padding(n, is_tiled):
    with accepted(padded(n)) as sch:
        loop = tile(sch, "B", 2, 4)[2] if is_tiled else sch.get_loops("B")[0]
        assert sch.can_decompose_padding("B", loop) and blocks(sch) == ["B"]
        sch.decompose_padding("B", loop)
        assert blocks(sch) == ["B_pad_const", "B"]
        assert "if_then_else" not in sch.mod.script()


def test_decompose_padding_shifts_the_views_with_the_iterators():
    row = "Row = T.match_buffer(B[vi, 0:4], [4], offset_factor=1)\n"
    store = "Row[vj] = T.if_then_else(2 <= vi, A[vi - 2, vj], 3.0)\n# vi, vj"
    with accepted(kernel(block("B", row + store, i=6, j=4), A="4, 4", B="6, 4")) as sch:
        sch.decompose_padding("B", sch.get_loops("B")[0])


def test_decompose_padding_refuses():
    sch = Schedule(double())
    i, _ = sch.get_loops("B")
    assert not sch.can_decompose_padding("B", i)
    with refused(sch, "must store T.if_then_else"):
        sch.decompose_padding("B", i)


def test_set_scope_and_storage_align():
    with accepted(chain(7)) as sch:
        sch.set_scope("B", 0, "shared")
        sch.storage_align("B", 0, axis=-2, factor=8, offset=3)
        sch.storage_align("B", 0, axis=0, factor=16, offset=1)
        assert list(temporaries(sch)) == ["B_shared"]
        assert sch.get("C").reads[0].buffer.scope == "shared"
        assert sch.get("B").annotations == {"buffer_dim_align": ((0, 0, 16, 1),)}


def test_unsafe_set_dtype_rounds():
    sch = Schedule(chain())
    sch.unsafe_set_dtype("B", 0, "float16")

    def reference(A, C):
        C[:] = (A * 2).astype("float16").astype("float32") + 1

    assert_matches_numpy(sch.mod, reference)


def test_storage_steps_refuse():
    sch = Schedule(chain())
    with refused(sch, "C is a parameter", hint="cache_write"):
        sch.set_scope("C", 0, "shared")
    with refused(sch, "C is a parameter"):
        sch.unsafe_set_dtype("C", 0, "float16")
    with refused(sch, "float17"):
        sch.unsafe_set_dtype("B", 0, "float17")
    with refused(sch, "axis must be from -2 to 1"):
        sch.storage_align("B", 0, 2, 8, 0)


def test_an_understated_region_misleads_no_step():
    with accepted(window()) as sch:
        sch.annotate_buffer_access("C", 0, "read", lambda i, k: [(i, i + 1)])
        assert sch.get("C").annotations == {"explicit_read_region": (0,)}
        sch.compute_at("B", sch.get_loops("C")[0])
        assert loops(sch, "B") == "i:8 ax0:3"


def test_annotate_buffer_access_refuses():
    sch = Schedule(double())
    with refused(sch, '"read" or "write"'):
        sch.annotate_buffer_access("B", 0, "both", lambda i, j: (i, j))
    with refused(sch, "B needs 2 ranges"):
        sch.annotate_buffer_access("B", 0, "write", lambda i, j: [i])


@pytest.mark.parametrize("weight", ["W[vk // 2, vj]", "W[0, vj]", "W[vk % 3, 4 - vj]"])
def test_pad_einsum_beside_an_operand_that_it_does_not_pad(weight):
    product = block("C", f"C[vi, vj] += A[vi, vk] * {weight}", "C[vi, vj] = 0.0", i=7, j=5, k=6)
    with accepted(kernel(product, A="7, 6", W="3, 5", C="7, 5")) as sch:
        if weight != "W[0, vj]":
            with refused(sch, "W is not indexed by plain iterators"):
                sch.pad_einsum("C", [1, 1, 4])
        sch.pad_einsum("C", [4, 1 if "4 - vj" in weight else 2, 1])
    assert temporaries(sch)["A_pad"] == (8, 6)


def test_pad_einsum_does_not_copy_back_rows_that_the_block_skips():
    sch = Schedule(kernel(block("C", "C[1, vi] = A[vi]", i=7), A=7, C="2, 7"))
    with refused(sch, "C is not indexed by plain iterators"):
        sch.pad_einsum("C", [4])


def test_pad_einsum_of_a_gather_along_an_axis_that_is_not_padded():
    mod = tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((5, 3)), At: T.Buffer((6,), "int32"), B: T.Buffer((6, 3))):
    for i, j in T.grid(6, 3):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[At[vi] % 5, vj]
""")
    sch = Schedule(mod)
    sch.pad_einsum("B", [2, 2])
    a, at = np.arange(15, dtype="float32").reshape(5, 3), np.arange(6, dtype="int32")
    tensorir.interpret(sch.mod, a, at, b := np.zeros((6, 3), "float32"))
    np.testing.assert_array_equal(b, a[at % 5])
