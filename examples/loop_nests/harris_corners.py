"""Harris's corner response: gradients, their products, and sums over 3 by 3 windows."""

from tensorir.script import tir as T

H = 2400
W = 3200


@T.prim_func
def main(
    Image: T.Buffer((H + 4, W + 4), "float32"),
    Response: T.Buffer((H, W), "float32"),
):
    Gx = T.alloc_buffer((H + 2, W + 2), "float32")
    Gy = T.alloc_buffer((H + 2, W + 2), "float32")
    Gxx = T.alloc_buffer((H + 2, W + 2), "float32")
    Gxy = T.alloc_buffer((H + 2, W + 2), "float32")
    Gyy = T.alloc_buffer((H + 2, W + 2), "float32")
    for y in range(H + 2):
        for x in range(W + 2):
            Gx[y, x] = 0.5 * (Image[y + 1, x + 2] - Image[y + 1, x])
            Gy[y, x] = 0.5 * (Image[y + 2, x + 1] - Image[y, x + 1])
    for y in range(H + 2):
        for x in range(W + 2):
            Gxx[y, x] = Gx[y, x] * Gx[y, x]
            Gxy[y, x] = Gx[y, x] * Gy[y, x]
            Gyy[y, x] = Gy[y, x] * Gy[y, x]
    for y in range(H):
        for x in range(W):
            xx = 0.0
            xy = 0.0
            yy = 0.0
            for dy in range(3):
                for dx in range(3):
                    xx += Gxx[y + dy, x + dx]
                    xy += Gxy[y + dy, x + dx]
                    yy += Gyy[y + dy, x + dx]
            trace = xx + yy
            Response[y, x] = xx * yy - xy * xy - 0.04 * trace * trace
