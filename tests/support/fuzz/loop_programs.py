"""Random programs of plain loops: imperfect nests, stencils, products and pipelines."""

import random
import re
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from support.fuzz.loop_writer import Index, LoopWriter, Size, Span

LONGEST = 40
_TYPES = {
    ("int32", "integer"): 11,
    ("int64", "integer"): 1,
    ("float32", "exact"): 2,
    ("float64", "exact"): 2,
    ("float32", "sums"): 2,
    ("float64", "sums"): 2,
}


@dataclass(frozen=True)
class LoopProgram:
    seed: int
    text: str
    has_float_sums: bool  # which a schedule may reorder
    runs: list  # for each run, the values of `steps` and of the symbolic sizes

    def arguments(self, func, values):
        rng = np.random.default_rng(self.seed)
        sizes = {name: value for name, value in values.items() if name != "steps"}
        arrays = []
        for buffer in (func.specialize(sizes) if sizes else func).buffers:
            shape, dtype = [int(size) for size in buffer.shape], str(buffer.dtype)
            if buffer.dtype.is_float:
                arrays.append(rng.uniform(0.05, 1, shape).astype(dtype))
            else:
                least = 0 if buffer.name.startswith("Keys") else -50
                arrays.append(rng.integers(least, 50, shape, dtype))
        return [*arrays, values["steps"]]


