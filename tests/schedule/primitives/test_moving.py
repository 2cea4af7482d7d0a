import pytest
from schedule.checks import accepted, blocks, loops, refused, temporaries, tile
from schedule.programs import (
    SYMBOLIC,
    alloc,
    block,
    chain,
    diamond,
    double,
    every_size,
    kernel,
    matmul,
    matmul_relu,
    nested,
    overwritten,
    window,
)

from tensorir import Schedule


@every_size
def test_compute_at_overlapping_tiles(n):
    with accepted(window(n)) as sch:
        i_0, _ = sch.split(sch.get_loops("C")[0], [None, 3])
        sch.compute_at("B", i_0)
        sch.parallel(i_0)
        assert loops(sch, "B").endswith(" ax0:5")


@every_size
def test_compute_at_a_reduction_under_a_fused_loop(n):
    with accepted(matmul_relu(n)) as sch:
        i_0, j_0, _, _ = tile(sch, "D", 2, 4)
        sch.compute_at("C", sch.fuse(i_0, j_0))
        assert " ax0:2 ax1:4 ax2:" in loops(sch, "C")


@pytest.mark.parametrize(("keep", "expected"), [(False, "i:8 ax0:8"), (True, "i:8 ax0:1 ax1:8")])
def test_preserve_unit_loops(keep, expected):
    with accepted(chain()) as sch:
        sch.compute_at("B", sch.get_loops("C")[0], preserve_unit_loops=keep)
        assert loops(sch, "B") == expected
    with accepted(chain()) as sch:
        sch.reverse_compute_at("C", sch.get_loops("B")[0], preserve_unit_loops=keep)
        assert loops(sch, "C") == expected


@pytest.mark.parametrize(("index", "position"), [(-1, 1), (-2, 0), (0, 0), (1, 1)])
def test_index(index, position):
    sch = Schedule(matmul())
    i, _, _ = sch.get_loops("C")
    sch.compute_at(sch.cache_read("C", 0, "local"), i)
    copy = sch.cache_read("C", 1, "local")
    with refused(sch, "from 0 to 1"):
        sch.compute_at(copy, i, index=2)
    sch.compute_at(copy, i, index=index)
    assert blocks(sch).index("B_local") == position


def test_compute_at_again_further_in_and_out():
    with accepted(chain(7, "C[vi, vj] = B[vj, vi]")) as sch:
        i_0, j_0, _, j_1 = tile(sch, "C", 2, 4)
        for loop in j_0, j_1, i_0:
            sch.compute_at("B", loop)
        assert loops(sch, "B") == "i_0:4 ax0:7 ax1:2"


def test_compute_at_a_reduction_loop_and_a_reversed_read():
    with accepted(window()) as sch:
        sch.compute_at("B", sch.get_loops("C")[1])
    with accepted(chain(7, "C[vi, vj] = B[6 - vi, vj // 2]")) as sch:
        sch.compute_at("B", tile(sch, "C", 2, 4)[1])
        assert loops(sch, "B") == "i_0:4 j_0:2 ax0:2 ax1:2"


def test_compute_at_needs_every_consumer():
    with accepted(diamond()) as sch:
        (i,) = sch.get_loops("D")
        with refused(sch, 'block "C" reads B outside loop i', hint="around every consumer"):
            sch.compute_at("B", i)
        sch.compute_at("C", i)
        sch.compute_at("B", i)


@pytest.mark.parametrize(
    "step", ["compute_at", "reverse_compute_at", "compute_inline", "reverse_compute_inline"]
)
def test_inside_a_block(step):
    with accepted(nested(7)) as sch:
        moved, other = ("C", "Row") if step.startswith("reverse") else ("Row", "C")
        j_0, _ = sch.split(sch.get_loops(other)[0], [None, 4])
        getattr(sch, step)(moved, *[j_0] * step.endswith("_at"))


def test_compute_at_refuses():
    sch = Schedule(chain())
    (i, _), (x, _) = sch.get_loops("B"), sch.get_loops("C")
    with refused(sch, "C is a parameter", hint="reverse_compute_at"):
        sch.compute_at("C", i)
    with refused(sch, "loop i is one of the block's own loops"):
        sch.compute_at("B", i)
    with refused(sch, 'block "B" has no producer in loop i'):
        sch.reverse_compute_at("B", x)
    sch = Schedule(nested())
    (r,) = sch.get_loops("rows")
    with refused(sch, "not inside the same block"):
        sch.compute_at("Row", r)


def test_moving_past_a_write_to_the_input():
    sch = Schedule(overwritten())
    (i,) = sch.get_loops("C")
    cause = 'block "clear" would overwrite A[0] before it is read'
    with refused(sch, cause):
        sch.compute_at("B", i)
    with refused(sch, cause):
        sch.compute_inline("B")


