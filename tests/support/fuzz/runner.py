"""Checking random schedules of a program, and shrinking one that fails."""

import bisect
import json
import random
import re
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import tensorir
from support.checks import assert_round_trips
from support.fuzz.choices import Chooser, ModuleChooser
from support.fuzz.gpu import GpuChooser, all_in_kernels
from support.fuzz.memory_programs import random_memory_program
from support.fuzz.programs import random_program
from support.fuzz.reference import Failed, Reference, build, checking
from support.fuzz.steps import NoSuchPlace, Step
from support.fuzz.tiles import register_tiles

GENERATORS = {"classic": random_program, "memory": random_memory_program}
CLASSIC_EVERY = 5  # Of "all" programs, one in so many is classic.
THOROUGH_EVERY = 4  # One seed in so many also checks printing, the trace and the lowered program.
AUTO_EVERY = 3  # One seed in so many is also given to auto_schedule.
SCHEDULES = 14  # of a memory program. The first is compiled, and the others are only interpreted.
BITS = "compared bit for bit"  # on floats that round

AUTO = Step("sch = tensorir.auto_schedule(mod)", None, ("auto_schedule",))


@dataclass(frozen=True)
class Failure:
    seed: int
    cause: str  # the same for failures that are likely to be one bug
    report: str  # runnable Python, with the error in comments


@dataclass
class Outcome:
    accepted: Counter = field(default_factory=Counter)
    refused: Counter = field(default_factory=Counter)
    checks: Counter = field(default_factory=Counter)  # how many schedules were checked in each way
    failure: Failure | None = None
    seconds: float = 0  # of CPU time, where the caller measures it


def _kind(failed):
    """What shrinking must keep."""
    return failed.check, type(failed.__cause__)


def _cause(failed, steps):
    error = failed.__cause__
    if isinstance(error, AssertionError) and not failed.check.endswith(("step", "ing", "build")):
        detail = "differs"
    elif isinstance(error, tensorir.TensorIRError):
        detail = re.sub(r'"[^"]*"|\w+\[.*?\]+|\w*\d\w*', "_", error.cause.split("\n")[0])[:80]
    else:
        last = traceback.extract_tb(error.__traceback__)[-1]
        detail = (
            str(error) if last.name == "_in_child" else f"{Path(last.filename).name}:{last.lineno}"
        )
    after = f" after {steps[-1].primitives[0]}" if steps and steps[-1].primitives else ""
    return f"{failed.check}{after}: {type(error).__name__}, {detail}"


def _replay(trace, count):
    """One step that takes the first `count` steps of an automatic schedule."""
    saved = trace.as_json()
    start = tensorir.Trace.from_json({**saved, "steps": saved["steps"][:count]})
    text = "\n".join(["# The first steps of auto_schedule(mod).", str(start), "apply_trace(sch)"])
    return Step(text, start.apply_to_schedule, AUTO.primitives)


