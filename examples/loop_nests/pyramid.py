"""One level of a Laplacian pyramid: halve an image, enlarge it again, and subtract."""

from tensorir.script import tir as T

H = 2000
W = 2500


@T.prim_func
def main(
    Image: T.Buffer((2 * H + 3, 2 * W + 3), "float32"),
    Coarse: T.Buffer((H + 1, W + 1), "float32"),
    Detail: T.Buffer((2 * H, 2 * W), "float32"),
):
    Narrow = T.alloc_buffer((2 * H + 3, W + 1), "float32")
    Wide = T.alloc_buffer((H + 1, 2 * W), "float32")
    for y in range(2 * H + 3):
        for x in range(W + 1):
            Narrow[y, x] = 0.5 * Image[y, 2 * x + 1] + 0.25 * (
                Image[y, 2 * x] + Image[y, 2 * x + 2]
            )
    for y in range(H + 1):
        for x in range(W + 1):
            Coarse[y, x] = 0.5 * Narrow[2 * y + 1, x] + 0.25 * (
                Narrow[2 * y, x] + Narrow[2 * y + 2, x]
            )
    for y in range(H + 1):
        for x in range(W):
            Wide[y, 2 * x] = Coarse[y, x]
            Wide[y, 2 * x + 1] = 0.5 * (Coarse[y, x] + Coarse[y, x + 1])
    for y in range(2 * H):
        for x in range(2 * W):
            Detail[y, x] = Image[y + 1, x + 1] - 0.5 * (Wide[y // 2, x] + Wide[(y + 1) // 2, x])
