"""Writing the text of a program of plain loops: its bounds, indices and values.

Each index and each axis of an array has a `Span`, and an index is used only where its span lies in
the axis's. An axis's span covers only initialized elements. So for any sizes, including 0, every
access is in bounds and no uninitialized element is read.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace

MAX_DEPTH = 4


def plus(text, offset):
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text


def grouped(text):
    return f"({text})" if " " in text else text


@dataclass(frozen=True)
class Size:
    name: str
    value: int | None = None  # None if it is symbolic


@dataclass(frozen=True)
class Span:
    """The integers of range(start, size - margin). The margin may be negative."""

    size: Size
    start: int = 0
    margin: int = 0

    @property
    def stop(self):
        return plus(self.size.name, -self.margin)

    def offsets_into(self, axis):
        """The constants that can be added to any of these integers to index the axis."""
        if axis.size != self.size:
            return range(0)
        return range(axis.start - self.start, self.margin - axis.margin + 1)

    def inset(self, start, margin):
        return Span(self.size, self.start + start, self.margin + margin)


@dataclass(frozen=True)
class Index:
    text: str
    span: Span | None = None  # None for a count of time steps


@dataclass(frozen=True)
class Array:
    name: str
    axes: tuple[Span, ...]

    @property
    def shape(self):
        return [plus(axis.size.name, max(-axis.margin, 0)) for axis in self.axes]

    def __getitem__(self, indices):
        return f"{self.name}[{', '.join(indices)}]"


@dataclass
class Scope:
    """What a statement may use. A body has a copy, so its definitions end with it."""

    indices: list = field(default_factory=list)
    temporaries: list = field(default_factory=list)
    scalars: list = field(default_factory=list)  # which may be updated
    lets: list = field(default_factory=list)
    depth: int = 0

    def copy(self):
        lists = self.indices, self.temporaries, self.scalars, self.lets
        return Scope(*map(list, lists), self.depth)


class LoopWriter:
    """`arithmetic` is "integer", "exact" for floats that are never summed over a loop, or "sums".

    Floats are positive, so that no sum cancels. With sums, no branch depends on a float.
    """

    def __init__(self, rng, sizes, dtype, arithmetic):
        self.rng, self.sizes, self.dtype, self.arithmetic = rng, sizes, dtype, arithmetic
        self.scope, self.lines, self.indent, self.count = Scope(), [], 1, 0
        self.parameters, self.declarations = [], []
        # Read-only integers. Those of a symbolic size also give it its value.
        self.keys = {size: self._keys(size) for size in sizes if size.value is None}

    @staticmethod
    def _keys(size):
        return Array(f"Keys_{size.name}", (Span(size),))

    def chance(self, probability):
        return self.rng.random() < probability

    def weighted(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    # Statements

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def body(self, header, *, is_loop=False):
        self.line(header + ":")
        outer, self.scope = self.scope, self.scope.copy()
        self.scope.depth += is_loop
        self.indent += 1
        yield
        self.indent -= 1
        self.scope = outer

    @property
    def room(self):
        """How many more loops may be nested here."""
        return MAX_DEPTH - self.scope.depth

    @contextmanager
    def loop(self, span, irregular=0.0, kind="range"):
        """A loop over the span, or with probability `irregular`, over some part of it."""
        var = text = "ijkl"[self.scope.depth]
        start, stop, step = str(span.start), span.stop, 1
        if self.chance(irregular):
            start, stop = self._narrowed(span)
            step = self.weighted({1: 12, 2: 2, 3: 1})
            kind = kind if step == 1 else "range"
        if self.scope.indices and self.chance(irregular / 12):  # A skewed loop.
            outer = grouped(self.rng.choice(self.scope.indices).text)
            start, stop, text = f"{start} + {outer}", f"{stop} + {outer}", f"{var} - {outer}"
        if kind == "range" and self.chance(0.06 + irregular / 6):
            start, stop, step = f"{stop} - 1", f"{start} - 1", -step
        bounds = [start, stop, str(step)] if step != 1 else [start, stop][start == "0" :]
        with self.body(f"for {var} in {kind}({', '.join(bounds)})", is_loop=True):
            self.scope.indices.append(Index(text, span))
            yield self.scope.indices[-1]

    @contextmanager
    def loops(self, spans, irregular=0.0, kind="range"):
        if not spans:
            yield []
            return
        with (
            self.loop(spans[0], irregular, kind) as first,
            self.loops(spans[1:], irregular) as rest,
        ):
            yield [first, *rest]

    def _narrowed(self, span):
        """Triangular, banded, clipped or data-dependent bounds inside the span."""
        start, stop, pick = str(span.start), span.stop, self.rng.choice
        alike = [x for x in self.scope.indices if x.span and x.span.size == span.size]
        outer = pick(self.scope.indices).text if self.scope.indices else pick(self.sizes).name
        form = self.weighted({"triangle": 12 * bool(alike), "band": 2, "clip": 2, "data": 1})
        if form == "triangle":
            low, high = pick(alike), pick(alike)
            above = plus(low.text, max(span.start - low.span.start, 0) + pick([0, 1]))
            below = plus(high.text, min(high.span.margin - span.margin, 0) + pick([0, 1]))
            return pick([(above, stop), (start, below)] * 2 + [(above, below)] * (low != high))
        if form == "data":
            low, high = f"{self.key()} % 5", self.key()
        else:
            low, high = plus(outer, -pick([0, 1, 2, 5])), plus(outer, pick([1, 2, 3, 6]))
        low, high = f"max({start}, {low})", f"min({stop}, {high})"
        if form == "band":
            return low, high
        return pick([(low, stop), (start, high), (start, f"min({stop}, {pick([2, 7, 17])})")])

    # Arrays and indices

    def span(self):
        start, margin = self.weighted({(0, 0): 8, (1, 0): 2, (0, 1): 1, (1, 1): 2, (2, 1): 1})
        return Span(self.rng.choice(self.sizes), start, margin)

    @property
    def arrays(self):
        return [*self.parameters, *self.scope.temporaries]

    def parameter(self, spans):
        """A new parameter that covers the spans."""
        pad = self.weighted({0: 6, 1: 1, 2: 1})
        axes = tuple(Span(span.size, 0, min(span.margin, 0) - pad) for span in spans)
        self.parameters.append(Array(self.name("A"), axes))
        return self.parameters[-1]

    def covering(self, spans, avoid=(), reuse=0.6):
        """An array that indices of these spans may index as they are."""
        found = [
            array
            for array in self.arrays
            if array not in avoid
            and len(array.axes) == len(spans)
            and all(0 in span.offsets_into(x) for span, x in zip(spans, array.axes, strict=True))
        ]
        return self.rng.choice(found) if found and self.chance(reuse) else self.parameter(spans)

    def temporary(self, spans):
        """A new temporary. Add it to the scope once all of the spans have been written."""
        array = Array(self.name("W"), tuple(spans))
        arguments = f'(({", ".join(array.shape)},), "{self.dtype}")'
        if self.chance(0.15):
            self.line(f"{array.name} = T.decl_buffer{arguments}")
        else:
            self.declarations.append(f"    {array.name} = T.alloc_buffer{arguments}")
        return array

    def _has_elements(self, axis):
        """Whether the axis is known not to be empty, given that the enclosing loops are not."""
        spans = [x.span for x in self.scope.indices if x.span and x.span.size == axis.size]
        least = max([axis.size.value or 0, *(span.start + span.margin + 1 for span in spans)])
        return least > axis.start + axis.margin

    def _fitting(self, axis):
        return [x for x in self.scope.indices if x.span and x.span.offsets_into(axis)]

    def shifted(self, index, axis, probability=1.0):
        """The index plus a small constant, which is as small as possible unless by chance."""
        offsets = sorted(index.span.offsets_into(axis), key=abs)
        return plus(index.text, self.rng.choice(offsets[: 5 if self.chance(probability) else 1]))

    def unusual_index(self, axis):
        """Constant, clamped, wrapped or data-dependent. The axis must have elements."""
        first, last = str(axis.start), plus(axis.size.name, -axis.margin - 1)
        a, b = (grouped(self.integer()) for _ in range(2))
        free = self.rng.choice([f"{a} + {b}", f"{a} - {b}", f"2 * {a}", f"{a} - 1", self.key()])
        length = grouped(plus(axis.size.name, -axis.margin - axis.start))
        clamped = f"min(max({free}, {first}), {last})"
        wrapped = plus(f"{grouped(free)} % {length}", axis.start)
        return self.rng.choice([first, first, last, clamped, wrapped])

    def subscripts(self, array):
        chosen, used = [], []
        for axis in reversed(array.axes):
            fitting = self._fitting(axis)
            if not fitting or (self._has_elements(axis) and self.chance(0.04)):
                chosen.append(self.unusual_index(axis))
                continue
            fitting = [x for x in fitting if x not in used] or fitting
            index = fitting[-1] if self.chance(0.6) else self.rng.choice(fitting)
            used.append(index)
            span = index.span
            others = [
                Index(f"{span.size.name} - 1 - {grouped(index.text)}", _mirrored(span)),
                Index(f"{grouped(index.text)} // 2", replace(span, start=span.start // 2)),
            ]
            if self.chance(0.08) and (other := self.rng.choice(others)).span.offsets_into(axis):
                index = other
            chosen.append(self.shifted(index, axis, 0.6))
        return chosen[::-1]

    def array(self, avoid=(), is_written=False):
        """An array that can be indexed here. A written one tends to use all the loops."""
        spans = [x.span for x in self.scope.indices if x.span]
        weights = {
            array: 8 ** sum(bool(self._fitting(axis)) for axis in array.axes[: len(spans)])
            for array in self.arrays
            if array not in avoid
            and all(self._fitting(x) or self._has_elements(x) for x in array.axes)
        }
        if weights and self.chance(0.7 if is_written and len(self.arrays) < 4 else 0.92):
            return self.weighted(weights)
        kept = [span for span in spans if self.chance(0.85)][-3:]
        return self.parameter(kept or [Span(Size("2", 2))])

    def element(self, avoid=(), is_written=False):
        array = self.array(avoid, is_written)
        return array[self.subscripts(array)]

    # Values

    def integer(self):
        """An expression of indices and sizes."""
        return self.rng.choice([x.text for x in self.scope.indices] or [self.sizes[0].name])

    def key(self):
        """A non-negative integer that is data."""
        found = [x for x in self.scope.indices if x.span and x.span.offsets_into(Span(x.span.size))]
        if not found:
            return "steps"
        index = self.rng.choice(found)
        keys = self.keys.setdefault(index.span.size, self._keys(index.span.size))
        return keys[[self.shifted(index, keys.axes[0])]]

    def operand(self, avoid=()):
        names = [*self.scope.scalars, *self.scope.lets]
        if names and self.chance(0.3):
            return self.rng.choice(names)
        if self.arithmetic == "integer" and self.chance(0.06):
            return grouped(self.integer())
        return self.element(avoid)

    def mix(self, operands):
        """A value that depends on all the operands. Floats in [0, 1] stay in it."""
        operands = list(dict.fromkeys(operands))  # Equal ones might cancel.
        if self.arithmetic == "integer":
            terms = [self.rng.choice(["", "", "", "3 * "]) + x for x in operands]
            text = terms[0] + "".join(f" {self.rng.choice('++-')} {x}" for x in terms[1:])
            return self.weighted(
                {text: 6, f"{text} + 1": 2, f"({text}) // 2": 1, f"({text}) ^ 5": 1}
            )
        return (
            f"{0.9 / len(operands):.3} * ({' + '.join(operands)}){self.rng.choice(['', ' + 0.05'])}"
        )

    def value(self, avoid=()):
        operands = [self.operand(avoid) for _ in range(self.weighted({1: 3, 2: 5, 3: 2}))]
        form = self.weighted({"{}": 14, "{} * {}": 3, "min({}, {})": 1, "max({}, {})": 1, "if": 1})
        if form == "if":
            form = f"({{}} if {self.condition(avoid)} else {{}})"
        if form != "{}":
            operands[0] = form.format(operands[0], self.operand(avoid))
        return self.mix(operands)

    def condition(self, avoid=(), on_data=0.4):
        pick = self.rng.choice
        if not self.chance(on_data):
            a, b = self.integer(), self.integer()
            b = b if b != a else pick(["2", "5", f"{pick(self.sizes).name} // 2"])
            parity = f"({a} + {b}) % {pick('223')} == {pick('01')}"
            forms = [f"{a} {op} {b}" for op in ("<", ">=", "==", "!=")]
            return pick([*forms, parity, f"0 < {a} <= {b}", f"{a} == 0 or {a} > {b}"])
        if self.arithmetic == "sums" or self.chance(0.3):
            return f"{self.key()} % 3 {pick(['==', '!='])} 0"
        return f"{self.element(avoid)} {pick('<>')} {self.operand(avoid)}"

    def accumulate(self, target, term, operator):
        if operator == "+":
            is_short = self.chance(0.7)
            sign = "-" if self.arithmetic == "integer" and self.chance(0.3) else "+"
            self.line(
                f"{target} {sign}= {term}" if is_short else f"{target} = {target} {sign} ({term})"
            )
        elif self.arithmetic != "sums" and self.chance(0.2):
            with self.body(f"if ({term}) {'<' if operator == 'min' else '>'} {target}"):
                self.line(f"{target} = {term}")
        else:
            self.line(f"{target} = {operator}({target}, {term})")

    def operator(self):
        return self.weighted({"+": 6 * (self.arithmetic != "exact"), "min": 1, "max": 1})

    def constant(self):
        return self.rng.choice(["0", "0", "7"] if self.arithmetic == "integer" else ["0.0", "0.75"])

    def scalar(self, value=None):
        name = self.name("s")
        self.line(f"{name}: T.{self.dtype} = {value or self.constant()}")
        return name


def _mirrored(span):
    """The span of size - 1 - index."""
    return Span(span.size, span.margin, span.start)