@dataclass
class _Trial:
    """One program, the results that it must keep, and a schedule of it."""

    seed: int
    text: str
    has_specials: bool
    unchecked: bool
    target: str
    every_step: bool
    checks: Counter
    is_built: bool = False

    def start(self, isolated):
        with checking("parsing"):
            self.original = tensorir.parse(self.text)
        self.reference = Reference(
            self.original, self.seed, has_specials=self.has_specials, isolated=isolated
        )

    def restart(self):
        self.sch = tensorir.Schedule(self.original, seed=self.seed)

    @property
    def too_slow(self):
        return self.reference.is_too_slow(self.sch.mod)

    def take(self, step):
        """Whether the step was accepted."""
        before = self.sch.mod
        with checking("step"), self.sch.unchecked() if self.unchecked else nullcontext():
            if step is AUTO:
                self.sch = tensorir.auto_schedule(self.original)
                return True
            try:
                step.evaluate(self.sch)
            except NoSuchPlace:
                return False
            except tensorir.ScheduleError as error:
                assert error.cause, "a refusal gives no cause"
                assert self.sch.mod is before, "a refusal changed the program"
                return False
        if self.every_step and not self.too_slow:
            self.reference.check_interpreted(self.sch.mod)
            with checking("round trip"):
                assert_round_trips(self.sch.mod, ["classic"])
        return True

    def finish(self, depth):
        """Depth 0 interprets the schedule, 1 also compiles it, and 2 checks its other forms too."""
        mod, reference = self.sch.mod, self.reference
        reference.check_interpreted(mod)
        self.checks["interpreted"] += reference.interprets(mod)
        if self.target != "llvm":
            return self._finish_on_gpu(all_in_kernels(mod), depth)
        if depth > 0 or not reference.interprets(mod):
            reference.check_compiled(mod)
            self.checks["compiled"] += 1
        if depth > 0 and not self.unchecked:
            self.checks[BITS] += reference.check_bits(self.sch)
        if depth > 1:
            self._check_other_forms(mod)
            self.checks["printed, replayed and lowered"] += 1

    def _finish_on_gpu(self, func, depth):
        """The build may refuse the schedule's use of threads. What it accepts must be right."""
        with checking("build"), warnings.catch_warnings(action="ignore"):
            try:
                kernel = build(func, self.target)
            except tensorir.BuildError as error:
                assert str(error), "a refusal gives no cause"
                return
            lowered = tensorir.lower(func, self.target) if depth > 1 else None
        self.is_built = True
        with checking("compiled result"):
            run = kernel.emulate if self.target == "cuda" else kernel
            self.reference.compare_native(run, ["start" if self.seed % 2 else "end"])
        self.checks[BITS] += self.reference.check_bits(self.sch, run)
        with checking("lowered round trip"):
            if lowered is not None:
                assert_round_trips(lowered)

    def _check_other_forms(self, mod):
        dialects = ["classic" if self.seed // THOROUGH_EVERY % 2 else "s_tir"]
        with checking("round trip"):
            assert_round_trips(mod, dialects)
        with checking("replay"):
            other = tensorir.Schedule(self.original)
            saved = json.loads(json.dumps(self.sch.trace.as_json()))
            with other.unchecked() if self.unchecked else nullcontext():
                tensorir.Trace.from_json(saved).apply_to_schedule(other)
            tensorir.assert_structural_equal(other.mod, mod)
        lowered = self.reference.check_lowered(mod)
        with checking("lowered round trip"):
            assert_round_trips(lowered, dialects)

    def failure_of(self, steps, like):
        """How these steps fail, if they do so in the same way as `like`."""
        self.restart()
        try:
            for step in steps:
                self.take(step)
            if like.check != "step":
                self.finish(like.depth)
        except Failed as failed:
            failed.depth = like.depth
            return failed if _kind(failed) == _kind(like) else None
        return None

    def _shortest_start(self, count, first, failed):
        """Bisect for a short `first(k)` that fails, given that `first(count)` does."""
        k = bisect.bisect_left(
            range(count), True, key=lambda k: bool(self.failure_of(first(k), failed))
        )
        return first(k)

    def shrink(self, steps, failed):
        """Cut the steps short, then drop one at a time while the same check fails the same way."""
        self.checks = Counter()
        if failed.check.startswith(("interpreted", "parallel loops run backward")):
            failed.depth = 0
        if steps == [AUTO] and failed.check != "step":
            trace = self.sch.trace
            fewer = self._shortest_start(len(trace.insts), lambda k: [_replay(trace, k)], failed)
        else:
            fewer = self._shortest_start(len(steps), lambda k: steps[:k], failed)
        if other := self.failure_of(fewer, failed):
            steps, failed = fewer, other
        length = None
        while length != len(steps):
            length = len(steps)
            for position in reversed(range(length)):
                fewer = steps[:position] + steps[position + 1 :]
                if other := self.failure_of(fewer, failed):
                    steps, failed = fewer, other
        return steps, failed

    def failure(self, steps, failed):
        error, cause = failed.__cause__, _cause(failed, steps)
        internal = not isinstance(error, tensorir.TensorIRError | AssertionError)
        shown = traceback.format_exception(error, limit=-4 * internal, chain=False)
        lines = [f"# Seed {self.seed}: {cause}"]
        lines += [f"#   {line}" for line in "".join(shown).splitlines()[:40] if line.strip()]
        lines += ["import tensorir", "from support.fuzz import Reference"]
        if any("tensorize" in step.primitives for step in steps):
            lines += ["from support.fuzz.tiles import register_tiles", "register_tiles()"]
        lines += [f"mod = tensorir.parse('''\n{self.text}''')"]
        lines += [f"reference = Reference(mod, {self.seed}, has_specials={self.has_specials})"]
        if failed.check.startswith("unscheduled"):
            return Failure(self.seed, cause, "\n".join([*lines, "reference.check_unscheduled()"]))
        lines += [f"sch = tensorir.Schedule(mod, seed={self.seed})"]
        if self.unchecked and steps:
            lines += ["with sch.unchecked():"]
        lines += ["    " * self.unchecked + step.text for step in steps]
        if self.target != "llvm":
            lines += ["from support.fuzz.gpu import all_in_kernels"]
            lines += [f"kernel = tensorir.build(all_in_kernels(sch.mod), {self.target!r})"]
            lines += [f"reference.compare_native(kernel{'.emulate' * (self.target == 'cuda')})"]
        else:
            lines += ["reference.check(sch.mod)", "reference.check_bits(sch)"]
        return Failure(self.seed, cause, "\n".join(lines))


def _random_steps(trial, chooser, wanted, steps, outcome, log):
    """Take steps until `wanted` are accepted, adding each to `steps` before it is tried."""
    enough = outcome.accepted.total() + wanted
    for _ in range(wanted * 4):
        for step in chooser.steps():
            log(step.text)
            steps.append(step)
            if not trial.take(step):
                outcome.refused.update(step.primitives[:1])
                break
            if trial.too_slow:
                steps.pop()
                trial.sch.undo()
                return
            outcome.accepted.update(step.primitives)
        if outcome.accepted.total() >= enough:
            return


def fuzz(
    seed,
    *,
    programs="classic",
    schedules=SCHEDULES,
    unchecked=False,
    target="llvm",
    every_step=False,
    isolated=False,
    log=lambda line: None,
):
    """Schedule one random program at random. `programs` is "classic", "memory" or "all".

    A classic program gets one schedule, and a memory program up to `schedules`.
    For the target "cuda" a classic program is emulated, and for "opencl" it runs on a device.
    `unchecked` switches the legality checks off, to show that the fuzzer notices. Results are
    compared at the end of a schedule, or after `every_step`. With `isolated`, a kernel that crashes
    is a failure like any other. `log` gets the program, and then each step before it is tried.
    """
    if programs == "all":
        programs = "memory" if seed % CLASSIC_EVERY else "classic"
    register_tiles()
    text, is_classic = GENERATORS[programs](seed), programs == "classic"
    has_specials = seed % 2 == 1 and (not is_classic or "pos: T.int32" in text)
    outcome, steps, depth = Outcome(), [], 0
    trial = _Trial(seed, text, has_specials, unchecked, target, every_step, outcome.checks)
    log(text)
    try:
        trial.start(isolated)
        if not is_classic:
            trial.reference.check_unscheduled()
    except Failed as failed:
        outcome.failure = trial.failure([], failed)
        return outcome

    rng = random.Random(f"steps {seed}")
    if is_classic:
        schedules = 1
    elif not trial.reference.is_interpreted:
        schedules = -(-schedules // 4)  # Each must be compiled.
    try:
        for number in range(schedules):
            log("sch = tensorir.Schedule(mod)")
            trial.restart()
            steps, depth = [], 0 if number else 1 + (seed % THOROUGH_EVERY == 0)
            chooser = (Chooser if is_classic else ModuleChooser)(trial.sch, rng)
            wanted = rng.randint(2, 14) if is_classic else rng.randint(4, 12)
            if target != "llvm":
                chooser, wanted = GpuChooser(trial.sch, rng), wanted * 2
            _random_steps(trial, chooser, wanted, steps, outcome, log)
            trial.finish(depth)
        if target != "llvm":
            (outcome.accepted if trial.is_built else outcome.refused).update(["(build)"])
        elif seed % AUTO_EVERY == 0 and not unchecked:
            log(AUTO.text)
            steps, depth = [AUTO], 1 + (seed % THOROUGH_EVERY == 0)
            trial.take(AUTO)
            trial.finish(depth)
            outcome.checks["auto_schedule"] += 1
    except Failed as failed:
        failed.depth = depth
        outcome.failure = trial.failure(*trial.shrink(steps, failed))
    return outcome
