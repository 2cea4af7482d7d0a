from textwrap import indent

import pytest
from schedule.checks import accepted, blocks, loops, refused, temporaries, tile
from schedule.programs import (
    block,
    chain,
    diamond,
    double,
    every_size,
    kernel,
    matmul,
    nested,
    overwritten,
    relax,
    row_sum,
    window,
)

import tensorir
from tensorir import Schedule


@every_size
def test_caches_of_every_operand_in_tiles(n):
    with accepted(matmul(n)) as sch:
        i_0, j_0, k_0, *_ = tile(sch, "C", 2, 4, 3)
        sch.compute_at(sch.cache_read("C", 0, "shared"), k_0)
        sch.compute_at(sch.cache_read("C", "B", "local"), k_0)
        sch.reverse_compute_at(sch.cache_write("C", 0, "local"), j_0)
        sch.parallel(i_0)
        assert blocks(sch) == ["A_shared", "B_local", "C", "C_local"]


def test_cache_of_a_cache_and_a_tagged_scope():
    with accepted(double()) as sch:
        sch.cache_read("B", read_buffer_index=0, storage_scope="shared")
        sch.cache_read("B", 0, "global.A_reg")
        assert blocks(sch) == ["A_shared", "A_shared_global.A_reg", "B"]


@pytest.mark.parametrize(("consumers", "of_c"), [(None, "B_local"), (["D"], "B")])
def test_cache_read_consumer_blocks(consumers, of_c):
    with accepted(diamond()) as sch:
        sch.cache_read("D", 0, "local", consumer_blocks=consumers)
        assert [sch.get(name).reads[0].buffer.name for name in "CD"] == [of_c, "B_local"]


@pytest.mark.parametrize(("consumers", "read"), [(None, "B"), (["C"], "B_local")])
def test_cache_write_consumer_blocks(consumers, read):
    with accepted(diamond()) as sch:
        sch.cache_write("B", 0, "local", consumer_blocks=consumers)
        assert [sch.get(name).reads[0].buffer.name for name in "CD"] == [read, "B"]


def test_caches_after_compute_at():
    with accepted(window(7)) as sch:
        sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 3])[0])
        assert loops(sch, sch.cache_read("C", 0, "local")) == "i_0:3 ax0:5"
        assert loops(sch, sch.cache_write("B", 0, "shared")) == "i_0:3 ax0:5"


@pytest.mark.parametrize("name", ["Row", "C", "rows"])
def test_caches_in_and_around_a_nested_block(name):
    with accepted(nested(7)) as sch:
        sch.cache_read(name, 0, "local")
        sch.cache_write(name, 0, "shared")


def test_cache_read_sees_the_version_that_its_block_does():
    with accepted(overwritten()) as sch:
        sch.cache_read("C", "A", "local")
        assert blocks(sch) == ["B", "clear", "A_local", "C"]


def test_cache_read_refuses():
    sch = Schedule(matmul())
    with refused(sch, "no read buffer 2", hint="0 is A, 1 is B"):
        sch.cache_read("C", 2, "local")
    with refused(sch, 'uses no buffer "b"', hint='"B"'):
        sch.cache_read("C", "b", "local")
    with refused(sch, "not the name of a storage scope", hint='"shared"'):
        sch.cache_read("C", 0, "my scope")
    sch = Schedule(relax())
    with refused(sch, 'block "relax" writes A[', "while it is in the cache"):
        sch.cache_read("relax", 0, "local")


def test_cache_write_after_decompose_reduction():
    with accepted(matmul(7)) as sch:
        _, j, k = sch.get_loops("C")
        sch.decompose_reduction("C", k)
        sch.reverse_compute_at(sch.cache_write("C_update", 0, "local"), j)
        assert sch.get("C_init").writes[0].buffer.name == "C_local"


@pytest.mark.parametrize("store", ["B[vi * 2 + 1] = A[vi]", "B[vi + 3] = A[vi]"])
def test_cache_write_copies_back_only_what_was_written(store):
    with accepted(kernel(block("B", store, i=4), A="4", B="8")) as sch:
        sch.cache_write("B", 0, "local")


@every_size
def test_cache_inplace_is_for_updates(n):
    with accepted(relax(n)) as sch:
        with refused(sch, "reads the previous value", hint="cache_inplace"):
            sch.cache_write("relax", 0, "local")
        assert len(sch.cache_inplace("relax", 0, "local")) == 2
        assert blocks(sch) == ["A_local", "relax", "A_local"]


