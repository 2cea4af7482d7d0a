"""Emit LLVM IR for expressions.

Each node's emitter is a generator that yields an operand and is sent its value. This lets a
short-circuiting node branch between its operands, and avoids recursion on deep expressions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorir import ir
from tensorir.codegen.llvm import arithmetic, memory
from tensorir.codegen.llvm.calls import emit_call
from tensorir.codegen.llvm.checks import check_lanes
from tensorir.codegen.llvm.frame import Frame
from tensorir.codegen.llvm.memory import Place
from tensorir.codegen.llvm.writer import Value, llvm_type
from tensorir.errors import BuildError
from tensorir.ir import BOOL, HANDLE, INT64, VOID, Buffer, Expr, calls
from tensorir.ir.traverse import fold_expr, subexprs

R = TypeVar("R")
Steps: TypeAlias = Generator[Expr, Value, R]

_SPECULATED_CALLS = calls.LANEWISE | {"reinterpret"}
_LONGEST_CHAIN = 256


class Expressions:
    """Emits the expressions of one statement. A shared subexpression is emitted once."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.code = frame.code
        self._known: dict[int, Value] = {}
        self._effects = 0
        self._must_wait: dict[int, bool] = {}

    def value(self, expr: Expr) -> Value:
        return self._leaf(expr) or self._run(_STEPS[type(expr)](self, expr))

    def place(self, buffer: Buffer, indices: Sequence[Expr]) -> Place:
        return self._run(self._place(buffer, indices))

    def _run(self, root: Steps[R]) -> R:
        pending: list[tuple[Steps[Any], int, int]] = [(root, 0, self._effects)]
        result: Any = None
        while pending:
            steps, key, effects = pending[-1]
            try:
                operand = steps.send(result)
            except StopIteration as done:
                result = done.value
                pending.pop()
                if pending and effects == self._effects:
                    self._known[key] = result
                continue
            result = self._known.get(id(operand)) or self._leaf(operand)
            if result is None:
                pending.append((_STEPS[type(operand)](self, operand), id(operand), self._effects))
        return result  # type: ignore[no-any-return]

    def _leaf(self, expr: Expr) -> Value | None:
        if type(expr) is ir.Var:
            return self.frame.lookup(expr)
        if type(expr) is ir.IntImm or type(expr) is ir.FloatImm:
            return self.code.constant(expr.value, expr.dtype)
        if type(expr) is ir.StringImm:
            return Value(self.code, HANDLE, self.code.module.string(expr.value))
        return None

    def _cast(self, node: ir.Cast) -> Steps[Value]:
        return arithmetic.cast(node.dtype, (yield node.value))

    def _not(self, node: ir.Not) -> Steps[Value]:
        return ~(yield node.value)

    def _binary(self, node: ir.Binary) -> Steps[Value]:
        op = node.op
        if len(chain := _left_chain(node)) == _LONGEST_CHAIN:
            return self._chain_apart(chain[:-1], (yield chain[-1]))
        if op in ("and", "or") and node.dtype is BOOL and self._is_lazy(node.b):
            arms = (node.b, ir.FALSE) if op == "and" else (ir.TRUE, node.b)
            return (yield from self._branch(settled((yield node.a), node.a), *arms))
        return arithmetic.binary(op, (yield node.a), (yield node.b), constant_value(node.b))

    def _chain_apart(self, chain: Sequence[ir.Binary], start: Value) -> Value:
        """Outline part of a very long sum, since LLVM's compile time is quadratic in its length."""
        so_far = ir.Var("so_far", start.dtype)
        expr: Expr = so_far
        for link in reversed(chain):
            expr = ir.Binary(link.op, expr, link.b)
        piece = self.frame.outline("sum")
        inner, dtype = Expressions(piece), chain[0].dtype
        result = self.code.alloca(llvm_type(dtype), "result")
        pointer = piece.code.register(HANDLE, "result")
        with self.frame.scope():
            self.frame.define(so_far, start)
            piece.code.emit(f"store {inner.value(expr)}, {pointer}")
            self.frame.call_piece(piece, (pointer, result))
        if inner._effects:
            self._note_effect()
        return result.load(dtype)

    def _note_effect(self) -> None:
        self._effects += 1
        self._known.clear()

    def _select(self, node: ir.Select) -> Steps[Value]:
        condition = yield node.condition
        arms = node.true_value, node.false_value
        if condition.dtype is BOOL and any(map(self._is_lazy, arms)):
            return (yield from self._branch(settled(condition, node.condition), *arms))
        return condition.select((yield arms[0]), (yield arms[1]))

    def _branch(self, condition: Value, if_true: Expr, if_false: Expr) -> Steps[Value]:
        code = self.code
        blocks, done = (code.name("then"), code.name("else")), code.name("chosen")
        code.branch(condition, *blocks)
        incoming = []
        for block, arm in zip(blocks, (if_true, if_false), strict=True):
            code.start(block)
            known, effects = len(self._known), self._effects
            incoming.append(f"[{(yield arm).text}, %{code.block}]")
            # Values computed in one arm do not dominate the code after it.
            while len(self._known) > (known if effects == self._effects else 0):
                self._known.popitem()
            code.jump(done)
        code.start(done)
        if if_true.dtype is VOID:
            return Value(code, VOID, "")
        return code.value(if_true.dtype, f"phi {llvm_type(if_true.dtype)} {', '.join(incoming)}")

    def _is_lazy(self, expr: Expr) -> bool:
        """Whether evaluating `expr` speculatively could fault, fail or have an effect."""

        def combine(node: Expr, operands: Sequence[bool]) -> bool:
            is_call = type(node) is ir.Call and node.op not in _SPECULATED_CALLS
            answer = self._must_wait[id(node)] = is_call or type(node) is ir.Load or any(operands)
            return answer

        return fold_expr(expr, combine, lambda node: self._must_wait.get(id(node)))

    def _let(self, node: ir.Let) -> Steps[Value]:
        value = yield node.value
        outer, self._known, effects = self._known, {}, self._effects
        with self.frame.scope():
            self.frame.define(node.var, value)
            result = yield node.body
        self._known = outer if effects == self._effects else {}
        return result

    def _ramp(self, node: ir.Ramp) -> Steps[Value]:
        base = yield node.base
        stride = arithmetic.cast(base.dtype, (yield node.stride))
        if not base.dtype.is_float:
            return memory.ramp(base, stride, node.lanes)
        steps = self.code.constants(range(node.lanes), base.dtype)
        scaled = arithmetic.binary("*", steps, stride.broadcast(node.lanes))
        return arithmetic.binary("+", base.broadcast(node.lanes), scaled)

    def _broadcast(self, node: ir.Broadcast) -> Steps[Value]:
        return (yield node.value).broadcast(node.lanes)

    def _shuffle(self, node: ir.Shuffle) -> Steps[Value]:
        numbers = [part.value for part in node.vectors if type(part) is ir.IntImm]
        if len(numbers) == len(node.vectors) and 1 < len(numbers) <= len(node.indices):
            return self.code.constants([numbers[i] for i in node.indices], node.dtype.scalar)
        sources = []
        for vector in node.vectors:
            sources.append((yield vector).fenced())
        lanes = [(source, i) for source in sources for i in range(source.dtype.lanes)]
        if not all(0 <= index < len(lanes) for index in node.indices):
            raise BuildError(f"a shuffle of {len(lanes)} lanes cannot select lanes {node.indices}")
        types = {source.dtype for source in sources}
        if len(types) == 1 and min(types.pop().lanes, len(node.indices)) > 1:
            while len(sources) > 2:  # shufflevector takes two vectors of one width.
                pairs = itertools.zip_longest(sources[::2], sources[1::2], fillvalue=sources[-1])
                sources = [a.shuffle(range(2 * a.dtype.lanes), b) for a, b in pairs]
            return sources[0].shuffle(node.indices, *sources[1:])
        return self.code.vector([lanes[i][0].lane(lanes[i][1]) for i in node.indices])

    def _place(self, buffer: Buffer, indices: Sequence[Expr]) -> Steps[Place]:
        if len(indices) != 1 or buffer.strides or constant_value(buffer.elem_offset) != 0:
            raise BuildError(f'"{buffer.name}" must be flattened before code is generated')
        data, (index,) = self.frame.lookup(buffer.data), indices
        stride: Value | int = 1
        if isinstance(index, ir.Broadcast):
            start, stride = (yield index.value), 0
        elif isinstance(index, ir.Ramp) and index.dtype.bits >= 32:  # A narrower one may wrap.
            start, known = (yield index.base), constant_value(index.stride)
            stride = arithmetic.cast(INT64, (yield index.stride)) if known is None else known
        else:
            start = yield index
        start = arithmetic.cast(INT64.with_lanes(start.dtype.lanes), start)
        return Place(data, buffer.dtype, start, index.dtype.lanes, stride)

    def _load(self, node: ir.Load) -> Steps[Value]:
        place = yield from self._place(node.buffer, node.indices)
        return memory.load(place, None if node.predicate is None else (yield node.predicate))

    def _address(self, node: ir.Address) -> Steps[Value]:
        place = yield from self._place(node.buffer, node.indices)
        return memory.offset(place.data, place.element, place.start.lane(0))

    def _call(self, node: ir.Call) -> Steps[Value]:
        if node.op == "assume":
            return self.code.constant(1, BOOL)
        if node.op == "type_annotation":
            return Value(self.code, node.dtype, "zeroinitializer")
        args = []
        for arg in node.args:
            args.append((yield arg))
        if node.op == calls.CHECK_BOUNDS and node.dtype.lanes > 1:
            index, extent, _, *mask = args
            message = node.args[2]
            assert isinstance(message, ir.StringImm)
            return check_lanes(self.frame, message.value, index, extent, *mask)
        if node.op == calls.CHECK_BOUNDS:
            args[0] = settled(args[0], node.args[0])
        if node.op in calls.EFFECTFUL:
            self._note_effect()
        return emit_call(self.frame, node, args)


