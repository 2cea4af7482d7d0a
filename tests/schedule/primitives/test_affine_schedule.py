"""`apply_affine_schedule`."""

import pytest
from schedule.checks import accepted, blocks, loops, refused
from schedule.plain_loops import AWKWARD, program, raised

from tensorir import Schedule
from tensorir.analysis.polyhedra import notation

MAP = "for i in range(n):\n    for j in range(n):\n        B[i, j] = A[j, i] + i"
WAVE = (
    "for i in range(1, n):\n    for j in range(1, n):\n        A[i, j] += A[i - 1, j] - A[i, j - 1]"
)
SUM = "for i in range(n):\n    for k in range(n):\n        X[i] += A[i, k]"
PAIR = """
for i in range(n):
    X[i] = Z[i] + 1
for i in range(n - 1):
    Y[i] = X[i] + X[i + 1]
"""


def apply(sch, text, parallel=(), nests=None):
    """Reschedule the nests of some blocks, or of all."""
    tops = {(x := sch.get_loops(name)[0]).id: x for name in nests or blocks(sch)}
    return sch.apply_affine_schedule([*tops.values()], text, parallel)


def assert_refused(body, text, cause, parallel=(), hint=""):
    sch = Schedule(program(body))
    tops = {(x := sch.get_loops(block)[0]).id: x for block in sch.raise_loops()}
    with refused(sch, cause, hint=hint):
        sch.apply_affine_schedule([*tops.values()], text, parallel)


@pytest.mark.parametrize(
    "text",
    [
        "{ B[i, j] -> [j, i] }",
        "{ B[a, b] -> [-a, 3 * b - 100] }",
        "{ B[i, j] -> [floor(i/4), floor(j/3), i mod 4, j] }",
        "{ B[i, j] -> [i + j] }",
        "{ B[i, j] -> [] }",
        "{ B[i, j] -> [max(i, j), min(i, j), i] }",
        "{ B[i, j] -> [[j] -> [i]] }",
        "{ B[i, j] -> [0, i, j] : i mod 2 = 0; B[i, j] -> [1, j] : i mod 2 = 1; }",
        "[n] -> { B[i, j] -> [tile = floor(i/32), j, i] : i < n - 1; B[i, j] -> [n, j] : i >= n - 1 }",
    ],
)
def test_independent_instances_can_run_in_any_order(text):
    with raised(MAP) as sch:
        apply(sch, text)


def test_a_wavefront_of_tiles():
    text = "{ A[i, j] -> [wave = floor(i/2) + floor(j/2), tile = floor(j/2), i, j] }"
    with raised(WAVE) as sch:
        apply(sch, text, ["tile"])
        found = [sch.get(loop) for loop in sch.get_loops("A")]
        assert [x.loop_var.name for x in found] == ["wave", "tile", "c2", "c3"]
        assert [x.kind for x in found] == ["serial", "parallel", "serial", "serial"]


def test_shifted_nests_are_fused():
    with raised(PAIR) as sch:
        apply(sch, "{ X[i] -> [i, 0]; Y[i] -> [i + 1, 1] }")
        assert sch.get(sch.get_loops("X")[0]) is sch.get(sch.get_loops("Y")[0])


def test_a_block_in_two_pieces_is_copied():
    with raised(MAP) as sch:
        made = apply(sch, "{ B[i, j] -> [0, i, j] : j <= i; B[i, j] -> [1, j, i] : j > i }")
        assert [sch.get(block).name_hint for block in made] == ["B", "B_1"]
        sch.split(sch.get_loops("B_1")[-1], [None, 2])


def test_the_steps_of_a_sum_can_be_reversed():
    with raised(SUM) as sch:
        apply(sch, "{ X[i, k] -> [-k, row = i] }", ["row"])


@pytest.mark.parametrize(("order", "is_legal"), [("k, i", True), ("i, -k", False)])
def test_an_init_still_runs_first(order, is_legal):
    body = "for i in range(n):\n    X[i] = 1\n    for k in range(4):\n        X[i] += S[k]"
    text = f"{{ X[i, k] -> [{order}] }}"
    if is_legal:
        with raised(body) as sch:
            apply(sch, text)
    else:
        assert_refused(body, text, "X[")


def test_old_kinds_and_annotations_are_dropped():
    with raised(MAP) as sch:
        i, j = sch.get_loops("B")
        sch.vectorize(j)
        sch.annotate(i, "note", 1)
        apply(sch, "{ B[i, j] -> [i, j] }")
        assert [(x.kind, len(x.annotations)) for x in map(sch.get, sch.get_loops("B"))] == [
            ("serial", 0)
        ] * 2


def test_the_variable_of_an_enclosing_loop_is_a_parameter():
    with raised(AWKWARD["a triangular reduction"]) as sch:
        i, k = sch.get_loops("X_1")
        sch.parallel(i)
        sch.apply_affine_schedule([k], "[i] -> { X_1[k] -> [i - k] }")


def test_a_nest_inside_a_block():
    with raised(SUM) as sch:
        sch.blockize(sch.get_loops("X")[1])
        apply(sch, "{ X[k] -> [k mod 2, k] }", nests=["X"])
        apply(sch, "{ X_o[i] -> [-i] }", nests=["X_o"])


def test_int64_and_int32_loops():
    with raised(AWKWARD["an int64 triangle"]) as sch:
        apply(sch, "[n, wide] -> { L[i, j] -> [wide - j, i + n] }")


def test_a_nest_that_never_runs_disappears():
    with raised("for i in range(0):\n    S[i] = 1") as sch:
        assert apply(sch, "{ }") == []


