"""Which plan each kind of model kernel gets. Every result is also checked."""

import numpy as np
import pytest
from auto import kernels as k
from auto.test_cpu_plans import no_rule_gives_way, scheduled, steps, temporaries  # noqa: F401
from support import random_arguments

import tensorir
from tensorir import auto_schedule, preferred_layouts
from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.auto.space import Space
from tensorir.ir import For
from tensorir.ir.traverse import substmts

X86 = "llvm -mtriple=x86_64-linux-gnu -num-cores=2 -mcpu="
AVX2, AVX512 = X86 + "znver3", X86 + "znver4"
ARM = "llvm -mtriple=aarch64-linux-gnu -num-cores=2 -mcpu=neoverse-n1"


def packed(sch):
    """The names of the parameters that are copied."""
    names = (buffer.name for buffer in sch.mod["main"].body[0].alloc_buffers)
    return {name.removesuffix("_pack") for name in names if name.endswith("_pack")}


def intrinsics(sch):
    return [x.arguments["tensor_intrin"] for x in sch.trace.insts if x.name == "tensorize"]


def linear(m, n, depth, term, **shapes):
    dtype = "int32" if "int32" in term and "float32" not in term else "float32"
    product = k.block("Y", {"i": m, "j": n}, f"Y[i, j] += {term}", {"k": depth})
    return k.program({**shapes, "Y": (m, n)}, {}, product, dtype=dtype)


@pytest.mark.parametrize("target", [AVX2, AVX512])
@pytest.mark.parametrize("layout", ["jk", "kj"])
@pytest.mark.parametrize("rows", [1, 4])
def test_weights_that_few_rows_read_are_not_packed(rows, layout, target):
    assert "B" not in packed(auto_schedule(k.gemm(rows, 3072, 768, b=layout), target))


def test_symbolic_rows_get_a_version_for_each_range():
    sizes = [{"m": m} for m in (0, 1, 2, 7, 32, 33, 70)]
    sch = scheduled(k.gemm("m", 130, 96, b="jk"), sizes)
    one, few, many = (sch.get(f"root_v{n}") for n in range(3))
    assert [str(x.predicate) for x in (one, many)] == ["m <= 1", "m > 32"]
    assert not any(x.name.startswith("B_") for x in (*one.alloc_buffers, *few.alloc_buffers))


def test_two_symbolic_axes_of_rows_are_fused():
    product = k.block(
        "Y", {"b": "b", "i": "m", "j": 24}, "Y[b, i, j] += X[b, i, k] * W[j, k]", {"k": 40}
    )
    mod = k.program({"X": ("b", "m", 40), "W": (24, 40), "Y": ("b", "m", 24)}, {}, product)
    sch = scheduled(mod, [{"b": 5, "m": 3}, {"b": 2, "m": 0}, {"b": 0, "m": 2}])
    assert "l_b_l_i_fused" in sch.mod.script()


def test_a_convolution_with_many_channels_reads_its_image_in_place():
    assert packed(auto_schedule(k.conv2d(1, 64, 56, 64, 3), AVX2)) <= {"W"}


@pytest.mark.parametrize("mod", [k.gemm(96, 100, 64, b="jk"), k.conv2d(1, 16, 12, 32, 3, "nchw")])
def test_a_constant_in_its_preferred_layout_is_used_in_place(mod):
    name = mod["main"].buffers[1].name
    (layout,) = preferred_layouts(mod, [name], "llvm -num-cores=2").values()
    relaid = tensorir.Schedule(mod)
    relaid.transform_layout("root", name, layout)
    sch = scheduled(relaid.mod)
    assert name not in packed(sch)
    x, w, expected = random_arguments(mod)
    actual = expected.copy()
    tensorir.build(mod)(x, w, expected), tensorir.build(sch.mod)(x, layout.map_tensor(w), actual)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_preferred_layout_of_bytes_is_the_instructions():
    mod = k.byte_gemm(64, 128, 256)
    relaid = tensorir.Schedule(mod)
    relaid.transform_layout("root", "B", preferred_layouts(mod, ["B"], AVX512)["B"])
    sch = auto_schedule(relaid.mod, AVX512)
    assert "vnni" in intrinsics(sch)[0] and "B" not in packed(sch)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["V"],), "no buffer parameter 'V'"),
        (("B",), "a list"),
        ((["C"],), "writes it"),
        ((["B"], "cuda"), "only for CPUs"),
    ],
)
def test_a_bad_question_about_layouts(arguments, cause):
    with pytest.raises(tensorir.TensorIRError, match=cause):
        preferred_layouts(k.gemm(8, 8, 8), *arguments)


