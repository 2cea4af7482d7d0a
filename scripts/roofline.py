"""The least time that this machine could take for a workload, from its measured peak rates."""

import functools

import numpy as np

import tensorir
from tensorir.runtime import num_threads

STEPS = 200_000
PEAK = """
@T.prim_func
def main(X: T.Buffer(({threads}, {width}), "float32")):
    for t in T.parallel({threads}):
        Sums = T.alloc_buffer((12, {width}), "float32", scope="local")
        for i in T.unroll(12):
            Sums[i, 0:{width}] = X[t, 0:{width}] + T.Broadcast(T.float32(i), {width})
        x = X[t, 0:{width}]
        for step in range({steps}):
            for i in T.unroll(12):
                Sums[i, 0:{width}] = T.fma(Sums[i, 0:{width}], x, x)
        for i in T.unroll(12):
            X[t, 0:{width}] = X[t, 0:{width}] * Sums[i, 0:{width}]
"""
READ = """
@T.prim_func
def main(X: T.Buffer(({threads}, 4, "n", 32), "int32"), Y: T.Buffer(({threads}, 32), "int32")):
    for t in T.parallel({threads}):
        for i in range(X.shape[2]):
            for stream in T.unroll(4):
                Y[t, 0:32] += X[t, stream, i, 0:32]
"""


@functools.cache
def peak_flops(target):
    """Of float32 multiply-adds in registers, on all threads."""
    threads, width = num_threads(), tensorir.Target(target).vector_bits // 32
    text = PEAK.format(threads=threads, width=width, steps=STEPS)
    kernel = tensorir.build(tensorir.parse(text), target)
    seconds = kernel.benchmark(np.zeros((threads, width), "float32")).min
    return 2 * 12 * width * STEPS * threads / seconds


@functools.cache
def reader(target):
    return tensorir.build(tensorir.parse(READ.format(threads=num_threads())), target)


def reading_seconds(size, target):
    threads = num_threads()
    data = np.ones((threads, 4, max(size // (threads * 512), 1), 32), "int32")
    sums = np.zeros((threads, 32), "int32")
    return min(reader(target).benchmark(data, sums).min for _ in range(3))


def least_seconds(workload, target):
    """A vector instruction multiplies half as many float64s as float32s. It multiplies twice as
    many 8-bit integers, or four times as many with a dot-product instruction."""
    arrays = workload.arguments()
    has_dot = not tensorir.Target(target).features.isdisjoint({"avx512vnni", "avxvnni", "dotprod"})
    rate = {8: 0.5, 1: 4 if has_dot else 2}.get(arrays[0].itemsize, 1)
    size = workload.bytes or sum(array.nbytes for array in arrays)
    return max(workload.flops / (rate * peak_flops(target)), reading_seconds(size, target))
