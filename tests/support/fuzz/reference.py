"""Random arguments for a program, and the results that every schedule of it must give."""

import ctypes
import faulthandler
import multiprocessing
import random
import signal
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

import tensorir
from support.fuzz import rounding
from support.fuzz.programs import LONGEST
from support.fuzz.survey import work
from support.guarded import guarded
from tensorir import ir
from tensorir.interpreter import can_interpret
from tensorir.ir.rewrite import Substitution, fresh_copy, map_stmts
from tensorir.ir.traverse import callees, substmts, variables

MOST_WORK = 30_000  # Recomputation multiplies; past this a program is too slow to interpret.
MOST_COMPILED_WORK = 30_000_000
MOST_SECONDS = 20  # for an isolated run

_libc = ctypes.CDLL(None)


class Failed(Exception):
    """A check failed; `__cause__` is how."""

    def __init__(self, check):
        super().__init__(check)
        self.check = check


class Crash(Exception):
    """A signal ended the process that ran a kernel."""


@contextmanager
def checking(check):
    try:
        yield
    except Exception as error:
        raise Failed(check) from error


def module_work(mod):
    return sum(work(func.body) for func in mod.functions.values())


def build(mod, target="llvm", **options):
    with warnings.catch_warnings(action="ignore"):
        return tensorir.build(mod, target, **options)


def _random_array(rng, param, sizes, has_specials):
    """Floats are small whole numbers, whose sums are exact in any order."""
    values = Substitution({var: ir.IntImm(size, var.dtype) for var, size in sizes.items()})
    shape, strides = ([int(values.expr(x)) for x in xs] for xs in (param.shape, param.strides))
    count = np.prod(shape, dtype=int)
    if strides:
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    limit = 3 if param.dtype.is_float else 20
    least = 0 if param.dtype.startswith("uint") else -limit
    cells = rng.integers(least, limit + 1, count).astype(str(param.dtype))
    if has_specials and param.dtype.is_float:
        chosen = rng.random(count) < 0.08
        cells[chosen] = rng.choice([np.nan, np.inf, -np.inf], chosen.sum())
    if not strides:
        return cells.reshape(shape)
    return np.lib.stride_tricks.as_strided(cells, shape, [s * cells.itemsize for s in strides])


def _in_child(function):
    """`function()` in a forked process, so that a crash is an exception."""

    def serve():
        faulthandler.disable()
        signal.alarm(MOST_SECONDS)
        try:
            theirs.send(function())
        except tensorir.KernelError as error:
            theirs.send(error.cause)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=serve)
    child.start()
    theirs.close()
    try:
        answer = ours.recv()
    except EOFError:
        child.join()
        raise Crash(signal.strsignal(-child.exitcode)) from None
    child.join()
    if isinstance(answer, str):
        raise tensorir.KernelError(answer)
    return answer


def _with_loops(mod, kind, change):
    """The module with `change(loop)` in place of each loop of that kind, or None if it has none."""

    def is_chosen(stmt):
        return isinstance(stmt, ir.For) and stmt.kind == kind

    def changed(func):
        body = map_stmts(func.body, lambda stmt: change(stmt) if is_chosen(stmt) else [stmt])
        return replace(func, body=body)

    if not any(is_chosen(stmt) for func in mod.functions.values() for stmt in substmts(func.body)):
        return None
    return replace(mod, functions={name: changed(func) for name, func in mod.functions.items()})


def _for_cpu(mod):
    """The module with serial loops in place of those that are bound to a GPU's threads."""
    serial = _with_loops(mod, "thread_binding", lambda x: [replace(x, kind="serial", thread="")])
    return serial or mod


def _breaks(body):
    """Whether a `break` in this body leaves the loop around it."""
    return any(
        stmt.kind == "break" if isinstance(stmt, ir.Jump) else any(map(_breaks, stmt.bodies))
        for stmt in body
        if not isinstance(stmt, ir.For | ir.While)
    )


def _backward(loop):
    """The iterations from last to first. The bounds are evaluated once, as before."""
    if _breaks(loop.body):
        return [loop]  # Such a loop runs serially.
    first, extent = ir.Var("first", loop.min.dtype), ir.Var("extent", loop.extent.dtype)
    body = Substitution({loop.loop_var: first * 2 + extent - 1 - loop.loop_var}).body(loop.body)
    bounds = [ir.Bind(first, loop.min), ir.Bind(extent, loop.extent)]
    return [*bounds, replace(loop, min=first, extent=extent, body=body)]


def _in_lockstep(loop):
    """Each statement in all iterations, then the next. Threads may run a lowered loop this way."""
    loops_only = all(isinstance(stmt, ir.For | ir.Store) for stmt in loop.body)
    if not loops_only or not (loop.min.is_index and loop.extent.is_index):
        return [loop]
    return [fresh_copy((replace(loop, body=(stmt,)),))[0] for stmt in loop.body]