def test_a_unit_loop_has_a_coordinate():
    with raised("for u in range(1):\n    for i in range(n):\n        X[i] = u") as sch:
        apply(sch, "{ X[u, i] -> [i, u] }")
        assert loops(sch, "X") == "c0:?"


def test_names_that_isl_cannot_read_are_changed():
    nests = (
        f'for i in range(n):\n    with T.block("{name}"):\n'
        f"        v = T.axis.spatial(n, i)\n        X[v] = X[v] * 2 + {k}"
        for k, name in enumerate(["max", "größe", "B", "B", "2nd"])
    )
    names = ["xmax", "gr__e", "B", "B_1", "x2nd"]
    with accepted(program("\n".join(nests))) as sch:
        tops = [sch.get_loops(block)[0] for block in sch.get_child_blocks("root")]
        with refused(sch, "not a map", hint="; ".join(f"{name}[i] -> [...]" for name in names)):
            sch.apply_affine_schedule(tops, "")
        pieces = "; ".join(f"{name}[i] -> [p = i, {k}]" for k, name in enumerate(names))
        sch.apply_affine_schedule(tops, f"{{ {pieces} }}", ["p"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("B[i, j] -> [i, j]", "not a map"),
        ("{ B[i, j] -> [i * j] }", "isl cannot read"),
        ("{ B[i, j] -> [i, n] }", "several times"),
        ("{ B[i, j] -> [i, j }", "isl cannot read"),
        ("{ B[i, j] -> [größe] }", "isl cannot read"),
        ("{ Q[i, j] -> [i, j] }", "does not name a block"),
        ("{ B[i] -> [i] }", "does not name a block"),
        ("{ [i, j] -> [i, j] }", "does not name a block"),
        ("[m] -> { B[i, j] -> [i + m, j] }", "a size named m"),
        ("{ }", 'block "B" has no time'),
        ("{ B[i, j] -> [i, j] : i != 3 }", "has no time at (i=3,"),
        ("{ B[i, j] -> [i/2, j] }", "has no time"),
        ("{ B[i, j] -> [0] : i <= j; B[i, j] -> [1] : i >= j }", "several times"),
        ("{ B[i, j] -> [i, t] : t >= j }", "several times"),
        ("{ B[i, j] -> [i + 2147483648, j] }", "not under 2147483648"),
        ("{ B[i, j] -> [i + 2^70, j] }", "cannot contain ^"),
        ("{ B[i, j] -> [p = i, p' = j] }", "cannot contain '"),
        ("{ B[i, j] -> [i, j] } { B[i, j] -> [j, i] }", "not a map"),
        ("{ B[i, j] -> [2000000000*i + 2000000001*j, i, j] }", "could overflow"),
        (f"{{ B[i, j] -> [{'0, ' * 48}i] }}", "more than 48 dimensions"),
    ],
    ids=lambda value: value[:40],
)
def test_malformed_text_is_refused(text, cause):
    assert_refused(MAP, text, cause)


@pytest.mark.parametrize(
    ("body", "text", "cause"),
    [
        (WAVE, "{ A[i, j] -> [-i, j] }", "A["),
        (WAVE, "{ A[i, j] -> [i] }", "A["),
        (PAIR, "{ X[i] -> [i, 0]; Y[i] -> [i, 1] }", "X[1]"),
        (PAIR, "{ X[i] -> [i]; Y[i] -> [i + 1] }", "X[1]"),
        ("for i in range(n):\n    S[X[i] % 4] = i", "{ S[i] -> [-i] }", "S"),
        ("for i in range(n):\n    print(i)", "{ call[i] -> [-i] }", "print"),
        (AWKWARD["an alias"], "{ Next[i] -> [-i] }", "same memory"),
    ],
    ids=["reversed", "tied", "fused", "tied blocks", "scatter", "print", "alias"],
)
def test_a_dependence_must_keep_its_order(body, text, cause):
    assert_refused(body, text, cause)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (WAVE, "{ A[i, j] -> [p = i, j] }"),
        (WAVE, "{ A[i, j] -> [i, p = j] }"),
        (SUM, "{ X[i, k] -> [i, p = k] }"),
        (PAIR, "{ X[i] -> [p = i, 0]; Y[i] -> [p = i + 1, 1] }"),
    ],
    ids=["outer", "inner", "sum", "fused"],
)
def test_a_race_is_refused(body, text):
    assert_refused(body, text, "parallel loop p would share", ["p"])


def test_an_unknown_parallel_loop_is_refused():
    assert_refused(MAP, "{ B[i, j] -> [row = i, j] }", 'no loop named "rows"', ["rows"], "row")


@pytest.mark.parametrize(
    ("title", "cause"),
    [("loaded bounds", "not affine"), ("continue", "not affine"), ("assert", "it has a")],
)
def test_a_nest_without_a_model_is_refused(title, cause):
    assert_refused(AWKWARD[title], "{ }", cause)


def test_the_loops_must_be_adjacent_and_unbound():
    sch = Schedule(program(PAIR))
    first, second = (sch.get_loops(block)[0] for block in sch.raise_loops())
    for given in [second, first], [first, first]:
        with refused(sch, "do not follow each other"):
            sch.apply_affine_schedule(given, "{ }")
    with refused(sch, "no loops"):
        sch.apply_affine_schedule([], "{ }")
    sch.bind(first, "threadIdx.x")
    with refused(sch, "bound to threads"):
        sch.apply_affine_schedule([first], "{ X[i] -> [i] }")


@pytest.mark.parametrize("quota", [1, 10, 300])
def test_isl_has_a_quota(quota, monkeypatch):
    monkeypatch.setattr(notation, "QUOTA", quota)
    assert_refused(WAVE, "{ A[i, j] -> [i + j, j] }", "more than its quota")
