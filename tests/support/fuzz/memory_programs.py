"""Random modules with views, pointers, calls, effects and control flow that depends on data.

They use the stages of `programs` on the tensors of `arrays`, changed by `variations`. The stages
here add what needs more than one block: calls, blocks with views, and copies by the C library.
"""

import math
import random
import re

import numpy as np

from support.fuzz import programs
from support.fuzz.arrays import Array, ArrayWriter, listed, row_major
from support.fuzz.operators import applied
from support.fuzz.programs import LONGEST
from support.fuzz.variations import varied_nest
from support.fuzz.writer import EXTENTS, Axis, Nest, indented, is_float, spatial, variables


def random_memory_program(seed):
    """The script of a module that is valid for all inputs and all sizes from 0 to `LONGEST`."""
    w = ModuleWriter(random.Random(f"memory {seed}"))
    w.write_stages(w.rng.choice([1, 2, 2, 2, 3, 3]))
    functions = [*w.functions.values(), w.definition("main")]
    lines = [line for function in functions for line in function]
    return "\n".join(["@I.ir_module", "class Module:", *indented(lines)]) + "\n"


class ModuleWriter(ArrayWriter):
    def __init__(self, rng, parent=None, *, is_block=False):
        super().__init__(rng, parent, is_block=is_block)
        self.variety = parent.variety if parent else rng.choice([0.1, 0.25, 0.5])
        self.scratch = []  # temporaries that only their own stage may read

    def nest(self, nest):
        return varied_nest(self, nest, super().nest)

    def mixed(self, value, axes, dtype, most=2):
        value = super().mixed(value, axes, dtype, most)
        return applied(self, value, dtype) if self.chance(0.15) else value

    def write_stages(self, count):
        stages = {**programs.STAGES, **STAGES, **({} if self.parent else OUTER_STAGES)}
        stages[library_call] = 12 * self.root.has_externs
        for stage in self.rng.choices(list(stages), stages.values(), k=count):
            self._write(stage)
        while unread := [
            array for array in self.tensors if not (array.is_read or _is_result(array))
        ]:
            self._write(_copy_out, unread[-1])
        if not any("T.block" in line for line in self.lines):
            self._write(_copy_out, self.source(1, 2))

    def _write(self, stage, *arguments):
        """A stage after its declarations, perhaps under a branch or a loop."""
        before, self.lines = self.lines, []
        self.must_be_ready = not arguments and self.chance(0.2)
        self.needs_dense_rows = stage is programs.nested
        stage(self, *arguments)
        lines = self.lines if arguments else self._wrapped(self.lines)
        self.lines, self.declarations = before + self.declarations + lines, []
        for array in self.tensors:
            array.is_ready = True

    def _wrapped(self, lines):
        if self.must_be_ready and self.chance(0.2):
            return [f"if {self.condition()}:", *indented(lines)]
        if self.chance(0.05):
            count = self.name("Count")
            self.declarations += [f'{count} = T.decl_buffer((1,), "int32")', f"{count}[0] = 0"]
            lines = [*lines, f"{count}[0] = {count}[0] + 1"]
            if self.chance(0.5):
                lines += [f"if {self.condition()}:", "    break"]
            return [f"while {count}[0] < 2:", *indented(lines)]
        if self.chance(0.02):
            return ['with T.attr(0, "note", 1):', *indented(lines)]
        return lines

    def allocations(self):
        lines = []
        for array in self.tensors + self.scratch:
            if not array.is_param and not array.is_declared:
                layout = self.layout(array.shape, array.dtype, array.strides)
                lines.append(f"{array.name} = T.alloc_buffer({layout})")
        for dtype, (name, size) in self.arenas.items():
            lines.append(f"{name} = T.alloc_buffer({self.layout([size], dtype)})")
        return lines

    @property
    def params(self):
        return [array for array in self.tensors if array.is_param]

    def _may_write(self, array):
        starts = rf"(\s*|.*T.match_buffer\(){array.name}\b"
        return any(re.match(starts, line) for line in self.lines)

    def definition(self, name):
        for symbol in self.symbols:
            if not any(symbol in array.shape for array in self.params):
                self.parameter([symbol], self.dtype)
        params, head = [], [f"{symbol} = T.{self.index_type}()" for symbol in self.symbols]
        for array in self.params:
            if array.strides and self._may_write(array):  # An output's elements may not overlap.
                array.strides = row_major([size + 1 for size in array.shape])
            layout = self.layout(array.shape, array.dtype, array.strides)
            if array.is_fixed:
                params.append(f"{array.name}: T.Buffer({layout})")
            else:
                params.append(f"{array.name.lower()}: T.handle")
                head.append(f"{array.name} = T.match_buffer({array.name.lower()}, {layout})")
        params += [f"{param}: {annotation}" for param, annotation in self.extra_params.items()]
        return [
            "@T.prim_func(private=True)" if self.parent else "@T.prim_func",
            f"def {name}({', '.join(params)}):",
            *indented(head + self.allocations() + self.lines),
        ]


