"""The iterations that each point takes to escape: a while loop inside parallel loops."""

from tensorir.script import tir as T

H = 900
W = 1200


@T.prim_func
def main(
    Re: T.Buffer((W,), "float64"),
    Im: T.Buffer((H,), "float64"),
    Count: T.Buffer((H, W), "int32"),
    limit: T.int32,
):
    for row in range(H):
        for col in range(W):
            x = 0.0
            y = 0.0
            count = 0
            while count < limit and x * x + y * y <= 4.0:
                real = x * x - y * y + Re[col]
                y = 2.0 * x * y + Im[row]
                x = real
                count += 1
            Count[row, col] = count