def settled(value: Value, expr: Expr) -> Value:
    """The value of `expr`, frozen if that is needed to branch on it safely.

    LLVM treats a branch on uninitialized memory as unreachable. Freezing prevents that, but also
    hides what LLVM knows about induction variables, so only data-dependent values are frozen.
    """
    is_data = (type(x) is ir.Load or (type(x) is ir.Var and x.is_data) for x in subexprs(expr))
    return value.frozen() if any(is_data) else value


def _left_chain(node: Expr) -> list[ir.Binary]:
    """The last operators of a + b + c + ..., outermost first."""
    chain: list[ir.Binary] = []
    while type(node) is ir.Binary and len(chain) < _LONGEST_CHAIN:
        chain.append(node)
        node = node.a
    return chain


def constant_value(expr: Expr) -> int | None:
    scalar = expr.value if isinstance(expr, ir.Broadcast) else expr
    return scalar.value if isinstance(scalar, ir.IntImm) else None


_STEPS: dict[type[Expr], Callable[[Expressions, Any], Steps[Value]]] = {
    ir.Cast: Expressions._cast,
    ir.Not: Expressions._not,
    ir.Binary: Expressions._binary,
    ir.Select: Expressions._select,
    ir.Let: Expressions._let,
    ir.Ramp: Expressions._ramp,
    ir.Broadcast: Expressions._broadcast,
    ir.Shuffle: Expressions._shuffle,
    ir.Load: Expressions._load,
    ir.Address: Expressions._address,
    ir.Call: Expressions._call,
}