def _is_result(array):
    """Whether its memory is a parameter's."""
    return all(map(_is_result, array.bases)) if array.bases else array.is_param


def _copy_out(w, source):
    """Make a tensor's values part of the result."""
    axes = spatial(source.shape)
    text, bound = w.mixed(w.load(source, variables(axes), source.dtype), axes, source.dtype, 0)
    out = w.parameter(source.shape, source.dtype, "Out")
    out.is_result, out.is_ready, out.bound = True, False, bound
    w.add(Nest("result", axes, [f"{out[variables(axes)]} = {text}"]))
    source.is_read = True


def _inner_writer(w, *, is_block):
    """A writer for a callee or a block, which starts from a tensor of `w` or from one of its rows.

    Also gives that tensor, and the axes of the loop over its rows.
    """
    source, inner = w.source(1, 2, 2, 3, fixed=True), ModuleWriter(w.rng, w, is_block=is_block)
    axes = [Axis("vo", source.shape[0])] if len(source.shape) > 1 and w.chance(0.6) else []
    inner.dtype = source.dtype
    inner.parameter(source.shape[len(axes) :], source.dtype)
    inner.write_stages(w.rng.choice([1, 1, 2]))
    return inner, source, axes


def _own_result(w, param, axes):
    """A new temporary for a result of the inner code, if it is to have one."""
    if param.is_result and not w.must_be_ready and w.chance(0.5):
        array = w.temporary([axis.extent for axis in axes] + [*param.shape], param.dtype, math.inf)
        array.is_shared = True
        return array
    return None


def _can_pass(array):
    return array.capacity(array.dtype) > 0


def call(w):
    """A function of the module, whose arguments may overlap."""
    callee, source, axes = _inner_writer(w, is_block=False)
    name = w.name("part")
    w.functions[name] = callee.definition(name)
    for _ in range(w.rng.choice([1, 1, 1, 2])):
        arguments = []
        for param in callee.params:
            array = _own_result(w, param, axes)
            if not arguments and _can_pass(source) and w.chance(0.8):
                array = source
            if array:
                corner = variables(axes) + [0] * len(param.shape)
                arguments.append(f"T.address_of({array[corner]})" if axes else w.pointer(array))
            else:
                arguments.append(w.region(param.size, param.dtype, axes))
        for extra, annotation in callee.extra_params.items():
            w.extra_param(extra, annotation)
            arguments.append(f"{extra}.data" if "Buffer" in annotation else w.control(axes))
        _statement(w, "call", axes, f"Module.{name}({', '.join(arguments)})")


def _statement(w, name, axes, line):
    if axes or w.chance(0.5):
        w.lines += ArrayWriter.nest(w, Nest(name, axes, [line]))
    else:
        w.lines.append(line)


def _window(w, param, axes):
    """A region with the shape of `param`, in an array that holds values."""
    rank = len(param.shape)

    def fits(array):
        sizes = array.shape[len(array.shape) - rank :]
        if not _can_pass(array) or array.dtype != param.dtype or len(sizes) != rank:
            return False
        return all(size >= wanted for size, wanted in zip(sizes, param.shape, strict=True))

    if (fitting := [*filter(fits, w.tensors)]) and w.chance(0.85):
        array = w.rng.choice(fitting)
    else:
        grown = [size + w.rng.choice([0, 1, 2]) for size in param.shape]
        array = w.parameter([axis.extent for axis in axes] + grown or [2], param.dtype)
    array.is_read, extra = False, len(array.shape) - rank
    spans = [w.offset(size - 1, axes) for size in array.shape[:extra]]
    for size, wanted in zip(array.shape[extra:], param.shape, strict=True):
        start = w.offset(size - wanted, axes)
        spans.append(f"{start} : {start} + {wanted}")
    return array[spans]


def block_of_views(w):
    """A block whose inner blocks work on `match_buffer` views, which may overlap."""
    inner, source, axes = _inner_writer(w, is_block=True)
    views = []
    for param in inner.params:
        array = _own_result(w, param, axes)
        if not views and _can_pass(source) and w.chance(0.8):
            array = source
        whole = variables(axes) + [f"0:{size}" for size in param.shape]
        region = array[whole] if array else _window(w, param, axes)
        is_strided = array is None and len(param.shape) > 1
        views += w.match(param.name, region, param.shape, param.dtype, is_strided=is_strided)
    nest = Nest("views", axes, inner.allocations() + inner.lines, plain=True, views=views)
    w.lines += ArrayWriter.nest(w, nest)


