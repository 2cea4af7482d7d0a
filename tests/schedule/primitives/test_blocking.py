import pytest
from schedule.checks import accepted, blocks, loops, refused, tile
from schedule.programs import chain, diamond, double, every_size, matmul, matmul_relu, nested

from tensorir import Schedule


@every_size
def test_blockize_a_tile_and_schedule_both_levels(n):
    with accepted(matmul(n)) as sch:
        i_0, j_0, k_0, i_1, j_1, k_1 = tile(sch, "C", 2, 4, 3)
        outer = sch.blockize(i_1)
        assert blocks(sch) == ["C_o", "C_init", "C"]
        assert [it.var.name for it in sch.get(outer).iter_vars] == ["vi_o", "vj_o", "vk_o"]
        assert (sch.get_loops(outer), loops(sch, "C")) == ([i_0, j_0, k_0], "i_1:2 j_1:4 k_1:3")
        sch.reorder(k_1, j_1)
        sch.vectorize(j_1)
        sch.reorder(j_0, i_0)
        sch.parallel(j_0)


def test_a_tile_is_a_block_like_any_other():
    with accepted(matmul_relu()) as sch:
        _, j_0, k_0, i_1, _, _ = tile(sch, "C", 2, 4, 4)
        outer = sch.blockize(i_1)
        sch.compute_at(sch.cache_read(outer, "A", "local"), k_0)
        sch.reverse_compute_at(sch.cache_write(outer, 0, "local"), j_0)
        sch.reverse_compute_at("D", j_0)
        sch.decompose_reduction(outer, k_0)
        assert blocks(sch) == ["C_o_init", "C_init", "A_local", "C_o_update", "C", "C_local", "D"]


def test_compute_at_of_a_tile():
    with accepted(chain()) as sch:
        outer = sch.blockize(tile(sch, "B", 2, 4)[2])
        sch.compute_at(outer, tile(sch, "C", 4, 4)[1])
        assert loops(sch, outer) == "i_0:2 j_0:2 ax0:2"


@pytest.mark.parametrize("position", [0, 1, 2])
def test_blockize_whole_loops(position):
    with accepted(matmul()) as sch:
        sch.blockize(sch.get_loops("C")[position], preserve_unit_iters=False)
        assert len(sch.get_loops("C_o")) == position


def test_blockize_twice():
    with accepted(double(7)) as sch:
        _, middle, inner = sch.split(sch.get_loops("B")[1], [None, 2, 2])
        sch.blockize(inner)
        sch.blockize(middle)
        assert blocks(sch) == ["B_o_o", "B_o", "B"]


def test_blockize_part_of_a_fused_loop():
    with accepted(double(6)) as sch:
        sch.blockize(sch.split(sch.fuse(*sch.get_loops("B")), [None, 4])[1])


def test_blockize_several_blocks():
    with accepted(chain()) as sch:
        i, _ = sch.get_loops("C")
        sch.compute_at("B", i)
        sch.blockize([sch.get_block("B"), "C"])
        assert blocks(sch) == ["outer_B_C_", "B", "C"]
        sch.parallel(i)


def test_blockize_refuses():
    sch = Schedule(diamond())
    with refused(sch, "another statement is between the blocks"):
        sch.blockize(["B", "D"])
    with refused(sch, "no blocks"):
        sch.blockize([])
    sch = Schedule(nested())
    with refused(sch, "not inside the same block"):
        sch.blockize(["rows", "C"])