def test_cache_inplace_of_an_input():
    sch = Schedule(double())
    with refused(sch, 'block "B" does not write A', hint="cache_read"):
        sch.cache_inplace("B", 0, "local")


@every_size
def test_read_at_and_write_at(n):
    with accepted(matmul(n)) as sch:
        _, j_0, k_0, *_ = tile(sch, "C", 2, 4, 3)
        sch.read_at(k_0, "C", 1, "shared")
        sch.write_at(j_0, "C", 0, "local")
        assert blocks(sch) == ["B_shared", "C", "C_local"]
        assert sch.get("C_local").annotations == {"auto_copy": True}


def test_read_at_and_write_at_refuse():
    sch = Schedule(chain())
    i, _ = sch.get_loops("B")
    with refused(sch, 'loop i is not one of the loops of block "C"'):
        sch.read_at(i, "C", 0, "local")
    sch = Schedule(row_sum())
    _, k = sch.get_loops("S")
    with refused(sch, "reads the previous value of S["):
        sch.write_at(k, "S", 0, "local")


@every_size
def test_reindex(n):
    with accepted(window(n)) as sch:
        sch.reindex("C", ("read", 0))
        sch.reindex("C", ("write", 0))
        assert temporaries(sch)["B_reindex"][1] == 3
        assert blocks(sch) == ["B", "B_reindex_reindex", "C", "C_reindex"]


def test_reindex_follows_the_declared_order_after_tiling():
    with accepted(matmul(7)) as sch:
        tile(sch, "C", 2, 4, 3)
        sch.reindex("C", "B")
        assert "B_reindex[vj, vk]" in sch.mod.script()


def test_reindex_refuses():
    sch = Schedule(chain(8, "C[vi, vj] = B[vi, vj] + B[vj, vi]"))
    with refused(sch, "uses B at different indices"):
        sch.reindex("C", ("read", 0))
    sch = Schedule(kernel(block("B", "B[vi] = A[To[vi]]", i=8), A="8", To="8: int32", B="8"))
    with refused(sch, "A is not indexed by the block's iterators"):
        sch.reindex("B", "A")