def test_compute_at_after_decompose_reduction():
    sch = Schedule(matmul_relu())
    sch.decompose_reduction("C", sch.get_loops("C")[0])
    i, _ = sch.get_loops("D")
    with refused(
        sch, 'block "C_update" reads the previous value of C[0, 0]', hint="decompose_reduction"
    ):
        sch.compute_at("C_update", i)


@every_size
@pytest.mark.parametrize("decompose_first", [False, True])
def test_reverse_compute_at_an_epilogue(n, decompose_first):
    with accepted(matmul_relu(n)) as sch:
        i_0, j_0, k_0, *_ = tile(sch, "C", 2, 4, 3)
        if decompose_first:
            sch.decompose_reduction("C", k_0)
        sch.reverse_compute_at("D", j_0)
        sch.parallel(i_0)
        assert loops(sch, "D").endswith(" ax0:2 ax1:4")


def test_reverse_compute_at_a_reducing_consumer():
    total = block("S", "S[vi] += B[vi, vk]", "S[vi] = 0.0", i=7, k=7)
    producer = block("B", "B[vi, vj] = A[vi, vj] * 2.0", i=7, j=7)
    with accepted(kernel(alloc("B", "7, 7"), producer, total, A="7, 7", S="7")) as sch:
        sch.reverse_compute_at("S", tile(sch, "B", 2, 4)[1])


def test_reverse_compute_at_keeps_an_output_of_the_producer():
    steps = block("B", "B[vi] = A[vi] * 2.0", i=8), block("C", "C[vi] += B[vi]", i=8)
    with accepted(kernel(*steps, A="8", B="8", C="8")) as sch:
        sch.reverse_compute_at("C", sch.get_loops("B")[0])


def test_reverse_compute_at_ahead_of_a_second_producer():
    sch = Schedule(diamond())
    (i,) = sch.get_loops("B")
    with refused(sch, 'block "D" would read C[0] before it is written'):
        sch.reverse_compute_at("D", i)


@every_size
def test_compute_inline(n):
    with accepted(window(n)) as sch:
        sch.split(sch.get_loops("B")[0], [None, 4])
        sch.compute_inline("B")
        assert (blocks(sch), temporaries(sch)) == (["C"], {})


def test_compute_inline_into_several_consumers():
    with accepted(diamond()) as sch:
        sch.compute_inline("B")
        sch.compute_inline("C")
        assert blocks(sch) == ["D"]


@pytest.mark.parametrize(
    "store",
    ["B[vj, vi] = A[vi, vj]", "B[7 - vi, vj] = T.float32(vi)", "x = A[vi, vj]\nB[vi, vj] = x * x"],
)
@pytest.mark.parametrize(
    ("step", "name"), [("compute_inline", "B"), ("reverse_compute_inline", "C")]
)
def test_inlining_solves_for_the_iterators(store, step, name):
    steps = block("B", store, i=8, j=8), block("C", "C[vj, vi] = B[vi, vj] + A[0, vj]", i=8, j=8)
    with accepted(kernel(alloc("B", "8, 8"), *steps, A="8, 8", C="8, 8")) as sch:
        getattr(sch, step)(name)


