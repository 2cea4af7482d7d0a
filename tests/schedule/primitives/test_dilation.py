import numpy as np
import pytest
from schedule.checks import accepted, blocks, loops, refused, temporaries
from schedule.programs import SYMBOLIC, alloc, block, kernel
from support import assert_same_results, random_arguments

from tensorir import Schedule


def dilated(at="vi + vr", stride=2, fill="0.0", data="X[{}]"):
    pixel = data.format(f"({at}) // {stride}")
    return f"T.if_then_else(0 <= {at} and ({at}) % {stride} == 0, {pixel}, {fill})"


def conv(term, size=7, taps=3, start="0.0", types=("float32", "float32")):
    return kernel(
        block("Y", f"Y[vi] += {term}", f"Y[vi] = {start}", i=size, r=taps),
        X=f"16: {types[0]}", W=f"8: {types[0]}", Y=f"{size}: {types[1]}",
    )  # fmt: skip


def decomposed(program, **sizes):
    with accepted(program, **sizes) as sch:
        sch.decompose_dilation("Y")
    return sch


@pytest.mark.parametrize("at", ["vi + vr", "vi - vr + 1"])
@pytest.mark.parametrize(
    ("stride", "size", "taps"), [(2, 8, 4), (2, 7, 3), (3, 8, 4), (3, 7, 2), (3, 1, 1)]
)
def test_strides_taps_and_sizes(at, stride, size, taps):
    sch = decomposed(conv(f"{dilated(at, stride)} * W[vr]", size, taps))
    assert blocks(sch) == ["Y_data", "Y_weights", "Y_live", "Y_tap", "Y_skipped", "Y"]
    assert temporaries(sch)["Y_data"] == (stride, -(-size // stride), -(-taps // stride))
    assert loops(sch, "Y") == f"i:{size}"


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("operand", [0, 1], ids=["data", "weight"])
def test_values_that_are_not_finite_reach_the_same_outputs(operand, value):
    program = conv(f"{dilated(stride=3)} * W[vr]", size=8, taps=4)
    sch = Schedule(program)
    sch.decompose_dilation("Y")
    for position in range(4):
        arguments = random_arguments(program)
        arguments[operand][position] = value
        assert_same_results(program, sch, arguments)


@pytest.mark.parametrize(
    "term",
    [
        f"W[2 - vr] * {dilated(fill='1.5')}",
        f"T.if_then_else(vi + vr < 6, {dilated()}, 0.0) * W[vr]",
        f"{dilated(data='T.if_then_else(vi < 4, X[{}], 2.0)')} * W[vr]",
        f"{dilated()} * T.if_then_else(vr > 0 and vr < 2 and W[0] < 2.0, W[vr], 3.0)",
        f"{dilated('2 * vi + vr', 3)} * W[vr]",
        "T.Select((vi + vr) % 3 == 2, X[vi], 0.0) * W[0]",
        f"{dilated()} * T.Cast('float32', vr + 1)",
        f"{dilated('vi * 1000000007 + vr', 3, data='X[vi]')} * W[vr]",
    ],
    ids=["fill", "nested", "two fills", "padded weights", "scaled", "remainder", "index", "wide"],
)
def test_forms_of_the_factors(term):
    decomposed(conv(term, start="0.5"))


@pytest.mark.parametrize(("fill", "is_skipped"), [(0, False), (100, True)])
def test_integers_wrap_and_need_no_sum_of_zeros(fill, is_skipped):
    term = f"{dilated(fill=f'T.int8({fill})')} * W[vr]"
    sch = decomposed(conv(term, start="T.int8(3)", types=("int8", "int8")))
    assert ("Y_skipped" in blocks(sch)) == is_skipped


@pytest.mark.parametrize("types", [("int8", "int32"), ("float16", "float32")])
def test_factors_are_stored_before_their_casts(types):
    narrow, wide = types
    term = f"T.Cast('{wide}', {dilated(fill=f'T.{narrow}(2)')}) * T.Cast('{wide}', W[vr])"
    sch = decomposed(conv(term, start=f"T.{wide}(0)", types=types))
    assert sch.get("Y_data").writes[0].buffer.dtype == narrow


@pytest.mark.parametrize("wide", ["size", "taps"])
def test_iterators_of_two_types(wide):
    decomposed(conv(f"{dilated()} * (W[vr] + T.Cast('float32', vr + vr))", **{wide: "T.int64(5)"}))


def batched(weight="W[vr, vs, vc, vo]", batch="n"):
    is_data = "vh % 2 == 0 and vw % 3 == 1"
    spread = f"Up[vb, vh, vw, vc] = T.if_then_else({is_data}, X[vb, vh // 2, vw // 3, vc], 0.0)"
    update = f"Y[vb, vh, vw, vo] += Up[vb, vh + vr, vw + vs, vc] * {weight}"
    sch = Schedule(kernel(
        alloc("Up", "n, 5, 6, 2"),
        block("Up", spread, b="n", h=5, w=6, c=2),
        block("Y", update, "Y[vb, vh, vw, vo] = 0.0", b=batch, h=3, w=5, o=2, r=3, s=2, c=2),
        n=SYMBOLIC, X="n, 3, 2, 2", W="3, 2, 2, 2", G="n", Y="n, 3, 5, 2",
    ))  # fmt: skip
    sch.compute_inline("Up")
    return sch


@pytest.mark.parametrize("n", [0, 2])
def test_two_axes_and_a_symbolic_batch(n):
    decomposed(batched().mod, n=n)


def test_nothing_is_read_out_of_bounds_for_an_empty_batch():
    sch = batched(weight="G[n - 1]")
    with refused(sch, "G might be read out of bounds when a loop is empty"):
        sch.decompose_dilation("Y")
    sch = batched(batch="n - 1")
    with refused(sch, "extent of vb might be negative"):
        sch.decompose_dilation("Y")


TERM = f"{dilated()} * W[vr]"
VIEW = "V = T.match_buffer(Y[vp, 0:7], [7], 'float32', offset_factor=1)"
THROUGH_VIEW = block("Y", f"V[vi] += {dilated()} * Y[vp, vr]", "V[vi] = 0.0", i=7, r=3)
OVERLAPPING = "S = T.alloc_buffer([7], 'float32', strides=[0])"
INTO_OVERLAPPING = block("Y", f"S[vi] += {TERM}", "S[vi] = 0.0", r=3, i=7)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (conv("X[vi + vr] * W[vr]"), "must be a constant unless"),
        (conv(f"{dilated()} * W[vi]"), "the other factor does not use"),
        (conv(f"{dilated('vi + 2 * vr')} * W[vr]"), "must be a constant unless"),
        (conv(f"{dilated(fill='X[0]')} * W[vr]"), "must be a constant unless"),
        (conv(f"T.if_then_else(vi < 4, {dilated()}, 1.0) * W[vr]"), "must be a constant unless"),
        (conv(TERM.replace(" and ", " or ")), "must be a constant unless"),
        (conv(dilated()), "must add a product"),
        (conv(f"{dilated()} * Y[0]"), "must add a product"),
        (conv(TERM, start="X[0]"), "init that stores a constant"),
        (conv(TERM, taps=0), "positive constant extent"),
        (conv(f"{dilated()} * W[r]"), "uses loop variable r directly"),
        (kernel(block("Y", f"Y[vi] += {TERM}", i=7, r=3), X="16", W="8", Y="7"), "have an init"),
        (
            kernel(block("row", f"{VIEW}\n{THROUGH_VIEW}\n# vp", p=2), X="16", Y="2, 7"),
            "output overlap",
        ),
        (kernel(OVERLAPPING, INTO_OVERLAPPING, X="16", W="8"), "output overlap"),
    ],
)
def test_refusals(program, cause):
    sch = Schedule(program)
    with refused(sch, cause):
        sch.decompose_dilation("Y")


def test_the_loops_must_be_whole():
    sch = Schedule(conv(TERM))
    sch.split(sch.get_loops("Y")[0], [None, 2])
    with refused(sch, "its own unsplit loop"):
        sch.decompose_dilation("Y")
