"""A nine-tap filter along rows and then columns, repeating the pixels at the edges."""

from tensorir.script import tir as T

RADIUS = 4


@T.prim_func
def main(
    Image: T.Buffer(("h", "w"), "float32"),
    Taps: T.Buffer((2 * RADIUS + 1,), "float32"),
    Out: T.Buffer(("h", "w"), "float32"),
):
    h = Image.shape[0]
    w = Image.shape[1]
    Rows = T.alloc_buffer((h, w), "float32")
    for y in range(h):
        for x in range(w):
            s = 0.0
            for d in range(-RADIUS, RADIUS + 1):
                s += Taps[d + RADIUS] * Image[y, min(max(x + d, 0), w - 1)]
            Rows[y, x] = s
    for y in range(h):
        for x in range(w):
            s = 0.0
            for d in range(-RADIUS, RADIUS + 1):
                s += Taps[d + RADIUS] * Rows[min(max(y + d, 0), h - 1), x]
            Out[y, x] = s
