import pytest
from schedule.checks import accepted, blocks, loops, refused, temporaries, tile
from schedule.programs import SYMBOLIC, block, every_size, kernel, matmul, matmul_relu, row_sum

from tensorir import Schedule


@every_size
@pytest.mark.parametrize("position", [0, 2])
def test_decompose_reduction_then_parallel(n, position):
    with accepted(matmul(n)) as sch:
        update = sch.get_block("C")
        nest = tile(sch, "C", 2, 4, 3)
        init = sch.decompose_reduction(update, nest[position])
        assert [sch.get(b).name_hint for b in (init, update)] == ["C_init", "C_update"]
        assert loops(sch, init).endswith(" i_1_init:2 j_1_init:4")
        sch.parallel(nest[0])
        sch.vectorize(sch.get_loops(init)[-1])


def test_decompose_reduction_keeps_the_kinds_of_loops():
    with accepted(matmul()) as sch:
        i, j, k = sch.get_loops("C")
        sch.reorder(k, j)
        sch.parallel(i)
        sch.vectorize(j)
        init = sch.decompose_reduction("C", i)
        assert [sch.get(x).kind for x in sch.get_loops(init)] == ["parallel", "vectorized"]


def test_decompose_reduction_inside_a_reduction_loop():
    with accepted(row_sum(7)) as sch:
        _, k_1 = sch.split(sch.get_loops("S")[1], [None, 4])
        sch.decompose_reduction("S", k_1)


def test_decompose_reduction_under_a_fused_loop():
    with accepted(row_sum(7)) as sch:
        sch.decompose_reduction("S", sch.fuse(*sch.get_loops("S")))


def test_decompose_reduction_with_an_init_that_reads():
    with accepted(row_sum(start="A[vi, 0] + S[vi]")) as sch:
        sch.decompose_reduction("S", sch.get_loops("S")[0])


def test_decompose_reduction_refuses():
    sch = Schedule(matmul_relu())
    i, _ = sch.get_loops("D")
    with refused(sch, 'block "D" has no T.init()'):
        sch.decompose_reduction("D", i)
    with refused(sch, 'loop i is not one of the loops of block "C"'):
        sch.decompose_reduction("C", i)


@every_size
@pytest.mark.parametrize(("part", "mark"), [(0, "parallel"), (1, "vectorize")])
def test_rfactor_makes_a_loop_concurrent(n, part, mark):
    with accepted(row_sum(n, start="1.5")) as sch:
        loop = sch.split(sch.get_loops("S")[1], [None, 4])[part]
        partial = sch.rfactor(loop, factor_axis=-1)
        assert (sch.get(partial).name_hint, blocks(sch)) == ("S_rf", ["S_rf", "S"])
        getattr(sch, mark)(sch.get_loops(partial)[1 + part])


@pytest.mark.parametrize(("axis", "shape"), [(0, (2, 8, 8)), (1, (8, 2, 8)), (-1, (8, 8, 2))])
def test_factor_axis(axis, shape):
    with accepted(matmul()) as sch:
        sch.rfactor(sch.split(sch.get_loops("C")[2], [2, 4])[0], axis)
        assert temporaries(sch) == {"C_rf": shape}
        assert loops(sch, "C") == "i:8 j:8 k_0:2"


@pytest.mark.parametrize(
    ("update", "start", "dtype"),
    [
        ("S[0] = T.max(A[vk], S[0])", 'T.min_value("float32")', "float32"),
        ("S[0] = T.min(S[0], A[vk])", "0.25", "float32"),
        ("S[0] = S[0] * A[vk]", "2.0", "float32"),
        ("S[0] = S[0] - A[vk]", "1.0", "float32"),
        ("S[0] = S[0] ^ A[vk]", "5", "int32"),
        ("S[0] = S[0] + A[vk] * A[vk] + 1", "0", "int8"),
        ("S[0] = S[0] + A[vk]", None, "float32"),
    ],
)
def test_rfactor_operators(update, start, dtype):
    total = block("S", update, start and f"S[0] = {start}", k=7)
    with accepted(kernel(total, A=f"7: {dtype}", S=f"1: {dtype}")) as sch:
        sch.rfactor(sch.split(sch.get_loops("S")[0], [None, 3])[1], 0)