def library_call(w):
    """`memcpy`, `memmove` or `memset`, row by row or all at once."""
    source = w.source(1, 2, fixed=True)
    if not _can_pass(source):
        source = w.parameter(source.shape, source.dtype)
    dtype, axes = source.dtype, spatial(source.shape[:-1])
    count = source.shape[-1]
    size = f"T.int64({count * np.dtype(dtype).itemsize})"
    kind = w.rng.choice(["memmove", "memset"] + ["memcpy", "memcpy"] * (not w.must_be_ready))
    if kind == "memcpy":
        out = w.temporary(source.shape, dtype, math.inf)
        out.is_shared, source.is_read = True, True
        offset = f"vi * {count}" if axes else 0
        operands = f"{w.pointer(out, offset, 'w')}, {w.pointer(source, offset, 'r')}"
    else:
        target = w.region(count, dtype, axes, "w")
        byte = 0 if is_float(dtype) else w.rng.choice([0, 1, 255])
        operands = f"{target}, {w.region(count, dtype, axes, 'r') if kind == 'memmove' else byte}"
    line = f'T.call_extern("handle", "{kind}", {operands}, {size})'
    if kind == "memset" and w.chance(0.4):
        operands = f"{target}, T.uint8({byte}), {size}, T.bool(False)"
        line = f'T.call_llvm_intrin("void", "llvm.memset", T.uint32(4), {operands})'
    _statement(w, kind, axes, line)


def vectors(w):
    """Vector loads and stores, shuffled or masked, on an array and on itself."""
    dtype, lanes = w.some_dtype(), w.rng.choice([2, 4])
    axes = spatial([w.rng.choice(EXTENTS[:5])])
    length = axes[0].extent * lanes + 1
    a, b = (w.shaped([length], dtype) for _ in range(2))
    if a.dtype != b.dtype or (is_float(a.dtype) and not (a.is_shared and b.is_shared)):
        a = b = w.parameter([length], dtype)
    to, start = (f"T.Ramp(vi * {lanes} + {w.rng.randint(0, 1)}, 1, {lanes})" for _ in range(2))
    value = f"T.max({a[[start]]}, T.Broadcast({w.const(a.dtype)}, {lanes}))"
    if w.chance(0.5):
        value = f"T.Shuffle([{value}], {w.rng.sample(range(lanes), lanes)})"
    line = f"{b[[to]]} = {value}"
    if w.chance(0.3):
        mask = f"T.Ramp(0, 1, {lanes}) < T.Broadcast({w.control(axes)} % {lanes + 1}, {lanes})"
        line = f"{b.name}.vstore([{to}], {value}, predicate={mask})"
    b.is_read = False
    _statement(w, "lanes", axes, line)


def two_results(w):
    """A block with two stores, which an intrinsic can match."""
    source = w.source(1, fixed=True)
    (size,), dtype = source.shape, source.dtype
    x, bound = w.load(source, ["vi"], dtype)
    if w.chance(0.5):
        both = w.output([size + 1], dtype, bound + 1, is_param=True)
        cells = w.rng.sample([both[["vi"]], both[["vi + 1"]]], 2)
    else:
        cells = [w.output([size], dtype, bound + 1)[["vi"]] for _ in range(2)]
    body = [f"{cell} = {x} {op} {w.const(dtype, 1)}" for cell, op in zip(cells, "+-", strict=True)]
    w.add(Nest("pair", spatial([size]), body, plain=True))


def scratch_row(w):
    """A temporary outside a loop that each iteration fills and then reads."""
    source = w.source(2)
    (rows, columns), dtype = source.shape, source.dtype
    axes = [Axis("vi", rows, binding="i"), Axis("vj", columns)]
    x, bound = w.load(source, ["vi", "vj"], dtype)
    out = w.output(source.shape, dtype, bound)
    # With a constant size and a symbolic extent, its accesses need bounds checks.
    length = columns if isinstance(columns, int) else 2 * LONGEST
    row = Array(w.name("Scratch"), (length,), dtype, False, is_read=True)
    fill = w.nest(Nest("load", axes, [f"{row[['vj']]} = {x}"]))
    held = row[[w.index(axes[1], columns)[0]]]
    use = w.nest(Nest("use", axes, [f"{out[['vi', 'vj']]} = {held}"]))
    w.scratch.append(row)
    w.lines += [f"for i in range({w.size(rows)}):", *indented(fill + use)]


def constant_table(w):
    size, pointer = w.rng.choice(EXTENTS), w.name("p")
    values = [w.rng.randint(-3, 3) for _ in range(size)]
    table = Array(w.name("Table"), (size,), "int32", False)
    w.declarations += [
        f'{pointer} = T.allocate_const({values}, "int32", [{size}])',
        f'{table.name} = T.decl_buffer({listed([size])}, "int32", data={pointer})',
    ]
    source = w.source(1, 2)
    axes = spatial(source.shape)
    value = w.load(source, variables(axes), source.dtype)
    text, bound = w.combine(value, w.read(table, axes, source.dtype), source.dtype)
    out = w.output(source.shape, source.dtype, bound)
    w.add(Nest("lookup", axes, [f"{out[variables(axes)]} = {text}"]))


STAGES = {vectors: 1.5, two_results: 2.5, scratch_row: 2.5, constant_table: 0.7}
OUTER_STAGES = {call: 8, block_of_views: 7}
