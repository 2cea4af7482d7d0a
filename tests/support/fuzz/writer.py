"""Writing a random program's text: its buffers, expressions and loop nests.

Two rules keep every program valid and every comparison exact. A tensor is written in full by the
stage that makes it, so any element of any tensor may be read. Floats hold whole numbers whose size
is tracked, and are clamped before a product or a sum could round.
"""

from dataclasses import dataclass, field

EXACT = 2000  # The product of two such floats, or the sum of thousands, does not round.
EXTENTS = (1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8)
DTYPES = ("int32",) * 8 + ("float32",) * 6 + ("int8", "uint8", "int16", "int64", "float64")


@dataclass
class Tensor:
    name: str
    shape: tuple  # of ints, and of symbolic sizes as text
    dtype: str
    is_param: bool
    bound: float = 3  # on the size of its values, if they are floats
    is_read: bool = False
    slack: int = 0  # elements allocated beyond each axis and never written

    def __getitem__(self, indices):
        return f"{self.name}[{', '.join(map(str, indices)) or '()'}]"


@dataclass
class Axis:
    var: str
    extent: int | str
    kind: str = "spatial"
    binding: str = ""  # given where the loop is already there

    @property
    def is_size(self):
        """Whether the extent is never negative."""
        return "-" not in str(self.extent)


@dataclass
class Nest:
    """A block and the loops around it."""

    name: str
    axes: list
    body: list
    init: list = field(default_factory=list)
    where: str = ""  # in terms of {0}, {1}, ...: the bindings of the axes
    written: str = ""  # an element, for a signature that claims only this
    plain: bool = False  # no surprises in the loops or the signature
    views: list = field(default_factory=list)  # the block's T.match_buffer lines


def is_float(dtype):
    return dtype.startswith("float")


def indented(lines):
    return ["    " + line for line in lines]


def variables(axes):
    return [axis.var for axis in axes]


