"""A model's main function, which checks the sizes, allocates the arena and calls each kernel.

It is written in the form that lowering would give, since no pass has anything to do in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, reduce

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.graph.backend.plan import Place, Plan
from tensorir.graph.backend.weights import Storage
from tensorir.graph.ir import sizes
from tensorir.graph.ir.operators import Input
from tensorir.graph.ir.sizes import Condition, Size, as_poly
from tensorir.graph.ir.values import Fixed, Graph, Value
from tensorir.graph.runtime import weights_file
from tensorir.graph.runtime.interface import ModelInterface, TensorSpec, find_bindings
from tensorir.ir import (
    HANDLE,
    INT32,
    INT64,
    VOID,
    Allocate,
    Assert,
    Binary,
    Bind,
    Buffer,
    Call,
    DType,
    Evaluate,
    Expr,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    StringImm,
    Var,
    build,
    calls,
)
from tensorir.ir.traverse import fold_expr
from tensorir.runtime.cpu.abi import MAX_ALLOCATION

NAME = "run"
_BYTE, _REAL = DType("uint8"), DType("float64")


def interface_of(graph: Graph, plan: Plan, storage: Storage) -> ModelInterface:
    updated = {target for target, _ in graph.updates}
    tensors = graph.tensor_inputs
    inputs = [TensorSpec(_label(x), x.dtype, x.shape, x in updated) for x in tensors]
    outputs = [TensorSpec(name, x.dtype, x.shape) for name, x in graph.outputs]
    passed = dict.fromkeys(size for step in plan.steps for size in step.sizes)
    conditions = sorted(graph.conditions, key=str)
    conditions += (
        Condition(x, sizes.MAX_SIZE) for x in passed if not sizes.at_most(x, sizes.MAX_SIZE)
    )
    used = [*passed, *(x for spec in (*inputs, *outputs) for x in spec.shape)]
    used += (x for condition in conditions for x in condition[:2])
    counts = {symbol: tensors.index(x) for symbol, x in graph.counts.items()}
    return ModelInterface(
        inputs,
        {n: (x.label, x.value) for n, x in enumerate(graph.inputs) if isinstance(x, Fixed)},
        outputs,
        storage.states,
        storage.state_bytes,
        find_bindings(inputs, counts, sizes.symbols_in(*map(as_poly, used))),
        conditions,
        storage.layout.size,
        storage.tag,
        graph.keys,
    )


def _label(value: Value) -> str:
    assert isinstance(value.op, Input)
    return value.op.label


def main_function(
    plan: Plan, storage: Storage, interface: ModelInterface
) -> tuple[PrimFunc, frozenset[int]]:
    """The function, and the positions of the parameters that it writes."""
    return _Writer(plan, storage, interface).function()


class _Writer:
    def __init__(self, plan: Plan, storage: Storage, interface: ModelInterface) -> None:
        self.plan, self.storage, self.interface = plan, storage, interface
        self.variables: dict[Var, Var] = {x: Var(x.name, INT64) for x in interface.symbols}
        self.size = cache(self._size)
        self.inputs, self.outputs = (
            [*map(self._buffer, x)] for x in (interface.inputs, interface.outputs)
        )
        self.state = self._buffer(TensorSpec("state", _BYTE, (interface.state_bytes,)))
        self.weights = self._buffer(TensorSpec("weights", _BYTE, (interface.weights_bytes,)))
        self.starts = [Var(f"slot{n}", INT64, is_data=True) for n in range(len(plan.slots) + 1)]
        self.arena = build.new_buffer("arena", _BYTE, [self.starts[-1]])

    def _size(self, size: Size) -> Expr:
        values: dict[Var, Poly] = {old: arith.variable(new) for old, new in self.variables.items()}
        return arith.to_expr(arith.substitute(as_poly(size), values, Facts()), INT64)

    def _buffer(self, spec: TensorSpec) -> Buffer:
        return build.new_buffer(spec.name, spec.dtype, [*map(self.size, spec.shape)])

    def function(self) -> tuple[PrimFunc, frozenset[int]]:
        interface, state = self.interface, [self.state] * bool(self.interface.states)
        scalars = [self.variables[symbol] for symbol in interface.explicit_symbols]
        params: tuple[Buffer | Var, ...] = (
            *self.inputs,
            *scalars,
            *self.outputs,
            *state,
            self.weights,
        )
        written = {n for n, spec in enumerate(interface.inputs) if spec.is_updated}
        written |= {*range(len(self.inputs) + len(scalars), len(params) - 1)}
        body = (*self._checks(), *self._arena(), *self._calls())
        return PrimFunc(NAME, params, body), frozenset(written)

    def _checks(self) -> Iterator[Stmt]:
        """Python has checked all this, and C has not."""
        interface = self.interface
        for position, byte in enumerate(interface.tag.encode(), weights_file.TAG_OFFSET):
            is_same = Binary(
                "==", Load(self.weights, (IntImm(position, INT64),)), IntImm(byte, _BYTE)
            )
            yield Assert(is_same, "the weights were not exported with this library")
        for symbol, binding in interface.symbols.items():
            value, cause = (
                self.variables[symbol],
                f"{symbol.name} must be from {symbol.low} to {symbol.high}",
            )
            yield Assert(build.all_of([value >= symbol.low, value <= symbol.high]), cause)
            if binding.axis is None:
                given = self.inputs[binding.input]
                count = Load(
                    Buffer(given.name, given.dtype, (IntImm(1),), given.data), (IntImm(0, INT64),)
                )
                yield Assert(
                    build.binary("==", count, value), f"{symbol.name} must equal {given.name}"
                )
        for condition in interface.conditions:
            low, high = map(self.size, condition[:2])
            yield Assert(
                Binary("==" if condition.is_equality else "<=", low, high),
                f"the model needs {condition}",
            )

    def _arena(self) -> Iterator[Stmt]:
        slots = self.plan.slots
        for size in dict.fromkeys(x for slot in slots for x in slot if isinstance(x, sizes.Dim)):
            is_small = _without_overflow(self.size(size)) <= build.const(MAX_ALLOCATION, _REAL)
            yield Assert(is_small, f"a tensor of {size} bytes is too large")
        yield Bind(self.starts[0], IntImm(0, INT64))
        for start, end, slot in zip(self.starts, self.starts[1:], slots, strict=False):
            largest = reduce(lambda a, b: build.binary("max", a, b), map(self.size, slot))
            yield Bind(end, start + largest)
        if slots:
            yield Allocate(self.arena)

    def _calls(self) -> Iterator[Stmt]:
        pointer = cache(self._pointer)
        formals = {name: function.size_variables for name, function in self.plan.functions.items()}
        for kernel, places, values, _ in self.plan.steps:
            pairs = zip(formals[kernel], values, strict=True)
            passed = (build.cast(formal.dtype, self.size(x)) for formal, x in pairs)
            args = (StringImm(kernel), *map(pointer, places), *passed)
            yield Evaluate(Call(calls.CALL_LINKED, args, VOID))

    def _pointer(self, place: Place) -> Expr:
        area, number = place
        if area in ("input", "output"):
            return (self.inputs if area == "input" else self.outputs)[number].data
        if area == "arena":
            return _offset(self.arena, self.starts[number])
        if area == "state":
            return _offset(self.state, IntImm(self.storage.states[number].offset, INT64))
        return _offset(self.weights, IntImm(self.storage.layout.offsets[number], INT64))


def _offset(buffer: Buffer, offset: Expr) -> Expr:
    extent, mask = IntImm(0, INT64), IntImm(calls.READ | calls.WRITE, INT32)
    args: Sequence[Expr] = Call("type_annotation", (), _BYTE), buffer.data, offset, extent, mask
    return Call("tvm_access_ptr", tuple(args), HANDLE)


def _without_overflow(size: Expr) -> Expr:
    """About the same number, computed in floating point."""

    def combine(node: Expr, operands: Sequence[Expr]) -> Expr:
        if isinstance(node, Binary) and node.op != "%":
            return Binary("/" if node.op == "//" else node.op, *operands)
        return build.cast(_REAL, node)

    return fold_expr(size, combine)
