"""The 0/1 knapsack table: each row reads the one before at an offset that is data."""

from tensorir.script import tir as T

ITEMS = 1500
CAPACITY = 30000


@T.prim_func
def main(
    Weight: T.Buffer((ITEMS,), "int32"),
    Value: T.Buffer((ITEMS,), "int32"),
    Best: T.Buffer((ITEMS + 1, CAPACITY + 1), "int32"),
):
    for c in range(CAPACITY + 1):
        Best[0, c] = 0
    for i in range(ITEMS):
        w = Weight[i]
        for c in range(CAPACITY + 1):
            if w <= c:
                Best[i + 1, c] = max(Best[i, c], Best[i, c - w] + Value[i])
            else:
                Best[i + 1, c] = Best[i, c]
