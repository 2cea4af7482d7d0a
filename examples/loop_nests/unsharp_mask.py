"""An image pipeline of four stages whose intermediates need only a few rows."""

from tensorir.script import tir as T

H = 3000
W = 4000


@T.prim_func
def main(
    In: T.Buffer((H + 4, W + 4), "float32"),
    Out: T.Buffer((H, W), "float32"),
):
    Across = T.alloc_buffer((H + 4, W), "float32")
    Blur = T.alloc_buffer((H, W), "float32")
    Detail = T.alloc_buffer((H, W), "float32")
    for y in range(H + 4):
        for x in range(W):
            Across[y, x] = (
                (In[y, x] + In[y, x + 4]) * 0.0625
                + (In[y, x + 1] + In[y, x + 3]) * 0.25
                + In[y, x + 2] * 0.375
            )
    for y in range(H):
        for x in range(W):
            Blur[y, x] = (
                (Across[y, x] + Across[y + 4, x]) * 0.0625
                + (Across[y + 1, x] + Across[y + 3, x]) * 0.25
                + Across[y + 2, x] * 0.375
            )
    for y in range(H):
        for x in range(W):
            Detail[y, x] = In[y + 2, x + 2] - Blur[y, x]
    for y in range(H):
        for x in range(W):
            Out[y, x] = In[y + 2, x + 2] + 1.5 * Detail[y, x]
