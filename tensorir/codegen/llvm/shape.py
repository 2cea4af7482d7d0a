"""Measure the size of statements and the jumps out of them, to decide which to outline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorir import ir
from tensorir.ir import Body, Stmt

# LLVM's compile time is superlinear in function size, so a long body is outlined in pieces.
_LOOP_WEIGHT = 20
_LONGEST_WHOLE = 1024
_PIECE = 256


@dataclass(frozen=True)
class Shape:
    weight: int
    jumps: frozenset[str]  # the kinds of Jump that leave the statement


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Stmt, Shape] = {}

    def of_body(self, body: Body) -> Shape:
        shapes = [self._known.get(stmt) or self._measure(stmt) for stmt in body]
        jumps = frozenset(kind for shape in shapes for kind in shape.jumps)
        return Shape(sum(shape.weight for shape in shapes), jumps)

    def _measure(self, stmt: Stmt) -> Shape:
        shape = self.of_body(tuple(inner for body in stmt.bodies for inner in body))
        if isinstance(stmt, ir.Jump):
            shape = Shape(1, frozenset({stmt.kind}))
        elif isinstance(stmt, ir.For | ir.While):
            shape = Shape(shape.weight + _LOOP_WEIGHT, shape.jumps & {"return"})
        else:
            shape = Shape(shape.weight + 1, shape.jumps)
        self._known[stmt] = shape
        return shape

    def pieces(self, body: Body) -> Iterator[tuple[Body, bool]]:
        """Split a body into runs of statements, each paired with whether to outline it."""
        if len(body) == 1 or self.of_body(body).weight <= _LONGEST_WHOLE:
            yield body, False
            return
        run: list[Stmt] = []
        weight = 0
        for stmt in body:
            shape = self._known[stmt]
            if isinstance(stmt, ir.DeclBuffer):  # It emits no code.
                continue
            stays = isinstance(stmt, ir.Bind | ir.Allocate) or bool(shape.jumps)
            if run and (stays or weight + shape.weight > _PIECE):
                yield tuple(run), weight >= _LOOP_WEIGHT
                run, weight = [], 0
            if stays:
                yield (stmt,), False
            else:
                run.append(stmt)
                weight += shape.weight
        yield tuple(run), weight >= _LOOP_WEIGHT