def test_inline_a_packing_and_a_reshape():
    with accepted(chain()) as sch:
        sch.transform_layout("B", "B", lambda i, j: (j // 4, i, j % 4))
        sch.compute_inline("B")
    steps = (
        block("B", "B[vi, vj] = A[vi, vj]", i=2, j=4),
        block("C", "C[vi] = B[vi // 4, vi % 4]", i=8),
    )
    with accepted(kernel(alloc("B", "2, 4"), *steps, A="2, 4", C="8")) as sch:
        sch.reverse_compute_inline("C")


def test_compute_inline_refuses():
    sch = Schedule(matmul_relu())
    with refused(sch, 'block "C" is a reduction', hint="compute_at"):
        sch.compute_inline("C")
    with refused(sch, "D is a parameter", hint="reverse_compute_inline"):
        sch.compute_inline("D")
    with refused(sch, "root"):
        sch.compute_inline("root")


@every_size
def test_reverse_compute_inline_into_tiles(n):
    with accepted(chain(n)) as sch:
        tile(sch, "B", 2, 4)
        sch.reverse_compute_inline("C")
        assert (blocks(sch), temporaries(sch)) == (["B"], {})


def test_reverse_compute_inline_a_slice():
    steps = block("B", "B[vi] = A[vi] * 2.0", i=8), block("C", "C[vi] = B[vi + 2] + 1.0", i=5)
    with accepted(kernel(alloc("B", 8), *steps, A="8", C="5")) as sch:
        sch.reverse_compute_inline("C")


def test_reverse_compute_inline_an_epilogue_into_a_copy_back():
    with accepted(matmul_relu(7)) as sch:
        copy = sch.cache_write("C", 0, "local")
        sch.reverse_compute_at(copy, tile(sch, "C", 2, 4, 3)[1])
        sch.reverse_compute_inline("D")
        assert blocks(sch) == ["C", "C_local"]


@pytest.mark.parametrize(
    ("program", "name", "cause", "hint"),
    [
        (matmul_relu, "D", "partial results of C", "reverse_compute_at"),
        (double, "B", 'block "B" has no producer', ""),
        (diamond, "C", 'block "D" uses B too', ""),
        (lambda: chain(8, "C[vi, vj] = B[vi, vj] + B[vj, vi]"), "C", "several elements of B", ""),
    ],
)
def test_reverse_compute_inline_refuses(program, name, cause, hint):
    sch = Schedule(program())
    with refused(sch, cause, hint=hint):
        sch.reverse_compute_inline(name)


def test_inlining_into_a_copy_of_cells_that_were_never_stored():
    sch = Schedule(chain())
    sch.transform_layout("B", ("write", 0), lambda i, j: (i + j, i))
    copy = sch.cache_read("C", 0, "local")
    with refused(sch, "never written", hint="Inline the reader first"):
        sch.compute_inline("B")
    sch.compute_inline(copy)
    sch.compute_inline("B")


@pytest.mark.parametrize("n", [0, 3, 11])
@pytest.mark.parametrize("is_cache", [False, True], ids=["epilogue", "cache"])
def test_a_consumer_follows_tiles_of_fused_symbolic_loops(is_cache, n):
    with accepted(matmul(SYMBOLIC) if is_cache else matmul_relu(SYMBOLIC), n=n) as sch:
        consumer = sch.cache_write("C", 0, "local") if is_cache else "D"
        i, j, k = sch.get_loops("C")
        outer, inner = sch.split(sch.fuse(i, j), [None, 8])
        sch.reorder(k, inner)
        sch.reverse_compute_at(consumer, outer)
        sch.parallel(outer)
        sch.decompose_reduction("C", k)
    assert loops(sch, consumer) == "i_j_fused_0:? ax0:8"


def test_a_doubt_about_fused_symbolic_tiles_is_stated_as_one():
    sch = Schedule(chain(SYMBOLIC, "C[vi, vj] = B[vi, vj] + B[vj, vi]"))
    outer, _ = sch.split(sch.fuse(*sch.get_loops("B")), [None, 8])
    with refused(sch, "might"):
        sch.reverse_compute_at("C", outer)


def test_a_producer_whose_values_are_read_as_they_change_stays():
    program = kernel(
        alloc("Last", "1"),
        """
        for r, i in T.grid(2, n):
            with T.block("Last"):
                vi = T.axis.spatial(n, i)
                Last[0] = A[vi]
            with T.block("B"):
                vr, vi = T.axis.remap("SS", [r, i])
                B[vr, vi] = Last[0]
        """,
        A="n",
        B="2, n",
    )
    sch = Schedule(program)
    r, _ = sch.get_loops("B")
    with refused(sch, "between the instances"):
        sch.compute_at("Last", r)


def test_an_index_in_a_signature_is_not_read_from_the_block_s_own_cache():
    program = kernel(
        """
        with T.block("outer"):
            for i in range(n):
                with T.block("B"):
                    vi = T.axis.spatial(n, i)
                    B[At[0] % 2] = A[vi]
        """,
        A="n",
        At="1: int32",
        B="2",
    )
    with accepted(program) as sch:
        reads = [region.buffer.name for region in sch.get(sch.get_block("B")).reads]
        sch.cache_read("B", reads.index("At"), "local")


def test_a_unit_iterator_that_would_repeat_the_init_is_not_padded():
    program = kernel(
        """
        for i, j, k in T.grid(n, 1, n):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi] = 0.0
                C[vi] += A[vi, vk] * B[vk, vj]
        """,
        A="n, n",
        B="n, 1",
        C="n",
    )
    sch = Schedule(program)
    with refused(sch, "init would run again"):
        sch.pad_einsum("C", [1, 2, 1])


@pytest.mark.parametrize("size", [1, 9])
def test_a_consumer_follows_a_producer_with_a_symbolic_stride(size):
    stages = block("P", "P[vi] = A[vi] * 2.0", i="n"), block("B", "B[vi] = P[vi] + 1.0", i="n")
    with accepted(kernel(alloc("P", "n"), *stages, n=SYMBOLIC, A="n", B="n"), n=size) as sch:
        part, within = sch.split(*sch.get_loops("P"), [3, None])
        sch.reorder(within, part)
        sch.reverse_compute_at("B", within)
        sch.parallel(within)


def test_a_consumers_inner_loop_does_not_enter_its_bindings():
    shifted = block("C", "for k in range(T.min(2, 7 - vi)):\n    C[vi, k] = B[vi + k]", i=7)
    func = kernel(alloc("B", 7), block("B", "B[vi] = A[vi] * 2.0", i=7), shifted, A=7, C="7, 2")
    sch = Schedule(func)
    with refused(sch, "before it is written"):
        sch.reverse_compute_at("C", *sch.copy().get_loops("B"))