def spatial(shape):
    return [Axis(f"v{'ijpq'[k]}", extent) for k, extent in enumerate(shape)]


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.tensors = []
        self.lines = []
        self.symbols = rng.choice([[], [], [], [], [], ["n"], ["n"], ["n", "m"]])
        self.index_type = "int64" if self.chance(0.12) else "int32"
        self.dtype = rng.choice(DTYPES)
        self.count = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def extent(self):
        if self.symbols and self.chance(0.45):
            return self.rng.choice(self.symbols)
        return self.rng.choice(EXTENTS)

    def size(self, extent):
        wide = self.index_type == "int64" and isinstance(extent, int)
        return f"T.int64({extent})" if wide else str(extent)

    def some_dtype(self):
        return self.dtype if self.chance(0.85) else self.rng.choice(DTYPES)

    def input(self, shape, dtype=None):
        self.tensors.append(Tensor(self.name("In"), tuple(shape), dtype or self.some_dtype(), True))
        return self.tensors[-1]

    def output(self, shape, dtype, bound, *, is_param=None):
        """A tensor that the caller must write in full."""
        is_param = self.chance(0.2) if is_param is None else is_param
        name = self.name("Out" if is_param else "Tmp")
        slack = int(not is_param and self.chance(0.06))
        self.tensors.append(Tensor(name, tuple(shape), dtype, is_param, max(bound, 3), slack=slack))
        return self.tensors[-1]

    def source(self, *ranks, fixed=False):
        """A tensor of one of these ranks, most often the newest; `fixed` rules out symbolic sizes."""
        fitting = [
            tensor
            for tensor in self.tensors
            if len(tensor.shape) in ranks
            and not (fixed and any(isinstance(size, str) for size in tensor.shape))
        ]
        if fitting and self.chance(0.92):
            return fitting[-1] if self.chance(0.7) else self.rng.choice(fitting)
        extent = (lambda: self.rng.choice(EXTENTS)) if fixed else self.extent
        return self.input([extent() for _ in range(self.rng.choice(ranks))])

    def shaped(self, shape, dtype=None):
        fitting = [tensor for tensor in self.tensors if tensor.shape == tuple(shape)]
        return (
            self.rng.choice(fitting) if fitting and self.chance(0.5) else self.input(shape, dtype)
        )

    # An expression is its text and a bound on its size.

    def const(self, dtype, value=None):
        value = (
            self.rng.choice([1, 2, 3, 5] + [-1, -2] * (dtype != "uint8"))
            if value is None
            else value
        )
        return f"T.{dtype}({value})"

    def load(self, tensor, indices, dtype):
        tensor.is_read = True
        text, bound = tensor[indices], tensor.bound
        if is_float(tensor.dtype) and bound > EXACT:
            low, high = self.const(tensor.dtype, -9), self.const(tensor.dtype, 9)
            text, bound = f"T.min(T.max({text}, {low}), {high})", 9
        if is_float(dtype) and not is_float(tensor.dtype):
            text, bound = f"{text} % 7", 7
        return (text if dtype == tensor.dtype else f'T.Cast("{dtype}", {text})'), bound

    def index(self, axis, size):
        """An index below `size` made from the axis, and the guard that it needs, if any."""
        v, extent = axis.var, axis.extent
        if extent == size:
            odd = [f"{size} - 1 - {v}", f"({v} + 2) % ({size})", f"{v} // 2"]
            odd += [f"T.min({v} + 1, {size} - 1)", f"T.max({v} - 1, 0)"]
            return (v if self.chance(0.75) else self.rng.choice(odd)), ""
        if isinstance(size, str):
            return v, f"{v} < {size}"
        options = [f"{v} % {size}", f"T.min({v}, {size - 1})", str(self.rng.randrange(size))]
        if isinstance(extent, int):
            options.append(f"{v} // {-(-extent // size)}")
            for stride in (1, 1, 2):
                if (room := size - (extent - 1) * stride) > 0:
                    options += [f"{v} * {stride} + {self.rng.randrange(room)}"] * 2
        return self.rng.choice(options), ""

    def read(self, tensor, axes, dtype):
        """Some element of any tensor, which moves with the axes."""
        unused, indices, guards = list(axes), [], []
        if self.chance(0.2):
            self.rng.shuffle(unused)
        for size in tensor.shape:
            pool = [axis for axis in unused if axis.extent == size] or unused or axes
            axis = pool[0] if pool else Axis("0", 1)
            unused = [other for other in unused if other is not axis]
            index, guard = self.index(axis, size)
            indices.append(index)
            guards += [guard] * bool(guard)
        text, bound = self.load(tensor, indices, dtype)
        if guards:
            text = f"T.if_then_else({' and '.join(guards)}, {text}, {self.const(dtype)})"
        return text, max(bound, 5)

    def operand(self, axes, dtype):
        if self.chance(0.3):
            return self.const(dtype), 5
        if axes and self.chance(0.15):
            return f'T.Cast("{dtype}", {self.rng.choice(axes).var} % 5)', 5
        if self.chance(0.5):
            return self.read(self.rng.choice(self.tensors), axes, dtype)
        shape = [axis.extent for axis in axes if axis.is_size and self.chance(0.8)][:3]
        return self.read(self.shaped(shape, dtype), axes, dtype)

    def combine(self, a, b, dtype):
        (x, x_bound), (y, y_bound) = a, b
        forms = ["({} + {})"] * 3 + ["({} - {})", "T.max({}, {})", "T.min({}, {})"]
        forms.append("T.Select({0} < {1}, {1} - {0}, {0})")
        if not is_float(dtype):
            forms += ["({} // {})", "({} % {})", "({} ^ {})"]
        if self.chance(0.25) and (not is_float(dtype) or x_bound * y_bound <= EXACT):
            return f"({x} * {y})", x_bound * y_bound
        return self.rng.choice(forms).format(x, y), x_bound + y_bound

    def mixed(self, value, axes, dtype, most=2):
        """`value` combined with up to `most` other operands."""
        for _ in range(self.rng.randint(0, most)):
            pair = [value, self.operand(axes, dtype)]
            self.rng.shuffle(pair)
            value = self.combine(*pair, dtype)
        return value

    def nest(self, nest):
        """The lines of a block in its loops, which are spelt in one of many ways."""
        odd = not nest.plain and self.chance(0.3)
        needs_block = nest.views or any(axis.binding for axis in nest.axes)
        if odd and self.chance(0.15) and not needs_block:
            return self._without_block(nest)
        loops, bindings, guards = self._loops(nest, odd)
        head = []
        for axis, binding in zip(nest.axes, bindings, strict=True):
            kind = axis.kind
            if not nest.plain and not nest.init and self.chance(0.05):
                kind = self.rng.choice(["spatial", "spatial", "reduce", "scan", "opaque"])
            head.append(f"{axis.var} = T.axis.{kind}({self.size(axis.extent)}, {binding})")
        if nest.where:
            guards.append(nest.where.format(*(f"({binding})" for binding in bindings)))
        if guards:
            head.append(f"T.where({' and '.join(guards)})")
        if nest.written and not nest.plain and self.chance(0.08):
            head += [f"T.reads({self.rng.choice(['', nest.written])})", f"T.writes({nest.written})"]
        head += nest.views
        if nest.init:
            head += ["with T.init():", *indented(nest.init)]
        lines = [f'with T.block("{self.name(nest.name)}"):', *indented(head + nest.body)]
        for loop in reversed(loops):
            lines = [loop, *indented(lines)]
        return lines

    def _loops(self, nest, odd):
        loops, bindings, guards = [], [], []
        for axis in nest.axes:
            i, n = axis.var[1:], self.size(axis.extent)
            style = self.rng.choice(["plain", "plain", "start", "reversed", "split"]) if odd else ""
            if axis.binding:
                bindings.append(axis.binding)
            elif style == "start":
                start = self.rng.choice([-2, 1, 3])
                loops.append(f"for {i} in range({self.size(start)}, {n} + {start}):")
                bindings.append(f"{i} - {start}")
            elif style == "split":
                loops.append(f"for {i}o, {i}i in T.grid(({n} + 2) // 3, {self.size(3)}):")
                bindings.append(f"{i}o * 3 + {i}i")
                guards.append(f"{bindings[-1]} < {n}")
            else:
                loops.append(f"for {i} in range({n}):")
                backward = style == "reversed" and (axis.kind == "spatial" or not nest.init)
                bindings.append(f"{n} - 1 - {i}" if backward else i)
        if odd and bindings == ["i", "j"] and len(loops) == 2 and nest.axes[1].is_size:
            rows, columns = (self.size(axis.extent) for axis in nest.axes)
            loops = [f"for ij in range(({rows}) * ({columns})):"]
            bindings = [f"ij // ({columns})", f"ij % ({columns})"]
        if odd and self.chance(0.4):
            self.rng.shuffle(loops)
        return loops, bindings, guards

    def _without_block(self, nest):
        lines = nest.body
        if nest.init:
            first = " and ".join(f"{a.var} == 0" for a in nest.axes if a.kind == "reduce")
            lines = [f"if {first}:", *indented(nest.init), *lines]
        if nest.where:
            lines = [f"if {nest.where.format(*variables(nest.axes))}:", *indented(lines)]
        for axis in reversed(nest.axes):
            lines = [f"for {axis.var} in range({self.size(axis.extent)}):", *indented(lines)]
        return lines

    def add(self, nest):
        self.lines += self.nest(nest)

    def text(self):
        for symbol in self.symbols:
            if not any(t.is_param and symbol in t.shape for t in self.tensors):
                self.input([symbol])
        params, head = [], [f"{symbol} = T.{self.index_type}()" for symbol in self.symbols]
        for tensor in sorted(self.tensors, key=lambda tensor: not tensor.is_param):
            sizes = [self.size(size) + " + 1" * tensor.slack for size in tensor.shape]
            layout = f'({"".join(size + ", " for size in sizes).rstrip()}), "{tensor.dtype}"'
            if not tensor.is_param:
                head.append(f"{tensor.name} = T.alloc_buffer({layout})")
            elif self.symbols:
                params.append(f"{tensor.name.lower()}: T.handle")
                head.append(f"{tensor.name} = T.match_buffer({tensor.name.lower()}, {layout})")
            else:
                params.append(f"{tensor.name}: T.Buffer({layout})")
        lines = ["@T.prim_func", f"def main({', '.join(params)}):", *indented(head + self.lines)]
        return "\n".join(lines) + "\n"