def test_rfactor_twice_and_with_fused_reduce_loops():
    total = block("S", "S[()] += A[vj, vk]", "S[()] = 0.0", j=5, k=7)
    with accepted(kernel(total, A="5, 7", S="")) as sch:
        outer, _, _ = sch.split(sch.fuse(*sch.get_loops("S")), [2, None, 4])
        sch.parallel(sch.get_loops(sch.rfactor(outer, 0))[0])
        sch.rfactor(sch.get_loops("S_rf")[-1], 1)
        assert blocks(sch) == ["S_rf_rf", "S_rf", "S"]


def test_rfactor_after_compute_at():
    with accepted(matmul_relu(7)) as sch:
        sch.compute_at("C", sch.get_loops("D")[0])
        sch.rfactor(sch.split(sch.get_loops("C")[-1], [None, 4])[1], 2)


def test_rfactor_after_decompose_reduction():
    with accepted(row_sum(7)) as sch:
        i, k = sch.get_loops("S")
        sch.decompose_reduction("S", i)
        sch.rfactor(sch.split(k, [None, 4])[1], 1)


def test_rfactor_two_sums_in_one_block():
    update = "S[vi] += A[vi, vk]\nQ[vi] += A[vi, vk] * A[vi, vk]"
    both = block("moments", update, "S[vi] = 0.0; Q[vi] = 0.0", i=3, k=7)
    with accepted(kernel(both, A="3, 7", S="3", Q="3")) as sch:
        sch.rfactor(sch.split(sch.get_loops("moments")[1], [None, 4])[1], 1)
        assert temporaries(sch) == {"S_rf": (3, 4), "Q_rf": (3, 4)}


def argmax(keeps):
    update = f"at = T.Select({keeps}, At[vi], vk)\nbest = T.Select(Best[vi] > A[vi, vk], Best[vi], A[vi, vk])\nAt[vi] = at\nBest[vi] = best"
    both = block("argmax", update, "At[vi] = -1; Best[vi] = -100", i=4, k=30)
    return kernel(both, A="4, 30: int32", At="4: int32", Best="4: int32")


def test_rfactor_argmax():
    keeps = "Best[vi] > A[vi, vk] or (Best[vi] == A[vi, vk] and At[vi] < vk)"
    with accepted(argmax(keeps)) as sch:
        sch.rfactor(sch.split(sch.get_loops("argmax")[1], [None, 4])[1], 1)


@pytest.mark.parametrize("factors", [[None, 4], [30, 1], None])
def test_rfactor_an_argmax_in_order_over_its_outermost_loop(factors):
    with accepted(argmax("Best[vi] >= A[vi, vk]")) as sch:
        _, k = sch.get_loops("argmax")
        sch.parallel(sch.get_loops(sch.rfactor(sch.split(k, factors)[0] if factors else k, 1))[1])


def test_rfactor_shows_the_argmax_that_it_accepts():
    sch = Schedule(argmax("Best[vi] >= A[vi, vk]"))
    outer, inner = sch.split(sch.get_loops("argmax")[1], [None, 5])
    with refused(sch, "commutative", hint="only its outermost reduction loop"):
        sch.rfactor(inner, 1)
    # The last of equal values wins, and so might an init that is met again.
    sch = Schedule(argmax("Best[vi] > A[vi, vk]"))
    outer, inner = sch.split(sch.get_loops("argmax")[1], [None, 5])
    with refused(sch, "commutative", hint="Best[vi] == A[vi, vk] and At[vi] < vk"):
        sch.rfactor(outer, 1)


@pytest.mark.parametrize("is_parallel_first", [False, True])
def test_decompose_reduction_in_a_parallel_tile_of_fused_symbolic_loops(is_parallel_first):
    with accepted(matmul(SYMBOLIC)) as sch:
        i, j, k = sch.get_loops("C")
        outer, inner = sch.split(sch.fuse(i, j), [None, 8])
        sch.reorder(k, inner)
        if is_parallel_first:
            sch.parallel(outer)
        sch.decompose_reduction("C", k)
        if not is_parallel_first:
            sch.parallel(outer)


