"""A writer whose tensors may share memory: views, pointers, odd strides, and values from memory.

The rules of `writer` still hold. A view that is read covers only memory that already holds values.
A float tensor that may get a second name is marked when it is made, and every load of it is
clamped, since a store through the other name would not update its bound.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from support.fuzz.writer import EXACT, Nest, Tensor, Writer, is_float, spatial, variables

DTYPES = ("int32",) * 10 + ("float32",) * 5 + ("int8", "uint8", "int16", "int64", "float64")
LONG_EXTENTS = (17, 33, 64, 257, 1024, 4096)  # auto_schedule takes other paths for these


@dataclass
class Array(Tensor):
    strides: tuple = ()  # empty if it is row-major
    bases: tuple = ()  # of a view: the arrays that it may point into
    is_declared: bool = False  # by a statement, not at the top of its function or block
    is_shared: bool = False  # another name may write its memory
    is_ready: bool = False  # it held values before the current stage
    has_offset: bool = False  # `data` may not point to its first element
    is_result: bool = False  # a parameter that is written in full before it is read

    @property
    def is_fixed(self):
        return all(isinstance(size, int) for size in self.shape)

    @property
    def is_dense(self):
        return self.is_fixed and not self.strides and not self.slack

    @property
    def size(self):
        return math.prod(self.shape)

    def capacity(self, dtype):
        """How many elements of that type a view of this array can have."""
        mine, theirs = np.dtype(self.dtype).itemsize, np.dtype(dtype).itemsize
        if not (self.is_ready and self.is_dense):
            return 0
        if is_float(dtype) or is_float(self.dtype):  # The bits of a zero or a NaN may vary.
            return self.size * (dtype == self.dtype and self.is_shared)
        return self.size * (mine // theirs)  # A wider type could be misaligned.


def row_major(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reach(shape, strides):
    """The offset of the first element from the lowest one, and the number of elements spanned."""
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(end for end in ends if end < 0), sum(map(abs, ends)) + 1


def listed(items):
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


class ArrayWriter(Writer):
    """Writes one function, or with a `parent`, a function that it calls or a block inside it."""

    def __init__(self, rng, parent=None, *, is_block=False):
        super().__init__(rng)
        self.parent, self.is_block = parent, is_block
        self.root = parent.root if parent else self
        self.declarations = []  # lines that go before the current stage
        self.must_be_ready = False  # the current stage may skip stores, so outputs need values
        self.needs_dense_rows = False  # the current stage matches its output's rows
        self.extra_params = {}  # by name; the stages do not see them
        self.arenas = {}  # by type: a temporary's name, and how much of it views have taken
        if parent:
            self.symbols, self.index_type, self.dtype = [], parent.index_type, parent.dtype
            return
        self.functions = {}  # the lines of the module's other functions, by name
        self.has_externs, self.is_long = self.chance(0.25), self.chance(0.04)
        self.long_extents = [rng.choice(LONG_EXTENTS)] * self.is_long
        self.aliasing = rng.choice([0.1, 0.25, 0.5])
        self.dtype = self.any_dtype()

    def name(self, stem):
        return self.root.name(stem) if self.parent else super().name(stem)

    def any_dtype(self):
        """Long sums of floats would round."""
        return self.rng.choice([t for t in DTYPES if not (self.root.is_long and is_float(t))])

    def some_dtype(self):
        return self.dtype if self.chance(0.9) else self.any_dtype()

    def extent(self):
        return (
            self.long_extents.pop() if not self.parent and self.long_extents else super().extent()
        )

    def layout(self, shape, dtype, strides=()):
        text = f'{listed(map(self.size, shape))}, "{dtype}"'
        return f"{text}, strides={listed(map(self.size, strides))}" if strides else text

    # Tensors

    def _keep(self, array):
        self.tensors.append(array)
        return array

    def parameter(self, shape, dtype, stem="In", *, is_shared=True):
        """A row-major parameter."""
        array = Array(self.name(stem), tuple(shape), dtype, True, is_ready=True)
        array.is_shared = is_shared or self.parent is not None
        if self.is_block:  # It will be a region of another array, with that array's strides.
            array.has_offset, array.slack = True, int(len(shape) > 1)
        return self._keep(array)

    def temporary(self, shape, dtype, bound):
        """A row-major temporary, which the caller must write in full."""
        array = Array(self.name("Tmp"), tuple(shape), dtype, False, bound)
        array.is_shared = self.chance(0.3)
        return self._keep(array)

    def _may_alias(self, shape, share=1.0):
        is_fixed = all(isinstance(size, int) for size in shape)
        return is_fixed and self.chance(self.root.aliasing * share)

    def input(self, shape, dtype=None):
        dtype = dtype or self.some_dtype()
        if self._may_alias(shape):
            return self.view(shape, dtype)
        array = self.parameter(shape, dtype, is_shared=self.chance(0.3))
        if not self.parent and self._may_alias(shape, 0.3):
            array.strides, array.is_shared = self.odd_strides(shape, negative=False), True
        return array

    def source(self, *ranks, fixed=False):
        source = super().source(*ranks, fixed=fixed)
        if source.capacity(source.dtype) and self._may_alias(source.shape, 0.5):
            return self.view(source.shape, source.dtype, source)
        return source

    def output(self, shape, dtype, bound, *, is_param=None):
        if self._may_alias(shape, 0.7):
            array = self.view(shape, dtype)
        elif is_param or self.chance(0.2):
            array = self.parameter(shape, dtype, "Out", is_shared=self.chance(0.3))
        else:
            array = self.temporary(shape, dtype, bound)
            self._place(array)
            if self.must_be_ready:
                axes = spatial(shape)
                fill = Nest("fill", axes, [f"{array[variables(axes)]} = {self.const(dtype)}"])
                self.declarations += Writer.nest(self, fill)
                array.is_ready = True
        array.bound = max(bound, 5)
        return array

    def _place(self, array):
        """Perhaps give a new temporary odd strides, a part of an arena, or a size from memory."""
        shape, dtype = array.shape, array.dtype
        if self._may_alias(shape, 0.4):
            array.strides, array.is_shared = self.odd_strides(shape, negative=False), True
            return
        if self._may_alias(shape, 0.4):
            arena = self.arenas.setdefault(dtype, [self.name("Arena"), 0])
            place = f"data={arena[0]}.data, elem_offset={self.size(arena[1])}"
            made = f"T.decl_buffer({self.layout(shape, dtype)}, {place})"
            arena[1] += array.size + self.rng.choice([0, 0, 1])
            array.has_offset = True
        elif shape and self._may_alias(shape, 0.3):
            sizes, array.slack = [*map(self.size, shape)], 1
            sizes[self.rng.randrange(len(shape))] += f" + {self.control()} % 3"
            made = f'T.decl_buffer({listed(sizes)}, "{dtype}")'
        elif self._may_alias(shape, 0.2):
            made = f"T.decl_buffer({self.layout(shape, dtype)})"
        else:
            return
        self.declarations.append(f"{array.name} = {made}")
        array.is_declared = True

    def odd_strides(self, shape, *, negative=True):
        """Column-major, padded, zero, overlapping or negative."""
        if not shape or self.needs_dense_rows:
            return ()
        strides = list(row_major(shape) if self.chance(0.7) else row_major(shape[::-1])[::-1])
        axis = self.rng.randrange(len(shape))
        old = strides[axis]
        choices = [0, 0, 1, max(old - 1, 1), old + 1, old * 2] + [-old, -old, -1] * negative
        strides[axis] = self.rng.choice(choices)
        return tuple(strides)

    # Views and pointers

    def host(self, count, dtype, *, same_type=False):
        """An array that holds values and has room for `count` elements of the type."""
        fitting = [array for array in self.tensors if array.capacity(dtype) >= count]
        if same_type or self.chance(0.6):
            fitting = [array for array in fitting if array.dtype == dtype]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.5) else self.rng.choice(fitting)
        return self.parameter([count + self.rng.choice([0, 1, 2, count])], dtype)

    def offset(self, room, axes=()):
        """A number from 0 to `room`: a constant, or text that moves with an axis or with data."""
        axis = self.rng.choice(axes) if axes else None
        if room and axis and isinstance(axis.extent, int) and self.chance(0.7):
            most = room // max(axis.extent - 1, 1)
            return f"{axis.var} * {self.rng.choice([min(most, 1), most])}"
        if room and self.chance(0.15):
            return f"{self.control(axes)} % {room + 1}"
        return self.rng.choice([0, min(room, 1), room, self.rng.randint(0, room)])

    def pointer(self, array, offset=0, access="rw"):
        """The address of an element of a dense array, given by its position in memory."""
        array.is_read = array.is_read and access == "r"  # What is stored there must be observed.
        if offset == 0 and not array.has_offset and self.chance(0.6):
            return f"{array.name}.data"
        if self.chance(0.35):
            return f'{array.name}.access_ptr("{access}", offset={offset})'
        pairs = list(zip(array.shape, row_major(array.shape), strict=True))
        if isinstance(offset, int):
            return f"T.address_of({array[[offset // step % size for size, step in pairs]]})"
        return f"T.address_of({array[[f'({offset}) // {step} % {size}' for size, step in pairs]]})"

    def region(self, count, dtype, axes=(), access="rw"):
        """A pointer to `count` elements that hold values. It may be selected from two."""
        pointers = []
        for _ in range(2 if self.chance(0.15) else 1):
            host = self.host(count, dtype, same_type=True)
            pointers.append(self.pointer(host, self.offset(host.size - count, axes), access))
        if len(pointers) == 1:
            return pointers[0]
        return f"T.Select({self.condition(axes)}, {pointers[0]}, {pointers[1]})"

    def view(self, shape, dtype, host=None):
        """Another name for memory that holds values."""
        strides = self.odd_strides(shape) if self.chance(0.4) else ()
        first, count = reach(shape, strides or row_major(shape))
        if host is None or host.capacity(dtype) < count:
            host = self.host(count, dtype)
        hosts, room = [host], host.capacity(dtype) - count
        if host.dtype == dtype and self.chance(0.5):
            data, offset = self.pointer(host, self.offset(room)), first
        else:
            data, offset = self.pointer(host), self.offset(room)
            offset = offset + first if isinstance(offset, int) else f"{offset} + {first}"
        if isinstance(offset, int) and self.chance(0.2):
            hosts.append(self.host(offset - first + count, dtype))
            data = f"T.Select({self.condition()}, {data}, {self.pointer(hosts[1])})"
        if not re.fullmatch(r"\w+\.data", data) or self.chance(0.2):
            name = self.name("p")
            self.declarations.append(f"{name} = {data}")
            data = name
        stated = list(strides)
        if strides and self.chance(0.15):  # A smaller stride, known only at run time.
            axis = self.rng.randrange(len(shape))
            stated[axis] = f"{self.control()} % 2 * {strides[axis]}"
        view = Array(self.name("View"), tuple(shape), dtype, False, 5, strides=strides)
        view.bases, view.has_offset = tuple(hosts), offset != 0
        view.is_declared = view.is_shared = view.is_ready = True
        place = f"data={data}" + f", elem_offset={self.size(offset)}" * view.has_offset
        layout = self.layout(shape, dtype, stated)
        self.declarations.append(f"{view.name} = T.decl_buffer({layout}, {place})")
        return self._keep(view)

    def match(self, name, region, shape, dtype, *, is_strided):
        """The lines of a `match_buffer` view, which takes any strides as variables."""
        strides = [self.name("s") for _ in shape] if is_strided else []
        layout = self.layout(shape, dtype, strides)
        sizes = [f"{stride} = T.{self.index_type}()" for stride in strides]
        return [*sizes, f"{name} = T.match_buffer({region}, {layout}, offset_factor=1)"]

    # Values

    def load(self, tensor, indices, dtype):
        bound = tensor.bound
        if tensor.is_shared:
            tensor.bound = max(bound, EXACT + 1)
        value = super().load(tensor, indices, dtype)
        tensor.bound = bound
        return value

    def ready(self):
        return [array for array in self.tensors if array.is_ready]

    def extra_param(self, name, annotation):
        if self.is_block:
            return self.parent.extra_param(name, annotation)
        self.extra_params[name] = annotation
        return name

    def function(self, name, signature, *body):
        """A small function of the module, which is defined on first use."""
        head = ["@T.prim_func(private=True)", f"def {name}{signature}:"]
        self.root.functions[name] = head + ["    " + line for line in body]
        return f"Module.{name}"

    def control(self, axes=(), near=()):
        """An int32 known only at run time and free of effects, often from an array in `near`."""
        arrays = [array for array in near if array.is_ready] if self.chance(0.7) else []
        arrays = arrays or self.ready()
        if not arrays or self.chance(0.15):
            return self.extra_param("flag", "T.int32")
        array = self.rng.choice(arrays)
        if array.dtype == "int32" and array.is_dense and self.chance(0.25):
            peek = self.function("peek", '(X: T.Buffer((1,), "int32")) -> T.int32', "return X[0]")
            return f"{peek}({self.pointer(array, self.rng.randrange(array.size), 'r')})"
        was_read = array.is_read  # One element says little about the rest.
        text, _ = self.read(array, list(axes), "int32")
        array.is_read = was_read
        return text

    def condition(self, axes=(), near=()):
        return self.rng.choice(["{} % 3 != 0", "{} > 0", "not {} % 4 == 1"]).format(
            self.control(axes, near)
        )

    def effect(self):
        """An int32 from a call with an effect. A statement may have one, so that order is defined."""
        if self.root.has_externs and self.chance(0.7):
            return 'T.call_extern("int32", "rand")'
        state = self.extra_param("State", 'T.Buffer((1,), "int32")')
        if self.root.has_externs:
            return f'T.call_extern("int32", "rand_r", {state}.data)'
        signature = '(X: T.Buffer((1,), "int32")) -> T.int32'
        tick = self.function("tick", signature, "X[0] = X[0] * 5 + 3", "return X[0] // 8")
        return f"{tick}({state}.data)"
