"""Deriche's smoothing: a second-order recursive filter in each of the four directions."""

from tensorir.script import tir as T

H = 2000
W = 3000
DECAY = 0.6


@T.prim_func
def main(
    Image: T.Buffer((H, W), "float32"),
    Out: T.Buffer((H, W), "float32"),
):
    Rows = T.alloc_buffer((H, W), "float32")
    for y in range(H):
        last = 0.0
        before = 0.0
        pixel = 0.0
        for x in range(W):
            value = Image[y, x] - 0.3 * pixel + 2 * DECAY * last - DECAY**2 * before
            Rows[y, x] = value
            pixel = Image[y, x]
            before = last
            last = value
        last = 0.0
        before = 0.0
        pixel = 0.0
        for x in range(W - 1, -1, -1):
            value = 0.9 * pixel + 2 * DECAY * last - DECAY**2 * before
            Rows[y, x] = 0.1 * (Rows[y, x] + value)
            pixel = Image[y, x]
            before = last
            last = value
    for x in range(W):
        last = 0.0
        before = 0.0
        pixel = 0.0
        for y in range(H):
            value = Rows[y, x] - 0.3 * pixel + 2 * DECAY * last - DECAY**2 * before
            Out[y, x] = value
            pixel = Rows[y, x]
            before = last
            last = value
        last = 0.0
        before = 0.0
        pixel = 0.0
        for y in range(H - 1, -1, -1):
            value = 0.9 * pixel + 2 * DECAY * last - DECAY**2 * before
            Out[y, x] = 0.1 * (Out[y, x] + value)
            pixel = Rows[y, x]
            before = last
            last = value
