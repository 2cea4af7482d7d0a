"""Generate the loops of an affine schedule, with isl's AST generator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import islpy as isl

from tensorir import arith
from tensorir.analysis.affine_nests import NotAffine, Statement, identifier
from tensorir.analysis.polyhedra.model import Kinds, Model
from tensorir.analysis.polyhedra.notation import context
from tensorir.analysis.polyhedra.schedules import Part
from tensorir.analysis.races import INDEPENDENT
from tensorir.arith import Facts, Poly, variable
from tensorir.arith.guards import compare
from tensorir.arith.magnitudes import fits_64_bits
from tensorir.ir import INT32, INT64, Block, Body, Expr, For, If, Operator, Stmt, Var, build

Place = Callable[[Statement, Mapping[Var, Poly]], Block]

# islpy's stubs leave out some members of these, and say that `get_type` returns an int.
_Node: Any = isl.ast_node_type
_Expr: Any = isl.ast_expr_type
_Op: Any = isl.ast_expr_op_type
_COMPARISONS: dict[object, Operator] = {
    _Op.eq: "==", _Op.le: "<=", _Op.lt: "<", _Op.ge: ">=", _Op.gt: ">"
}  # fmt: skip
_ARITHMETIC: dict[object, Callable[[Poly, Poly, Facts], Poly]] = {
    _Op.add: lambda a, b, _: a + b,
    _Op.sub: lambda a, b, _: a - b,
    _Op.mul: lambda a, b, _: a * b,
    _Op.min: arith.minimum,
    _Op.max: arith.maximum,
    **dict.fromkeys((_Op.div, _Op.fdiv_q, _Op.pdiv_q), arith.floordiv),
    **dict.fromkeys((_Op.pdiv_r, _Op.zdiv_r), arith.floormod),  # The second is compared with 0.
}


def generate_loops(
    model: Model, parts: Sequence[Part], parallel: Container[str], place: Place
) -> Body:
    """`place` makes a statement's block, given the value of each of its loop variables. The loops
    that are named in `parallel` are proved free of races, so the build need not check them."""
    if not parts:
        return ()
    times = isl.UnionMap("{ }", context=context())
    for position, part in enumerate(parts):
        times = times.union(part.times.set_tuple_name(Kinds.in_, f"_{position}"))
    rank = parts[0].times.dim(Kinds.out)
    space = ", ".join(f"t{n}" for n in range(rank))
    counters = isl.IdList.alloc(context(), 0)
    for depth in range(rank + max(len(part.statement.loops) for part in parts)):
        counters = counters.add(isl.Id(f"_{depth}", context=context()))
    builder = isl.AstBuild.from_context(model.context).set_iterators(counters)
    # One loop for each dimension, with conditions inside, keeps the code small.
    builder = builder.set_options(isl.UnionMap(f"{{ [{space}] -> atomic[x] }}", context=context()))
    tree = builder.node_from_schedule_map(times)
    return _Reader(model, parts, parallel, place).body(tree)


class _Reader:
    def __init__(
        self, model: Model, parts: Sequence[Part], parallel: Container[str], place: Place
    ) -> None:
        self.parts, self.parallel, self.place = parts, parallel, place
        self.values = dict(model.notation.values)
        known = [*(x.variables for x in self.values.values()), *(x.loops for x in model.statements)]
        self.dtype = INT64 if any(var.dtype.bits > 32 for x in known for var in x) else INT32
        self.open: list[str] = []
        self.facts = model.outside.facts

    def body(self, node: isl.AstNode) -> Body:
        kind = node.get_type()
        if kind == _Node.block:
            return tuple(stmt for child in _children(node) for stmt in self.body(child))
        if kind == _Node.for_:
            return (self.loop(node),)
        if kind == _Node.if_:
            condition = self.condition(node.if_get_cond())
            yes, *no = map(self.body, _children(node))
            if not no and len(yes) == 1 and isinstance(block := yes[0], Block):
                return (replace(block, predicate=build.all_of([condition, block.predicate])),)
            return (If(condition, yes, *no),)
        statement = next(self.parts_in(node)).statement
        values = map(self.poly, _operands(node.user_get_expr())[1:])
        return (self.place(statement, dict(zip(statement.loops, values, strict=True))),)

    def parts_in(self, node: isl.AstNode) -> Iterator[Part]:
        if node.get_type() == _Node.user:
            yield self.parts[int(node.user_get_expr().get_op_arg(0).get_id().get_name()[1:])]
        else:
            yield from (part for child in _children(node) for part in self.parts_in(child))

    def loop(self, node: isl.AstNode) -> Stmt:
        counter = node.for_get_iterator().get_id().get_name()
        depth = int(counter[1:])
        names = ["".join(part.names[depth : depth + 1]) for part in self.parts_in(node)]
        name = names[0] or f"c{depth}"
        var = Var(identifier(name, self.open), self.dtype)
        low = high = self.poly(node.for_get_init())
        step = Poly.of(1)
        if not node.for_is_degenerate():
            test, step = node.for_get_cond(), self.poly(node.for_get_inc())
            if test.get_op_type() not in (_Op.le, _Op.lt):
                raise NotAffine("a loop of the schedule has no single upper bound")
            high = self.poly(test.get_op_arg(1)) - int(test.get_op_type() == _Op.lt)
        extent = arith.floordiv(high - low, step, Facts()) + 1
        self.values[counter] = variable(var) if step == 1 else low + variable(var) * step
        start, outside = low if step == 1 else Poly.of(0), self.facts
        self.facts = outside.with_range(var, start, self.fitting(start + extent) - 1)
        self.open.append(var.name)
        body = self.body(node.for_get_body())
        self.open.pop()
        self.facts = outside
        bounds = (arith.to_expr(self.fitting(x), self.dtype) for x in (start, extent))
        loop = For(var, next(bounds), next(bounds), body)
        if name in self.parallel and set(names) == {name}:
            return replace(loop, kind="parallel", annotations={INDEPENDENT: True})
        return loop

    def fitting(self, poly: Poly) -> Poly:
        has_type = self.dtype is INT64 or arith.natural_type(poly) is INT32
        if not (has_type and fits_64_bits(poly, self.facts)):
            raise NotAffine("the schedule's numbers are so large that its loops could overflow")
        return poly

    def poly(self, expr: isl.AstExpr) -> Poly:
        return self.fitting(self._poly(expr))

    def _poly(self, expr: isl.AstExpr) -> Poly:
        if expr.get_type() == _Expr.int:
            return Poly.of(expr.get_val().to_python())
        if expr.get_type() == _Expr.id:
            return self.values[expr.get_id().get_name()]
        op = expr.get_op_type()
        if op == _Op.minus:
            return -self._poly(expr.get_op_arg(0))
        if op not in _ARITHMETIC:
            raise NotAffine("a loop of the schedule needs a conditional bound")
        operands = map(self._poly, _operands(expr))
        return functools.reduce(lambda a, b: _ARITHMETIC[op](a, b, Facts()), operands)

    def condition(self, expr: isl.AstExpr) -> Expr:
        if expr.get_type() == _Expr.int:
            return compare("!=", self.poly(expr), Poly.of(0))
        op = expr.get_op_type()
        if op in _COMPARISONS:
            return compare(_COMPARISONS[op], *map(self.poly, _operands(expr)))
        join = build.all_of if op in (_Op.and_, _Op.and_then) else build.any_of
        return join(map(self.condition, _operands(expr)))


def _children(node: isl.AstNode) -> Iterator[isl.AstNode]:
    kind = node.get_type()
    if kind == _Node.for_:
        yield node.for_get_body()
    elif kind == _Node.if_:
        yield node.if_get_then_node()
        if node.if_has_else_node():
            yield node.if_get_else_node()
    else:
        children = node.block_get_children()
        yield from map(children.get_at, range(children.n_ast_node()))


def _operands(expr: isl.AstExpr) -> list[isl.AstExpr]:
    return [expr.get_op_arg(n) for n in range(expr.get_op_n_arg())]
