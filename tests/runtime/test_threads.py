import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorir
from tensorir import KernelError
from tensorir.runtime import num_threads
from tensorir.target.system import cpu_quota

PROGRAM = """
@I.ir_module
class Module:
    @T.prim_func
    def main(a: T.handle):
        n = T.int64()
        A = T.match_buffer(a, (n,), "int64")
        for i in T.parallel(n):
            A[i] = A[i] + i

    @T.prim_func
    def who(A: T.Buffer((32,), "uint64")):
        for i in T.parallel(32, annotations={"tir.independent_iterations": True}):
            T.evaluate(T.call_extern("int32", "usleep", 2000))
            A[i] = T.call_extern("uint64", "pthread_self")

    @T.prim_func
    def relay(A: T.Buffer((2,), "int8"), started: T.int32, proceed: T.int32):
        for i in T.parallel(2, annotations={"tir.independent_iterations": True}):
            byte = T.decl_buffer((1,), "int8")
            byte[0] = T.int8(0)
            T.evaluate(T.call_extern("int64", "write", started, byte.data, T.int64(1)))
            T.evaluate(T.call_extern("int64", "read", proceed, byte.data, T.int64(1)))
            A[i] = byte[0]
"""


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("TENSORIR_NUM_THREADS", "4")
    return tensorir.build(tensorir.parse(PROGRAM))


def threads_used(kernel):
    ids = np.zeros(32, np.uint64)
    kernel["who"](ids)
    return len(set(ids))


def runs_each_iteration_once(kernel, n, calls):
    a = np.zeros(n, np.int64)
    for _ in range(calls):
        kernel(a)
    return np.array_equal(a, np.arange(n) * calls)


def test_every_iteration_runs_once(kernel):
    for n in (0, 1, 2, 3, 5, 64, 1001, 100_003):
        assert runs_each_iteration_once(kernel, n, 200)


@pytest.mark.parametrize("count", [3, 1, 2])
def test_the_environment_limits_the_threads(kernel, monkeypatch, count):
    monkeypatch.setenv("TENSORIR_NUM_THREADS", str(count))
    assert min(count, 2) <= threads_used(kernel) <= count


@pytest.mark.parametrize("text", ["0", "-2", "two", "1.5", "5000"])
def test_a_bad_thread_count_is_refused(kernel, monkeypatch, text):
    monkeypatch.setenv("TENSORIR_NUM_THREADS", text)
    with pytest.raises(KernelError, match=f'TENSORIR_NUM_THREADS must be .* but is "{text}"'):
        kernel(np.zeros(4, np.int64))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Linux")
def test_the_default_follows_the_affinity(monkeypatch):
    monkeypatch.delenv("TENSORIR_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert num_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 100000"},
        {"proc/self/cgroup": "2:cpu,cpuacct:/a", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
    ],
)  # fmt: skip
def test_a_control_group_quota_is_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == 3


def test_python_threads_may_call_at_once(kernel):
    with ThreadPoolExecutor(4) as callers:
        assert all(
            callers.map(lambda n: runs_each_iteration_once(kernel, n, 500), range(5000, 5008))
        )


@pytest.mark.skipif(sys.platform != "linux", reason="Linux")
def test_idle_workers_sleep_and_wake(kernel):
    threads_used(kernel)
    own = str(threading.get_native_id())
    others = [task / "stat" for task in Path("/proc/self/task").iterdir() if task.name != own]
    for _ in range(500):
        if all(stat.read_text().rpartition(") ")[2][0] == "S" for stat in others):
            break
        time.sleep(0.01)
    else:
        pytest.fail("a worker is still running")
    assert threads_used(kernel) > 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_python_runs_and_forks_while_another_thread_is_in_a_kernel(kernel):
    started, proceed = os.pipe(), os.pipe()
    a = np.zeros(2, np.int8)
    caller = threading.Thread(target=kernel["relay"], args=(a, started[1], proceed[0]))
    caller.start()
    os.read(started[0], 1)
    if (child := os.fork()) == 0:
        works = False
        try:
            signal.alarm(60)
            works = threads_used(kernel) > 1 and runs_each_iteration_once(kernel, 999, 9)
        finally:
            os._exit(not works)
    assert runs_each_iteration_once(kernel, 999, 9)
    os.write(proceed[1], b"\x07\x07")
    caller.join()
    for end in (*started, *proceed):
        os.close(end)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(a, 7)


def test_the_interpreter_exits_while_a_kernel_runs():
    script = f"""
import threading, time, numpy, tensorir
kernel = tensorir.build(tensorir.parse({PROGRAM!r}))
def forever(a):
    while True:
        kernel(a)
threading.Thread(target=forever, args=(numpy.zeros(10**6, "int64"),), daemon=True).start()
time.sleep(0.05)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
