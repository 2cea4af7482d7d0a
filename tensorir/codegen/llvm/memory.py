"""Emit loads and stores: contiguous, reversed, strided or gathered, with or without a mask."""

from dataclasses import dataclass

from tensorir.codegen.llvm.arithmetic import from_stored, stored_type, to_stored
from tensorir.codegen.llvm.writer import Value, llvm_type, when, zero_unless
from tensorir.errors import BuildError
from tensorir.ir import BOOL, HANDLE, INT64, VOID, DType


@dataclass(frozen=True)
class Place:
    """The `count` elements at start, start + stride, ..., or at the indices in vector `start`."""

    data: Value
    element: DType
    start: Value
    count: int = 1
    stride: Value | int = 1

    @property
    def dtype(self) -> DType:
        return self.element.with_lanes(self.element.lanes * self.count)

    @property
    def is_ramp(self) -> bool:
        return self.start.dtype.lanes == 1

    @property
    def is_short_ramp(self) -> bool:
        """Whether to access each lane separately, which is slow to compile for many lanes."""
        return self.is_ramp and self.element.lanes == 1 and self.count <= 64

    @property
    def direction(self) -> int:
        """1 if the lanes are contiguous in memory, -1 if contiguous and reversed, else 0."""
        if self.is_ramp and self.stride == 1:
            return 1
        return -1 if self.is_ramp and self.stride == -1 and self.element.lanes == 1 else 0

    @property
    def align(self) -> int:
        """numpy allows unaligned arrays, so assume no alignment on CPUs where that is free."""
        is_lenient = self.data.code.module.target.arch in ("x86_64", "aarch64")
        return 1 if is_lenient else self.element.scalar.bytes

    def address(self, position: int = 0, inbounds: bool = True) -> Value:
        index = self.start + self.start.like(self.stride) * position if position else self.start
        return offset(self.data, self.element, index, inbounds)

    def addresses(self) -> str:
        """A vector with a pointer for each lane."""
        code, width = self.data.code, self.element.lanes
        index = self.start
        if self.is_ramp:
            index = ramp(self.start, self.start.like(self.stride), self.count)
        if width > 1:
            within = code.constants(list(range(width)) * self.count, INT64)
            index = _repeat(index, width) * width + within
        scalar = llvm_type(stored_type(self.element.scalar))
        pointers = code.raw(f"getelementptr {scalar}, {self.data}, {index}")
        return f"<{self.dtype.lanes} x ptr> align {self.align} {pointers}"


def offset(data: Value, element: DType, index: Value, inbounds: bool = False) -> Value:
    """The pointer `index` elements past `data`. Vector elements have no padding between them."""
    step = llvm_type(stored_type(element.scalar))
    if element.lanes > 1:
        step = f"[{element.lanes} x {step}]"
    flag = "inbounds " if inbounds else ""
    return data.code.value(HANDLE, f"getelementptr {flag}{step}, {data}, {index}")


def ramp(base: Value, stride: Value, lanes: int) -> Value:
    steps = base.code.constants(range(lanes), base.dtype)
    return base.broadcast(lanes) + stride.broadcast(lanes) * steps


def load(place: Place, mask: Value | None) -> Value:
    stored = stored_type(place.dtype)
    result = _load(place, stored) if mask is None else _load_masked(place, stored, mask)
    return from_stored(result, place.dtype)


def _load(place: Place, stored: DType) -> Value:
    code, count = place.data.code, place.count

    def read(dtype: DType, pointer: Value) -> Value:
        return code.value(dtype, f"load {llvm_type(dtype)}, {pointer}, align {place.align}")

    if place.direction:
        return _in_order(place, read(stored, _lowest(place, inbounds=True)))
    if not place.is_short_ramp:
        return _load_masked(place, stored, code.constant(1, BOOL))
    if place.stride == 0:
        return read(stored.scalar, place.address()).broadcast(count)
    if place.stride == 2:
        # Two loads that overlap by one element cover the range without reading past its end.
        low = read(stored, place.address())
        high = read(stored, offset(place.data, place.element, place.start + (count - 1)))
        return low.shuffle([i + (i >= count) for i in range(0, 2 * count, 2)], high)
    # Faster than a gather on most CPUs, and it lets a local buffer stay in registers.
    return code.vector([read(stored.scalar, place.address(i)) for i in range(count)])


def _load_masked(place: Place, stored: DType, mask: Value) -> Value:
    code = place.data.code
    zero = Value(code, stored, "zeroinitializer")
    mask = _in_order(place, _per_lane(place, mask))
    if stored.lanes == 1:
        return zero_unless(mask, lambda: _load(place, stored))
    if place.direction:
        pointer = f"ptr align {place.align} {_lowest(place, inbounds=False).text}"
        return _in_order(place, code.call(stored, "@llvm.masked.load", [pointer, mask, zero]))
    return code.call(stored, "@llvm.masked.gather", [place.addresses(), mask, zero])


def store(place: Place, value: Value, mask: Value | None) -> None:
    code = place.data.code
    if value.dtype is not place.dtype:
        raise BuildError(f"cannot store a {value.dtype} in a location of type {place.dtype}")
    value = _in_order(place, to_stored(value))
    if mask is not None:
        _store_masked(place, value, mask)
    elif place.direction:
        code.emit(f"store {value}, {_lowest(place, inbounds=True)}, align {place.align}")
    elif place.is_short_ramp:
        for i in range(place.count):
            code.emit(f"store {value.lane(i)}, {place.address(i)}, align {place.align}")
    else:
        _store_masked(place, value, code.constant(1, BOOL))


def _store_masked(place: Place, value: Value, mask: Value) -> None:
    code = place.data.code
    mask = _in_order(place, _per_lane(place, mask))
    if value.dtype.lanes == 1:
        with when(mask, "store", "stored"):
            code.emit(f"store {value}, {place.address()}, align {place.align}")
    elif place.direction:
        pointer = f"ptr align {place.align} {_lowest(place, inbounds=False).text}"
        code.call(VOID, "@llvm.masked.store", [value, pointer, mask])
    else:  # A scatter writes its lanes in order.
        code.call(VOID, "@llvm.masked.scatter", [value, place.addresses(), mask])


def _lowest(place: Place, inbounds: bool) -> Value:
    return place.address(place.count - 1 if place.direction < 0 else 0, inbounds)


def _in_order(place: Place, x: Value) -> Value:
    """Convert between lane order and memory order, in either direction."""
    return x.shuffle(reversed(range(place.count))) if place.direction < 0 else x


def _per_lane(place: Place, mask: Value) -> Value:
    """Expand a mask, which may be a scalar or have one lane per element, to one per lane."""
    if mask.dtype.kind != "bool" or place.dtype.lanes % mask.dtype.lanes:
        raise BuildError(f"a {mask.dtype} cannot mask an access of a {place.dtype}")
    return _repeat(mask, place.dtype.lanes // mask.dtype.lanes)


def _repeat(x: Value, times: int) -> Value:
    return x if times == 1 else x.shuffle(i // times for i in range(x.dtype.lanes * times))
