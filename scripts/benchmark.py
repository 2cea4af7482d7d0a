"""Check and time automatic schedules of examples/workloads beside numpy and PyTorch.

Each contender has a process of its own, since idle thread pools spin, and they take turns. All use
every core, and all packing is inside the timed call. A ratio is to the faster library, and counts
as 3 at most in the mean. The roofline is the time of a kernel's multiply-adds at the measured peak,
or of reading its arrays once at the rate measured for that many bytes, whichever is longer.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import tensorir

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
from roofline import least_seconds
from workloads import HELD_OUT, WORKLOADS

KERNELS = WORKLOADS | HELD_OUT
CAP = 3
AVX2_ONLY = {
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}

REST = 0.15  # Seconds for the last contender's idle threads to stop spinning.
TURN = 0.06  # Seconds of calls in one turn.
LIBRARIES = ("numpy", "torch")


def with_numpy(workload, arrays, options):
    return partial(workload.numpy, *arrays)


def with_torch(workload, arrays, options):
    import torch

    torch.set_grad_enabled(False)
    call = partial(workload.torch, *map(torch.from_numpy, arrays[:-1]))
    arrays[-1][...] = call().numpy()
    return call


def with_auto(workload, arrays, options, **settings):
    sch = tensorir.auto_schedule(workload.load(), options.target, **settings)
    return partial(tensorir.build(sch.mod, options.target), *arrays)


def with_tune(workload, arrays, options):
    sch = tensorir.tune(
        workload.load(),
        options.target,
        options.trials,
        sizes=workload.sizes,
        seed=0,
        progress=False,
    )
    return partial(tensorir.build(sch.mod, options.target), *arrays)


def with_tvm(workload, arrays, options):
    from tvm_comparison.tuner import tuned

    return tuned(workload.load(), arrays, options.trials)


CONTENDERS = {
    "numpy": with_numpy,
    "torch": with_torch,
    "auto": with_auto,
    "untensorized": partial(with_auto, intrinsics=[]),
    "tune": with_tune,
    "tvm": with_tvm,
}


def turn(call):
    """The median time of a call, after a rest and a warm-up."""
    time.sleep(REST)
    times, end = [], time.perf_counter() + TURN
    while len(times) < 6 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :])


def serve(connection, contender, options):
    """A name makes that workload ready, and gives the time taken or a fault; None takes a turn."""
    while True:
        if (name := connection.recv()) is None:
            connection.send(turn(call))  # noqa: F821
            continue
        arrays = KERNELS[name].arguments()
        start = time.perf_counter()
        call = CONTENDERS[contender](KERNELS[name], arrays, options)
        seconds = time.perf_counter() - start
        call()
        try:
            KERNELS[name].check(*arrays)
            connection.send(seconds)
        except AssertionError as error:
            connection.send(str(error))


def ask(connection, message):
    connection.send(message)
    return connection.recv()


def compare(name, connections, options):
    """Prints a row, and returns the ratio and the time to get there for each of ours."""
    ready = {contender: ask(connection, name) for contender, connection in connections.items()}
    wrong = {contender: why for contender, why in ready.items() if isinstance(why, str)}
    if wrong.keys() - {"torch"}:  # Its integer product saturates on some CPUs.
        raise SystemExit(f"wrong results: {wrong}")
    times = {contender: [] for contender in connections if contender not in wrong}
    for _ in range(options.rounds):
        for contender, samples in times.items():
            samples.append(ask(connections[contender], None))
    best = min((times[library] for library in LIBRARIES if library in times), key=np.median)
    time.sleep(REST)
    least = least_seconds(KERNELS[name], options.target)
    row, results = f"{name:22}", {}
    for contender in connections:
        row += (
            f"{np.median(times[contender]) * 1e3:13.3f}" if contender in times else f"{'wrong':>13}"
        )
        if contender not in LIBRARIES:
            results[contender] = np.median(np.divide(best, times[contender])), ready[contender]
            row += "{:7.2f}x{:7.1f}".format(*results[contender])
            row += f"{least / np.median(times[contender]):10.0%}"
    print(row, flush=True)
    return results


def main():
    os.environ["TENSORIR_CACHE"] = "off"  # The time to get a kernel includes its build.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="by default, all of them")
    parser.add_argument("--untensorized", action="store_true", help="add auto without intrinsics")
    parser.add_argument("--tune", action="store_true", help="add tune")
    parser.add_argument("--tvm", action="store_true", help="add TVM's MetaSchedule")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--held-out", action="store_true", help="the kernels kept for a last check")
    options = parser.parse_args()
    names = options.names or (HELD_OUT if options.held_out else WORKLOADS)
    if unknown := set(options.names) - KERNELS.keys():
        parser.error(f"unknown workload {min(unknown)}; there are {', '.join(KERNELS)}")
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # They hold numpy to older kernels.
        if options.target == "llvm":
            os.environ.pop(name, None)
    if options.avx2:
        os.environ.update(AVX2_ONLY)
        options.target = "llvm -mcpu=haswell"

    context, connections, processes = multiprocessing.get_context("spawn"), {}, []
    for contender in (name for name in CONTENDERS if getattr(options, name, True)):
        connections[contender], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, contender, options)))
        processes[-1].start()
        theirs.close()
    titles = [
        f"{c:>13}" + f"{'ratio':>8}{'s':>7}{'roofline':>10}" * (c not in LIBRARIES)
        for c in connections
    ]
    print(f"{'ms':22}{''.join(titles)}")
    try:
        rows = [compare(name, connections, options) for name in names]
    finally:
        for process in processes:
            process.terminate()
    for contender in rows[0]:
        ratios, seconds = zip(*(row[contender] for row in rows), strict=True)
        mean = math.prod(min(ratio, CAP) for ratio in ratios) ** (1 / len(ratios))
        print(
            f"{contender}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x, "
            f"at most {max(seconds):.1f} s to get there"
        )


if __name__ == "__main__":
    main()
