"""Mark the pixels whose Sobel gradient exceeds a threshold, and clear the border."""

from tensorir.script import tir as T

H = 4000
W = 5000


@T.prim_func
def main(
    Image: T.Buffer((H, W), "int32"),
    Edges: T.Buffer((H, W), "int32"),
    threshold: T.int32,
):
    Strength = T.alloc_buffer((H, W), "int32")
    for y in range(1, H - 1):
        for x in range(1, W - 1):
            left = Image[y - 1, x - 1] + 2 * Image[y, x - 1] + Image[y + 1, x - 1]
            right = Image[y - 1, x + 1] + 2 * Image[y, x + 1] + Image[y + 1, x + 1]
            above = Image[y - 1, x - 1] + 2 * Image[y - 1, x] + Image[y - 1, x + 1]
            below = Image[y + 1, x - 1] + 2 * Image[y + 1, x] + Image[y + 1, x + 1]
            Strength[y, x] = abs(right - left) + abs(below - above)
    for y in range(H):
        for x in range(W):
            if y == 0 or y == H - 1 or x == 0 or x == W - 1:
                Edges[y, x] = 0
            elif Strength[y, x] > threshold:
                Edges[y, x] = 255
            else:
                Edges[y, x] = 0