class Reference:
    """The interpreter gives the results. If it cannot, the unscheduled compiled program does.

    `has_specials` puts NaN and infinities among the floats. With `isolated`, each kernel runs in a
    child process.
    """

    def __init__(self, mod, seed, *, has_specials=False, isolated=False):
        self.mod, self.seed, self.isolated = mod, seed, isolated
        self.params = mod["main"].params
        rng = random.Random(seed)
        symbols = variables(*(size for buffer in mod["main"].buffers for size in buffer.shape))
        sizes = [{var: rng.randint(2, LONGEST) for var in symbols}]
        if symbols:
            sizes += [{var: rng.choice([edge, edge, 4]) for var in symbols} for edge in (0, 1)]
        rng = np.random.default_rng(seed)
        self.cases = [
            [
                _random_array(rng, param, values, has_specials)
                if isinstance(param, ir.Buffer)
                else int(rng.integers(-3, 4))
                for param in self.params
            ]
            for values in sizes
        ]
        self.is_interpreted = can_interpret(mod) and module_work(mod) <= MOST_WORK
        if self.is_interpreted:
            with checking("unscheduled, interpreted"):
                self.expected = [self._run(partial(tensorir.interpret, mod), x) for x in self.cases]
        else:
            with checking("unscheduled build"):
                kernel = build(mod)
            with checking("unscheduled, compiled"):
                self.expected = [self._run_native(kernel, case, "end") for case in self.cases]

    def is_too_slow(self, mod):
        return module_work(mod) > (MOST_WORK if self.is_interpreted else MOST_COMPILED_WORK)

    def interprets(self, mod):
        """The limit is looser here: `work` overrates auto_schedule's tiles of a symbolic size."""
        is_portable = not any(
            callees(f.body, "call_llvm_pure_intrin") for f in mod.functions.values()
        )
        return self.is_interpreted and is_portable and module_work(mod) <= 10 * MOST_WORK

    def _run(self, run, case, at="end"):
        """The arguments afterwards, and then a number that shows how often `rand` was called."""
        arguments = [guarded(x, at) if isinstance(x, np.ndarray) else x for x in case]
        _libc.srand(1)
        run(*arguments)
        return [*arguments, 0 if self.is_interpreted else _libc.rand()]

    def _run_native(self, kernel, case, at):
        run = partial(self._run, kernel, case, at)
        return _in_child(run) if self.isolated else run()

    def _assert_expected(self, actual, expected):
        names = [*(param.name for param in self.params), "the number of calls of rand"]
        for name, got, wanted in zip(names, actual, expected, strict=True):
            if not np.array_equal(got, wanted, equal_nan=True):
                np.testing.assert_array_equal(got, wanted, f"{name} differs")

    def compare_interpreted(self, mod):
        for case, expected in zip(self.cases, self.expected, strict=True):
            self._assert_expected(self._run(partial(tensorir.interpret, mod), case), expected)

    def compare_native(self, kernel, sides=("end", "start")):
        for case, expected in zip(self.cases, self.expected, strict=True):
            for at in sides:
                self._assert_expected(self._run_native(kernel, case, at), expected)

    def check_unscheduled(self):
        """The compiled program against the interpreter, or else against itself without checks."""
        with checking("unscheduled build"):
            kernel = build(self.mod, check_bounds=self.is_interpreted)
        with checking(f"unscheduled result{'' if self.is_interpreted else ' without checks'}"):
            self.compare_native(kernel)

    def check_interpreted(self, mod):
        if not self.interprets(mod):
            return
        with checking("interpreted result"):
            self.compare_interpreted(mod)
        with checking("parallel loops run backward"):
            if backward := _with_loops(mod, "parallel", _backward):
                self.compare_interpreted(backward)

    def check_compiled(self, mod):
        with checking("build"):
            kernel = build(_for_cpu(mod), check_bounds=self.seed % 3 > 0)
        with checking("compiled result"):
            self.compare_native(kernel)

    def check_lowered(self, mod):
        """Also gives the lowered program."""
        with checking("lowering"), warnings.catch_warnings(action="ignore"):
            lowered = tensorir.lower(_for_cpu(mod))
        if self.interprets(mod) and can_interpret(lowered):  # A check may subtract pointers.
            with checking("lowered result"):
                self.compare_interpreted(lowered)
            with checking("parallel loops run in lockstep"):
                if lockstep := _with_loops(lowered, "parallel", _in_lockstep):
                    self.compare_interpreted(lockstep)
        return lowered

    def check_bits(self, sch, gpu_kernel=None):
        """Compare the bits of the results on floats that round. Returns whether that applies."""
        own = rounding.target_that_does_not_fuse(self.mod)
        has_floats = any(param.dtype.is_float for param in self.params)
        if not (has_floats and own and (gpu_kernel is None or own == "llvm")):
            return False
        if not rounding.keeps_order(self.mod, sch):
            return False
        case = [guarded(x, "end") if isinstance(x, np.ndarray) else x for x in self.cases[0]]
        rng = np.random.default_rng(self.seed)
        for array in (x for x in case if isinstance(x, np.ndarray)):
            rounding.inexact(rng, array)
        with checking("bits"):
            if self.is_interpreted:
                expected = self._run(partial(tensorir.interpret, self.mod), case)
            else:
                expected = self._run_native(build(self.mod, own), case, "end")
            actual = self._run_native(gpu_kernel or build(_for_cpu(sch.mod), own), case, "end")
            self._assert_expected(map(rounding.bits, actual), map(rounding.bits, expected))
        return True

    def check(self, mod):
        """Raises `Failed` unless `mod` gives the results, interpreted, compiled and lowered."""
        self.check_interpreted(mod)
        self.check_compiled(mod)
        self.check_lowered(mod)