def random_loop_program(seed, longest=LONGEST):
    """No size exceeds `longest`."""
    rng = random.Random(f"loops {seed}")

    def extent():
        return rng.randint(longest // 3, longest) if rng.random() < 0.85 else rng.randint(1, 4)

    symbolic = rng.choice([0, 0, 0, 0.5, 1, 1])
    sizes = [
        Size(name) if rng.random() < symbolic else Size(name.upper(), extent())
        for name in "nmp"[: rng.choice([1, 1, 2, 2, 3])]
    ]
    dtype, arithmetic = rng.choices(list(_TYPES), list(_TYPES.values()))[0]
    writer = _Nests(rng, sizes, dtype, arithmetic)
    text = writer.program()

    names = [size.name for size in sizes if size.value is None]
    runs = [{"steps": rng.randint(2, 11)} | {name: extent() for name in names} for _ in range(2)]
    for small in (0, 1, 2) if names else (0, 1):
        runs.append(dict.fromkeys(["steps", *names], small))
    for small in (0, 1) if names else ():
        runs.append(runs[0] | {rng.choice(names): small})
    # `x = 0.9 * (y * x)` is a reduction too, though it is not written as one.
    has_product = re.search(r"^ *(\S.*) = [\d.]+ \* \((.* \* )?\1( \* .*)?\)$", text, re.MULTILINE)
    is_reordered = writer.has_sums and arithmetic == "sums"
    return LoopProgram(seed, text, is_reordered or bool(has_product and "float" in dtype), runs)


class _Nests(LoopWriter):
    has_sums = False

    def program(self):
        for _ in range(self.weighted({1: 6, 2: 4, 3: 1})):
            if len(self.lines) < 14:
                self.nest()
        if self.chance(0.25):
            self.rng.choice([self.restarted_sum, self.monitored_sweep, self.windowed_steps])()
        parameters = [(array, self.dtype) for array in self.parameters]
        parameters += [(keys, "int32") for keys in self.keys.values()]
        symbolic = [size for size in self.sizes if size.value is None]

        def declared(array, dtype):
            pairs = zip(array.axes, array.shape, strict=True)
            shape = [f'"{text}"' if axis.size in symbolic else text for axis, text in pairs]
            return f'    {array.name}: T.Buffer(({", ".join(shape)},), "{dtype}"),'

        lines = [
            *(f"{size.name} = {size.value}" for size in self.sizes if size not in symbolic),
            "@T.prim_func(s_tir=True)" if self.chance(0.5) else "@T.prim_func",
            "def main(",
            *(declared(*parameter) for parameter in parameters),
            "    steps: T.int32,",
            "):",
            *(f"    {size.name} = {self.keys[size].name}.shape[0]" for size in symbolic),
            *self.declarations,
            *self.lines,
        ]
        return "\n".join(lines) + "\n"

    def accumulate(self, target, term, operator):
        self.has_sums |= operator == "+"
        super().accumulate(target, term, operator)

    def nest(self):
        weights = {
            self.free_nest: 7,
            self.reduction: 2,
            self.pipeline: 3 if self.scope.depth == 0 else 1,
            self.time_steps: 4 * (self.room >= 2),
            self.reused_row: 1.5 * (self.room >= 2),
            self.product: 4 * (self.room >= 3),
            self.elimination: 2 * (self.room >= 3),
        }
        self.weighted(weights)()

    def spans(self, most):
        rank = min(self.weighted({1: 3, 2: 6, 3: 1}), most)
        return [self.span() for _ in range(rank)]

    def kind(self):
        """For a loop whose iterations are independent."""
        return "T.parallel" if self.chance(0.08) else "range"

    # Unstructured nests

    def free_nest(self):
        """Loops and statements in any arrangement, sometimes with a scalar that outlives them."""
        carried = self.scalar() if self.chance(0.15) else None
        self.scope.scalars += [carried] if carried else []
        with self.loop(self.span(), 0.5 if self.scope.depth else 0.15):
            if carried and self.chance(0.6):
                self.update(carried)
            if self.chance(0.04):
                with self.body(f"if {self.condition()}"):
                    self.line(self.rng.choice(["break", "continue"]))
            for _ in range(self.weighted({1: 5, 2: 4, 3: 1}) if len(self.lines) < 12 else 1):
                deeper = (0, 0.25, 0.45, 0.7)[self.room] if len(self.lines) < 16 else 0
                if not self.chance(deeper):
                    self.simple()
                elif self.chance(0.8):
                    self.free_nest()
                else:
                    self.nest()
        if carried:
            self.store(carried)

    def simple(self):
        weights = {self.store: 12, self.let: 2, self.private_scalar: 1, self.branch: 3}
        self.weighted(weights | {self.while_loop: 0.4, self.index_let: 0.7})()

    def store(self, *operands):
        if self.scope.scalars and not operands and self.chance(0.3):
            self.update(self.rng.choice(self.scope.scalars))
        else:
            self.update(self.element(is_written=True), *operands)

    def update(self, target, *operands):
        value = self.mix([*operands, self.operand()]) if operands else self.value()
        if self.chance(0.35):
            self.accumulate(target, value, self.operator())
        else:
            self.line(f"{target} = {value}")

    def let(self):
        name = self.name("x")
        self.line(f"{name} = {self.mix([self.element()]) if self.chance(0.5) else self.element()}")
        self.scope.lets.append(name)
        if self.room and self.chance(0.5):
            with self.loop(self.span(), 0.4):
                self.store(name)
        else:
            self.store(name)

    def index_let(self):
        if found := [x for x in self.scope.indices if x.span]:
            index, name = self.rng.choice(found), self.name("at")
            value = self.unusual_index(index.span) if self.chance(0.6) else index.text
            self.line(f"{name} = {value}")
            self.scope.indices.append(Index(name, index.span))
        self.store()

    def private_scalar(self):
        name = self.scalar(self.value())
        with self.body(f"if {self.condition()}"):
            self.update(name)
        self.scope.scalars.append(name)
        self.store(name)

    def branch(self):
        found = [k for k, x in enumerate(self.scope.indices) if x.span]
        if found and self.chance(0.3):  # A test for the boundary, which allows more offsets.
            index = self.scope.indices[position := self.rng.choice(found)]
            tests = {
                f"{index.text} > {index.span.start}": index.span.inset(1, 0),
                f"{index.text} < {index.span.stop} - 1": index.span.inset(0, 1),
            }
            test = self.rng.choice(list(tests))
            with self.body(f"if {test}"):
                self.scope.indices[position] = Index(index.text, tests[test])
                self.store()
        else:
            with self.body(f"if {self.condition()}"):
                (self.free_nest if self.room and self.chance(0.25) else self.store)()
        if self.chance(0.45):
            with self.body("else"):
                self.store()

    def while_loop(self):
        count = self.name("left")
        self.line(f"{count} = {self.key()} % 4")
        with self.body(f"while {count} > 0"):
            self.store()
            self.line(f"{count} -= 1")

    # The nests of numerical programs

    def neighbours(self, array, indices):
        """Some elements of the array around the indices."""
        pairs = list(zip(indices, array.axes, strict=True))
        count = self.rng.randint(1, 4)
        return [array[[self.shifted(x, axis, 0.8) for x, axis in pairs]] for _ in range(count)]

    def time_steps(self):
        """Sweeps of stencils, in place or between arrays, under a loop that is not an index."""
        whole = [Span(span.size) for span in self.spans(self.room - 1)]
        arrays = []
        for _ in range(self.weighted({1: 3, 2: 5, 3: 1})):
            arrays.append(self.covering(whole, arrays))
        reach = self.weighted({1: 5, 2: 1})
        insets = {(reach, reach): 6, (1, 0): 1, (0, 1): 1}
        steps, var = self.rng.choice(["steps", "steps", "2", "5", "9"]), self.name("t")
        with self.body(f"for {var} in range({steps})", is_loop=True):
            self.scope.indices.append(Index(var))
            for k, source in enumerate(arrays):
                target = arrays[(k + 1) % len(arrays)]
                is_copy = k > 0 and self.chance(0.25)
                inner = [span.inset(*self.weighted(insets)) for span in whole]
                kind = self.kind() if target is not source else "range"
                with self.loops(inner, 0.06, kind) as indices:
                    here = [index.text for index in indices]
                    operands = self.neighbours(source, indices)
                    operands += [target[here]] if self.chance(0.3) else []
                    self.line(f"{target[here]} = {source[here] if is_copy else self.mix(operands)}")
            if self.chance(0.15):
                self.simple()

    def pipeline(self):
        """Stages that each read a window of the one before, and sometimes of earlier ones."""
        spans = [Span(span.size) for span in self.spans(min(self.room, 2))]
        windows = [
            [self.rng.choice([0, 1, 2, 2]) for _ in spans] for _ in range(self.rng.randint(2, 4))
        ]
        totals = [sum(reaches) for reaches in zip(*windows, strict=True)]
        if self.chance(0.6):  # The input is larger than the output, instead of having a border.
            spans = [span.inset(0, -total) for span, total in zip(spans, totals, strict=True)]
        stages = [self.covering(spans)]
        for window in windows:
            is_last = len(stages) == len(windows)
            before = [self.rng.choice([0, reach // 2]) for reach in window]
            spans = [
                x.inset(a, reach - a) for x, a, reach in zip(spans, before, window, strict=True)
            ]
            is_seen = is_last or self.chance(0.12)
            target = self.parameter(spans) if is_seen else self.temporary(spans)
            with self.loops(spans, kind=self.kind()) as indices:
                here = target[[index.text for index in indices]]
                if self.room and self.arithmetic != "exact" and any(window) and self.chance(0.25):
                    self.taps(here, stages[-1], indices, before, window)
                else:
                    operands = self.neighbours(stages[-1], indices)
                    if self.chance(0.3):
                        operands += self.neighbours(self.rng.choice(stages), indices)[:1]
                    self.line(f"{here} = {self.mix(operands)}")
            stages.append(target)
            self.scope.temporaries += [] if is_seen or self.chance(0.7) else [target]

    def taps(self, target, source, indices, before, window):
        """A loop over the window along its longest axis."""
        axis = window.index(max(window))
        total = self.scalar() if self.chance(0.6) else target
        if total == target:
            self.line(f"{target} = {self.constant()}")
        bounds = f"{-before[axis]}, {window[axis] - before[axis] + 1}"
        with self.body(f"for d in range({bounds})", is_loop=True):
            at = [x.text + " + d" * (k == axis) for k, x in enumerate(indices)]
            self.accumulate(total, self.mix([source[at]]), "+")
        if total != target:
            self.line(f"{target} = {total}")

    def reduction(self):
        """A reduction into a scalar, and then a use of it, perhaps over the same range again."""
        outer = self.spans(self.room - 1) if self.chance(0.8) else []
        with self.loops(outer, 0.15):
            total, span = self.scalar(), self.span()
            with self.loop(span, 0.4):
                self.accumulate(total, self.value(), self.operator())
            with self.loops([span] if self.chance(0.4) else []):
                self.store(total)

    def restarted_sum(self):
        """A sum into an element that starts again, inside loops that need not index it."""
        with self.loops(self.spans(self.room - 1), 0.3):
            array = self.array(is_written=True)
            self.line(f"{(cell := array[self.subscripts(array)])} = {self.constant()}")
            with self.loop(self.span(), 0.1):
                self.accumulate(cell, self.value(avoid=(array,)), self.operator())

    def monitored_sweep(self):
        """A stencil or a dynamic program, with a running reduction of the values that it stores."""
        spans = [Span(span.size) for span in self.spans(2)]
        source, target, total = self.covering(spans), self.covering(spans), self.scalar()
        with self.loops([span.inset(1, 1) for span in spans]) as indices:
            first, second = (self.mix(self.neighbours(source, indices)) for _ in range(2))
            choice = f"({first}) if {self.condition(on_data=1)} else ({second})"
            self.line(f"{(name := self.name('x'))} = {self.rng.choice([first, choice])}")
            self.line(f"{target[[index.text for index in indices]]} = {name}")
            self.accumulate(total, name, self.operator())
        self.store(total)

    def windowed_steps(self):
        """A stencil that is written as a loop over its window, under a time loop."""
        spans = [Span(span.size) for span in self.spans(2)]
        source, target = self.covering(spans), self.covering(spans)
        with (
            self.body(f"for {self.name('t')} in range(steps)", is_loop=True),
            self.loops([span.inset(1, 1) for span in spans]) as indices,
        ):
            here = target[[index.text for index in indices]]
            window = [0] * (len(spans) - 1) + [2]
            if self.arithmetic == "exact":
                self.line(f"{here} = {self.mix(self.neighbours(source, indices))}")
            else:
                self.taps(here, source, indices, [x // 2 for x in window], window)

    def reused_row(self):
        """A temporary that each iteration fills and then reads."""
        span = self.span()
        row = self.temporary([span])
        with self.loops(self.spans(self.room - 1), 0.15):
            with self.loop(span) as index:
                self.line(f"{row[[index.text]]} = {self.value()}")
                if self.room and self.chance(0.4):
                    with self.loop(self.span(), 0.3):
                        self.accumulate(row[[index.text]], self.value(), self.operator())
            self.scope.temporaries.append(row)
            with self.loop(span, 0.2):
                self.store(row[self.subscripts(row)])

    def term(self, a, b, operator, is_in_place):
        if operator != "+":
            return f"{a} + {b}"
        if self.arithmetic == "integer":
            return self.weighted({f"{a} * {b}": 4, f"3 * {a} * {b}": 1})
        return f"0.01 * {a} * {b}" if is_in_place or self.chance(0.2) else f"{a} * {b}"

    def product(self):
        """Three loops in any order, with the statements that people put around the sum."""
        spans = {x: self.span() if self.chance(0.2) else Span(self.span().size) for x in "ijk"}
        orders = ["ij", self.rng.choice(["ik", "ik", "ki"]), self.rng.choice(["kj", "kj", "jk"])]
        target = self.covering([spans[x] for x in "ij"], reuse=0.3)
        avoid = () if self.chance(0.3) else (target,)
        arrays = [target, *(self.covering([spans[x] for x in xs], avoid, 0.8) for xs in orders[1:])]
        order = self.weighted({"ijk": 6, "ikj": 4, "kij": 2, "jik": 1, "jki": 1})
        irregular, operator, at = self.rng.choice([0, 0, 0.6]), self.operator(), {}

        def element(k):
            return arrays[k][[at[x] for x in orders[k]]]

        with ExitStack() as outer:
            for x in order[:2]:
                if x == "k" and at and self.chance(0.4):
                    with self.loop(spans[order[2]]) as index:
                        at[order[2]] = index.text
                        self.line(f"{element(0)} = {self.mix([element(0)])}")
                at[x] = outer.enter_context(self.loop(spans[x], irregular * bool(at))).text
            total = hoisted = None
            if order[2] == "k" and self.chance(0.35):
                total = self.scalar(element(0) if self.chance(0.3) else None)
            elif order[2] == "k" and self.chance(0.6):
                self.line(f"{element(0)} = {self.constant()}")
            elif order[2] == "j" and self.chance(0.4):
                self.line(f"{(hoisted := self.name('x'))} = {element(1)}")
            with self.loop(spans[order[2]], irregular) as index:
                at[order[2]] = index.text
                term = self.term(hoisted or element(1), element(2), operator, target in arrays[1:])
                self.accumulate(total or element(0), term, operator)
            if total or (order[2] == "k" and self.chance(0.3)):
                self.line(f"{element(0)} = {self.mix([total or element(0)])}")

    def elimination(self):
        """In-place updates of a square array, as in LU, Cholesky and shortest paths."""
        span, operator = Span(self.rng.choice(self.sizes)), self.operator()
        array = self.covering([span, span])
        irregular = self.rng.choice([0, 0.9, 0.9, 0.9])

        def update(i, j, k):
            right = [k.text, j.text] if self.chance(0.75) else [j.text, k.text]
            term = self.term(array[[i.text, k.text]], array[right], operator, is_in_place=True)
            self.accumulate(array[[i.text, j.text]], term, operator)

        def scale(i, j):
            here, pivot = array[[i.text, j.text]], array[[j.text, j.text]]
            self.line(f"{here} = {self.mix([here, pivot])}")

        with self.loop(span) as first:
            is_right_looking = self.chance(0.5)
            for _ in range(1 if is_right_looking else self.rng.randint(1, 2)):
                with self.loop(span, irregular) as second:
                    if is_right_looking and self.chance(0.5):
                        scale(second, first)
                    with self.loop(span, irregular) as third:
                        order = [first, second, third]
                        update(*(order[1:] + order[:1] if is_right_looking else order))
                    if not is_right_looking and self.chance(0.5):
                        scale(first, second)
