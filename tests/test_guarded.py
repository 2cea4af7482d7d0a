import ctypes
import errno
import os

import numpy as np
import pytest
from support.guarded import guarded

GRID = np.arange(35, dtype="int16").reshape(5, 7)


def is_readable(address):
    """The kernel reports a bad address as an error, where reading it here would end the process."""
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * 1).from_address(address))
    except OSError as error:
        assert error.errno == errno.EFAULT
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True


@pytest.mark.parametrize(
    "array",
    [GRID, GRID.T, GRID[::-1, ::2], np.broadcast_to(GRID[0], (3, 7)), np.array(2.5)],
    ids=["contiguous", "transposed", "reversed", "broadcast", "scalar"],
)
@pytest.mark.parametrize("at", ["end", "start"])
def test_a_guarded_copy_touches_an_inaccessible_page(array, at):
    copy = guarded(array, at)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert copy.strides == array.strides and not np.shares_memory(copy, array)
    low, high = np.lib.array_utils.byte_bounds(copy)
    assert is_readable(low) and is_readable(high - 1)
    assert not is_readable(high if at == "end" else low - 1)


def test_an_empty_array_can_be_guarded():
    copy = guarded(np.zeros((0, 3), "float32"))
    assert copy.shape == (0, 3) and not is_readable(copy.ctypes.data)