def test_attention_takes_memory_that_does_not_grow_with_the_length():
    short, long = (auto_schedule(k.attention(1, n, n, 16, causal=True), AVX2) for n in (1024, 8192))
    assert long.mod.script().count("T.parallel") <= 3  # two inputs' copies, and the row tiles
    assert "online_reduction" in steps(long) and "T.where" in long.mod.script()
    assert sum(temporaries(long)) <= 8 * sum(temporaries(short)) < 1024 * 1024


@pytest.mark.slow
def test_attention_of_symbolic_lengths():
    sizes = [{"m": m, "n": n} for m, n in ((1, 1), (1, 300), (70, 129), (200, 3))]
    assert "online_reduction" in steps(scheduled(k.attention(2, "m", "n", 16, causal=True), sizes))


ZERO_POINTS = "(T.int32(X[i, k]) - 119) * (T.int32(W[j, k]) - T.int32(Z[j]))"
NIBBLE = "((T.int32(W[j, k // 2]) >> k % 2 * 4) & 15)"


def with_zero_points(m, n, depth):
    shapes = {"X": (m, depth, "uint8"), "W": (n, depth, "int8"), "Z": (n, "int8")}
    return linear(m, n, depth, ZERO_POINTS, **shapes)


def test_zero_points_are_moved_out_for_a_faster_instruction():
    sch = auto_schedule(with_zero_points(128, 256, 256), AVX512)
    assert "factor_out" in steps(sch) and "u8s8_vnni" in intrinsics(sch)[0]
    assert intrinsics(auto_schedule(with_zero_points(128, 256, 256), AVX2)) == [
        "x86.gemm_s16s16_avx2"
    ]
    scheduled(with_zero_points(19, 35, 67))


@pytest.mark.parametrize(
    ("rows", "target", "name"),
    [
        (1, AVX512, "x86.gemv_s8u8_vnni"),
        (32, AVX512, "x86.gemm_u8s8_vnni"),
        (32, ARM, "arm.gemm_s8s8_sdot"),
    ],
)
def test_four_bit_weights_by_bytes_use_the_dot_product_instruction(rows, target, name):
    shapes = {"X": (rows, 2048, "int8"), "W": (512, 1024, "uint8")}
    mod = linear(rows, 512, 2048, f"T.int32(X[i, k]) * ({NIBBLE} - 8)", **shapes)
    assert intrinsics(auto_schedule(mod, target))[0].startswith(name)


@pytest.mark.parametrize("rows", [1, 21])
def test_four_bit_weights_are_widened_in_registers_or_as_they_are_packed(rows):
    mod = k.program(
        {"X": (rows, 128), "W": (40, 64, "uint8"), "S": (40, 4), "Y": (rows, 40)},
        {"Wide": (40, 128)},
        k.block(
            "widen", {"j": 40, "k": 128}, f"Wide[j, k] = T.float32({NIBBLE} - 8) * S[j, k // 32]"
        ),
        k.block("Y", {"i": rows, "j": 40}, "Y[i, j] += X[i, k] * Wide[j, k]", {"k": 128}),
    )
    sch = scheduled(mod)
    assert "Wide" not in sch.mod.script() and (rows > 1 or "W" not in packed(sch))


@pytest.mark.parametrize(("scale", "is_moved"), [(0.125, True), (0.3, False)])
def test_only_an_exact_scale_leaves_a_sum_of_floats(scale, is_moved):
    mod = linear(16, 32, 64, f"A[i, k] * B[j, k] * {scale}", A=(16, 64), B=(32, 64))
    sch = scheduled(mod)
    assert ("factor_out" in steps(sch)) == is_moved
    a, b, y = np.full((16, 64), 1e19, "f4"), np.full((32, 64), 1e18, "f4"), np.empty((16, 32), "f4")
    tensorir.build(sch.mod)(a, b, y)  # Without the scale, the sum would overflow.
    np.testing.assert_allclose(y, 64e37 * scale, rtol=1e-5)


def test_a_product_inside_another_block():
    sch = tensorir.Schedule(k.gemm(64, 48, 40))
    sch.blockize(sch.split(sch.get_loops("C")[0], [4, 16])[1])
    assert {"vectorize", "pack_write", "parallel"} <= set(steps(scheduled(sch.mod)))


@pytest.mark.parametrize("cell", ["i, j", "j, i"])
def test_a_scan_is_vectorized_along_its_other_axis(cell):
    before = cell.replace("j", "j - 1")
    mod = tensorir.parse(f"""
@T.prim_func
def main(X: T.Buffer((300, 300)), Y: T.Buffer((300, 300))):
    for a, b in T.grid(300, 300):
        with T.block("scan"):
            i = T.axis.spatial(300, a)
            j = T.axis.scan(300, b)
            Y[{cell}] = T.if_then_else(j == 0, 0.0, Y[{before}]) + X[{cell}]
""")
    assert {"vectorize", "parallel"} <= set(steps(scheduled(mod)))