@pytest.mark.parametrize(("first", "second"), [(9, 9), (8, 9), (9, 8)])
def test_fused_tiles_that_overlap_are_not_parallel(first, second):
    stores = [
        f"    for v in range({extent}):\n        A[(o * 8 + v) // n, (o * 8 + v) % n] = {extent}.0"
        for extent in (first, second)
    ]
    loop = "\n".join(
        ["for o in range((n * n - 1) // 8):", *stores, "    with T.block('end'): pass"]
    )
    sch = Schedule(kernel(loop, n=SYMBOLIC, A="n, n"))
    (outer,) = sch.get_loops("end")
    with refused(sch, "might share A"):
        sch.parallel(outer)


@pytest.mark.parametrize("n", [0, 3])
def test_cache_write_after_decomposing_a_reduction_that_may_be_empty(n):
    total = block("S", "S[vi] += A[vi, vk]", "S[vi] = 0.0", i=4, k="n")
    with accepted(kernel(total, n=SYMBOLIC, A="4, n", S="4"), n=n) as sch:
        sch.decompose_reduction("S", sch.get_loops("S")[1])
        sch.cache_write("S_update", 0, "local")


def test_rfactor_refuses():
    sch = Schedule(row_sum())
    i, k = sch.get_loops("S")
    with refused(sch, 'loop i is not a reduction loop of block "S"'):
        sch.rfactor(i, 0)
    with refused(sch, "factor_axis must be from -2 to 1"):
        sch.rfactor(k, 2)
    sch.compute_at(sch.cache_read("S", 0, "local"), k)
    with refused(sch, "loop k must contain one block"):
        sch.rfactor(k, 0)
    sch = Schedule(row_sum(update="S[vi] = S[vi] * 0.5 + A[vi, vk]"))
    _, k = sch.get_loops("S")
    with refused(sch, "not known to be commutative and associative"):
        sch.rfactor(k, 0)


def test_two_sums_through_lets():
    update = "s = S[vi] + A[vi, vk]\nq = Q[vi] + A[vi, vk] * A[vi, vk]\nS[vi] = s\nQ[vi] = q"
    both = block("moments", update, "S[vi] = 0.0; Q[vi] = 0.0", i=3, k=7)
    with accepted(kernel(both, A="3, 7", S="3", Q="3")) as sch:
        k_0, k_1 = sch.split(sch.get_loops("moments")[1], [None, 4])
        sch.reorder(k_1, k_0)
        sch.rfactor(k_1, 1)


def test_the_total_of_a_loop_bound_to_threads_is_serial():
    sch = Schedule(matmul())
    k = sch.get_loops("C")[2]
    sch.bind(k, "threadIdx.x")
    sch.rfactor(k, 0)
    total = sch.get(sch.get_loops("C")[2])
    assert (total.kind, total.thread) == ("serial", "")


def test_rfactor_of_a_reduction_that_also_runs_outside_its_scope():
    program = kernel(
        """
        for r in range(3):
            with T.block("outer"):
                for s in range(4):
                    with T.block("Sum"):
                        vr, vs = T.axis.remap("RR", [r, s])
                        with T.init():
                            Sum[0] = 0.0
                        Sum[0] += A[vr, vs]
        """,
        A="3, 4",
        Sum="1",
    )
    with accepted(program) as sch:
        sch.rfactor(sch.get_loops("Sum")[0], 0)


@pytest.mark.parametrize("start", ["3", "n // 2"])
@pytest.mark.parametrize("position", [1, 2])
def test_rfactor_of_loops_that_do_not_start_at_zero(start, position):
    nest = f"""for i in range(2):
    for k in range({start}, {start} + 3):
        for p in range(-1, 2):
            with T.block("S"):
                vi = T.axis.spatial(2, i)
                vk = T.axis.reduce(({start}, {start} + 3), k)
                vp = T.axis.reduce((-1, 2), p)
                with T.init():
                    S[vi] = 1.0
                S[vi] += A[vk + vp + 1]"""
    with accepted(kernel(nest, n=SYMBOLIC, A="n + 8", S=2, Size="n")) as sch:
        sch.rfactor(sch.get_loops("S")[position], 0)
    assert temporaries(sch) == {"S_rf": (3, 2)}