@every_size
def test_reindex_caches(n):
    with accepted(matmul(n)) as sch:
        sch.reindex_cache_read("C", 1, "shared", lambda i, j, k: (j // 4, k, j % 4))
        sch.reindex_cache_write("C", 0, "local", lambda i, j, k: (j, i))
        assert blocks(sch) == ["B_shared", "C", "C_local"]
        assert temporaries(sch)["B_shared"][2] == 4


def test_reindex_caches_refuse():
    sch = Schedule(matmul())
    with refused(sch, "values of vj would share an element of B_shared"):
        sch.reindex_cache_read("C", 1, "shared", lambda i, j, k: (j // 2, k))
    with refused(sch, "may be negative"):
        sch.reindex_cache_read("C", 1, "shared", lambda i, j, k: (j - 1, k))
    with refused(sch, "takes 2 indices, but needs 3"):
        sch.reindex_cache_read("C", 1, "shared", lambda j, k: (j, k))


@pytest.mark.parametrize(("threshold", "tables"), [(0, 2), (2, 1), (3, 0)])
def test_cache_index(threshold, tables):
    store = "B[vi, vj] = A[vi // 2, vj] + A[vi // 2, (vi + vj) % 8]"
    with accepted(kernel(block("B", store, i=8, j=8), A="8, 8", B="8, 8")) as sch:
        assert len(sch.cache_index("B", "global", cse_thresh=threshold)) == tables
        assert blocks(sch) == [*["index_0", "index_1"][:tables], "B"]


@every_size
def test_rolling_buffer(n):
    with accepted(window(n)) as sch:
        i_0, _ = sch.split(sch.get_loops("C")[0], [None, 2])
        sch.compute_at("B", i_0)
        sch.rolling_buffer("B", 0)
        assert temporaries(sch) == {"B": (4,)}
        with refused(sch, "parallel loop i_0", "share B"):
            sch.parallel(i_0)


def test_rolling_buffer_refuses():
    sch = Schedule(chain())
    with refused(sch, "shares no loop with its consumers", hint="compute_at"):
        sch.rolling_buffer("B", 0)
    with refused(sch, "C must be a temporary"):
        sch.rolling_buffer("C", 0)
    sch.compute_at("B", sch.get_loops("C")[0])
    with refused(sch, "the tiles of B do not overlap"):
        sch.rolling_buffer("B", 0)


def test_reindex_cache_read_takes_the_one_read_that_its_map_names():
    gram = block("C", "C[vi, vj] += A[vi, vk] * A[vj, vk]", "C[vi, vj] = 0.0", i=5, j=5, k=3)
    sch = Schedule(func := kernel(gram, A="5, 3", C="5, 5"))
    sch.reindex_cache_read("C", 0, "local", lambda i, j, k: (k, j))
    assert "A[vi, vk] * A_local[vk, vj]" in sch.mod.script()
    assert tensorir.check(sch.mod) == []
    tensorir.assert_equivalent(func, sch.mod)


def viewing(statement):
    inner = block("inner", statement, j=8).replace("\n", "\n        ")
    return kernel(
        f"""for i in range(4):
    with T.block("row"):
        vi = T.axis.spatial(4, i)
        Row = T.match_buffer(A[vi, 0:8], (8,))
        Out = T.match_buffer(B[vi, 0:8], (8,))
        Same = T.match_buffer(A[vi, 0:8], (8,))
        {inner}""",
        A="4, 8",
        B="4, 8",
    )


def test_a_view_is_cached_in_its_own_shape():
    with accepted(viewing("Out[vj] = Row[vj] + Row[7 - vj]")) as sch:
        sch.cache_read("inner", 0, "local")
        sch.cache_write("inner", 0, "local")
        sch.parallel(*sch.get_loops("row"))
    assert temporaries(sch) == {"Row_local": (8,), "Out_local": (8,)}


def test_a_view_is_not_cached_while_another_name_writes_it():
    sch = Schedule(viewing("Same[vj] = Row[7 - vj] + 1.0"))
    with refused(sch, "while it is in the cache"):
        sch.cache_read("inner", 0, "local")


def skipping(before="", inside="", after=""):
    lines = ["for i, j in T.grid(6, 8):", *indent(before, " ").splitlines(), ' with T.block("B"):']
    body = ['vi, vj = T.axis.remap("SS", [i, j])', "B[vi, vj] = A[vi, vj] * 2.0", inside]
    lines += [indent("\n".join(body), "  "), indent(after, " ")]
    return kernel("\n".join(lines), A="6, 8", B="6, 8")


ON_DATA, ON_INDEX = "if A[i, j] < 0.0:\n continue", "if j > i:\n continue"


@pytest.mark.parametrize("skip", [ON_DATA, ON_INDEX])
def test_a_cached_read_in_a_loop_with_continue(skip):
    with accepted(skipping(skip)) as sch:
        sch.cache_read("B", 0, "local")
    with accepted(skipping(skip)) as sch:
        sch.read_at(sch.get_loops("B")[1], "B", 0, "local")


def test_a_cached_write_copies_back_only_what_continue_does_not_skip():
    with accepted(skipping(ON_INDEX)) as sch:
        sch.cache_write("B", 0, "local")
    with refused(sch := Schedule(skipping(ON_DATA)), "copied back", hint="cache_inplace"):
        sch.cache_write("B", 0, "local")
    with accepted(skipping(ON_DATA)) as sch:
        sch.cache_inplace("B", "B", "local")


def test_continue_may_not_skip_the_copy_back():
    sch = Schedule(skipping(inside=ON_DATA.replace("i, j", "vi, vj"), after="B[i, j] += 1.0"))
    with refused(sch, "would skip the copy", hint="under an if"):
        sch.cache_write("B", 0, "local")
    _, j = sch.get_loops("B")
    with refused(sch, "would skip the copy", hint="under an if"):
        sch.write_at(j, "B", 0, "local")
    with refused(sch, "would skip the copy", hint="under an if"):
        sch.cache_inplace("B", "B", "local")


@pytest.mark.parametrize("step", ["cache_read", "read_at"])
def test_a_block_that_views_and_writes_an_alias_is_not_given_a_read_cache(step):
    alias = 'V = T.decl_buffer((8,), "float32", data=T.address_of(A[0]), elem_offset=1)'
    body = "Next = T.match_buffer(V[vi + 1 : vi + 2], (1,))\nV[vi] = Next[0] + 2.0"
    sch = Schedule(kernel(alias, block("B", body, i=7), A=9))
    loops = sch.get_loops("B") if step == "read_at" else []
    with refused(sch, "both reads and writes"):
        getattr(sch, step)(*loops, "B", 0, "local")