class Recording(Choices):
    def __init__(self):
        self.open = set()

    def choose(self, name, costs):
        self.open |= {name} if len(costs) > 1 else set()
        return super().choose(name, costs)


def test_a_search_is_offered_plans_only_for_the_version_that_it_times():
    choices = Recording()
    space = Space(Machine.of(tensorir.Target(AVX2)), sizes={"m": 200})
    space.apply(tensorir.Schedule(k.gemm("m", 3072, 768, b="jk")), choices)
    fields = {name.rpartition(".")[2] for name in choices.open}
    assert {"intrinsic", "a", "b", "depth", "panels", "tiles"} <= fields
    assert {name.partition("/")[0] for name in choices.open} == {"versions", "root_v2"}


@pytest.mark.parametrize(
    "mod",
    [k.gemm(40, 40, 0), k.gemm(0, 40, 40), k.reduction((30, 0), "i"), k.gemm(10**9 + 7, 16, 16)],
)
def test_extreme_sizes_are_planned(mod):
    assert tensorir.build(auto_schedule(mod).mod)


def test_elements_that_are_wider_than_a_register():
    mod = k.program(
        {"X": (64,), "Y": (64,)}, {}, k.block("Y", {"i": 64}, "Y[i] = X[i]"), dtype="float32x64"
    )
    assert tensorir.build(auto_schedule(mod).mod)


def test_a_gathered_constant_has_no_layout():
    shapes = {"A": (48, 32), "B": (256, 64), "L": (32, "uint8")}
    assert preferred_layouts(linear(48, 64, 32, "A[i, k] * B[L[k], j]", **shapes), ["B", "L"]) == {}


def planned_for_small_caches(mod, choices=None, cores=2):
    """With these, a small program takes the paths of a large one."""
    machine = Machine(tensorir.Target(), cores, l1=1024, l2=4096)
    sch = Space(machine).apply(tensorir.Schedule(mod), choices or Choices())
    expected = random_arguments(mod)
    actual = [array.copy() for array in expected]
    tensorir.build(mod)(*expected), tensorir.build(sch.mod)(*actual)
    np.testing.assert_allclose(actual[-1], expected[-1], rtol=1e-4, atol=1e-3)
    return sch


@pytest.mark.parametrize(("rows", "depth", "cores"), [(1, 512, 2), (3, 331, 2), (1, 203, 5)])
def test_each_thread_streams_its_own_rows_of_a_weight(rows, depth, cores):
    sch = planned_for_small_caches(k.gemm(rows, 500, depth), cores=cores)
    outer = sch.get(next(x for x in sch.get_loops("C_rf_update") if sch.get(x).kind == "parallel"))
    assert outer.loop_var.name.startswith("l_k_0")


def test_the_terms_of_many_rows_stay_together():
    assert "C_rf" not in planned_for_small_caches(k.gemm(40, 100, 1500)).mod.script()


@pytest.mark.parametrize("channels", [4, 10])
def test_the_groups_of_an_image_with_channels_last_share_vectors(channels):
    term = f"S[g] += X[p, g * {channels} + c]"
    total = k.block("S", {"g": 16}, term, {"p": 70, "c": channels})
    sch = scheduled(k.program({"X": (70, 16 * channels), "S": (16,)}, {}, total))
    assert f"S_rf = T.alloc_buffer((16, {channels}))" in sch.mod.script()


class WithTerms(Choices):
    def choose(self, name, costs):
        if name.endswith(".lanes") and "depth" in costs:
            return "depth"
        return super().choose(name, costs)


@pytest.mark.parametrize(
    "mod", [k.gemm(200, 3, 64), k.gemm(8, 12, 256, b="jk", c="ji"), k.gemm(5, 7, 512, b="jk")]
)
def test_dot_products_whose_results_are_not_contiguous(mod):
    assert "rfactor" in steps(planned_for_small_caches(mod, WithTerms()))


def test_a_version_for_few_rows_has_threads_when_every_size_is_symbolic():
    few = auto_schedule(k.gemm("m", "n", "p"), AVX2).get("root_v0")
    assert "parallel" in {x.kind for x in substmts(few.body) if isinstance(x, For)}


def test_a_search_is_not_offered_two_blockings_of_one_program():
    choices = Recording()  # With one row, there is only one order of the outer loops.
    Space(Machine.of(tensorir.Target(AVX2))).apply(tensorir.Schedule(k.gemm(1, 768, 64)), choices)
    fields = {name.rpartition(".")[2] for name in choices.open}
    assert "panels" in fields and "order" not in fields
