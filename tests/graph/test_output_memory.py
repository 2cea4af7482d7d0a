"""An output's memory is used again only when nothing refers to it."""

import numpy as np
import pytest

from tensorir import graph
from tensorir.ir.arrays import address

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def doubling():
    class Doubling(torch.nn.Module):
        def forward(self, x):
            return x * 2

    rows = torch.export.Dim("rows")
    return graph.build(graph.from_torch(Doubling(), (torch.ones(4, 1024),), ({0: rows},)))


def filled(value, rows=64):
    return np.full((rows, 1024), value, np.float32)


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[3:].T[1],
        lambda x: memoryview(x),
        lambda x: np.from_dlpack(x),
        lambda x: torch.from_numpy(x)[5],
    ],
)
def test_later_calls_leave_what_is_kept_of_an_output(doubling, keep):
    kept = keep(doubling(filled(1))[0])
    for rows in 64, 64, 70, 200, 40:
        np.testing.assert_array_equal(doubling(filled(rows, rows))[0], filled(2 * rows, rows))
    assert (np.asarray(kept.tolist()) == 2).all()


def test_a_dropped_output_is_used_for_a_slightly_larger_one(doubling):
    first = address(doubling(filled(1, 500))[0])
    other = filled(0, 625)  # It would take the block if that had been freed.
    assert address(doubling(filled(1, 501))[0]) == first != address(other)
