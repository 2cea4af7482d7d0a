"""The race detector keeps little history. Here it is compared with a search of all pairs."""

import itertools
import random
from typing import NamedTuple

import numpy as np
from support.gpu import launch_of, needs_cxx

from tensorir import KernelError
from tensorir.simulate.cuda import Emulator

# Each step is an access by one thread, or a barrier, or __syncwarp for the warp of one thread.
SOURCE = r"""
extern "C" __global__ void play(const int* steps, int count) {
  __shared__ __align__(16) unsigned char tile[8];
  int t = threadIdx.x;
  for (int i = 0; i < count; ++i) {
    int kind = steps[4 * i], thread = steps[4 * i + 1], start = steps[4 * i + 2], size = steps[4 * i + 3];
    unsigned mask = start, value = 0x01010101u * i;
    if (kind == 2) __syncthreads();
    if (kind == 3 && t / 32 == thread / 32 && mask >> t % 32 & 1) __syncwarp(mask);
    if (t != thread) continue;
    if (kind == 0) value = size == 1 ? tile[start] : *(unsigned*)&tile[start];
    if (kind == 1 && size == 1) tile[start] = value;
    if (kind == 1 && size == 4) *(unsigned*)&tile[start] = value;
  }
}
"""
LOAD, STORE, BARRIER, SYNCWARP = range(4)
THREADS = (0, 1, 2, 32, 33, 34)


class Step(NamedTuple):
    kind: int
    thread: int
    start: int  # or the mask
    size: int


def random_step(rng):
    (kind,) = rng.choices(range(4), (4, 2, 1, 3))
    size = rng.choice((1, 4))
    start = rng.choice((-1, 3, 5, 6)) if kind == SYNCWARP else rng.randrange(0, 8, size)
    return Step(kind, rng.choice(THREADS), start, size)


def is_ordered(steps):
    """Whether the last step's thread has heard of the first step."""
    informed = {steps[0].thread}
    for kind, thread, mask, _ in steps[1:-1]:
        if kind == BARRIER:
            return True
        lanes = {t for t in THREADS if t // 32 == thread // 32 and mask >> t % 32 & 1}
        if kind == SYNCWARP and lanes & informed:
            informed |= lanes
    return steps[-1].thread in informed


def has_race(steps):
    return any(
        {a.kind, b.kind} in ({STORE}, {LOAD, STORE})
        and max(a.start, b.start) < min(a.start + a.size, b.start + b.size)
        and not is_ordered(steps[i : j + 1])
        for (i, a), (j, b) in itertools.combinations(enumerate(steps), 2)
    )


@needs_cxx
def test_random_programs(count=1500):
    rng, races = random.Random(0), 0
    with Emulator(SOURCE, ["play"]) as device:
        memory = device.allocate(1024, "steps")
        for _ in range(count):
            steps = [random_step(rng) for _ in range(rng.randrange(4, 16))]
            device.upload(memory, np.int32(steps).reshape(-1).view(np.uint8))
            try:
                device.launch(
                    launch_of("play", (64,)), (1, 1, 1), 0, [memory, np.int32(len(steps))]
                )
            except KernelError as error:
                assert error.cause.startswith("a shared-memory race") and has_race(steps), steps
                races += 1
            else:
                assert not has_race(steps), steps
    assert count / 4 < races < count * 3 / 4
