"""Turn a recipe into an unscheduled TensorIR function, from its operators' definitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tensorir import arith, te
from tensorir.arith import Facts, Poly
from tensorir.graph.backend.kernel_sizes import Basis, with_expected_sizes
from tensorir.graph.backend.recipes import Argument, Node, Recipe
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.lazy import Index, Lazy, Scope
from tensorir.graph.ir.operators import Cast, Elementwise, Fill, Formula, FuncCall, View
from tensorir.graph.ir.sizes import Shape, Size, Symbol
from tensorir.ir import IRModule, PrimFunc, Var
from tensorir.runtime.cpu.abi import implicit_sizes
from tensorir.te.values import Value as Scalar
from tensorir.te.values import Variable

_LARGEST_EXPRESSION = 400  # roughly, in operators, counted as a tree
_SILENT = ("view", "argument", "fill", "formula", "cast", "copy")  # left out of a kernel's name


class Function(NamedTuple):
    """A kernel, and how to call it: its buffers, then `sizes` for its scalar parameters and for its
    implicit sizes."""

    func: PrimFunc
    nodes: tuple[int, ...]  # the argument behind each buffer but the last, which is the result
    sizes: tuple[Size, ...]

    @property
    def size_variables(self) -> list[Var]:
        return _size_variables(self.func)

    def named(self, name: str) -> Function:
        attrs = {**self.func.attrs, "global_symbol": name}
        return self._replace(
            func=IRModule({name: replace(self.func, attrs=attrs, private=False)})[name]
        )


def _size_variables(func: PrimFunc) -> list[Var]:
    return [*(x for x in func.params if isinstance(x, Var)), *implicit_sizes(func)]


def program_function(op: FuncCall) -> Function:
    known = dict(op.sizes)
    return Function(
        with_expected_sizes(op.func), (), tuple(known[var] for var in implicit_sizes(op.func))
    )


def recipe_function(recipe: Recipe) -> Function:
    """The kernel's variables need not be the graph's symbols. They are chosen to be whole axes."""
    writer = _Writer(recipe, Basis())
    result = writer.result()
    shapes = [*(shape for _, shape in writer.parameters), recipe[-1].shape]
    if (basis := Basis(writer.scope.formulas, shapes)).symbols:
        writer = _Writer(recipe, basis)
        result = writer.result()
    tensors = [*writer.parameters.values(), result]
    bare = {size for tensor in tensors for size in tensor._buffer.shape}
    scalars = [x for x in writer.variables.values() if x.as_expr() not in bare]
    func = with_expected_sizes(te.create_prim_func([*tensors, *scalars]))
    values = {x.as_expr(): basis.size_of(symbol) for symbol, x in writer.variables.items()}
    passed = _size_variables(func)
    names = dict.fromkeys(
        x.op.name for x in sorted(recipe, key=_prominence) if x.op.name not in _SILENT
    )
    nodes = tuple(node for node, _ in writer.parameters)
    return Function(func, nodes, tuple(values[x] for x in passed)).named(
        "_".join([*names][:3]) or "copy"
    )


def _prominence(node: Node) -> int:
    if node.op.name == "attend" or node.op.kind in ("anchor", "reduction"):
        return -(node.op.name == "attend")
    return 2 if node.op.name in ("add", "subtract", "multiply", "less") else 1


class _RecordingScope(Scope):
    formulas: list[Poly]

    def scalar(self, formula: Size | Poly, at: Sequence[Index] = ()) -> Scalar:
        self.formulas.append(formula if isinstance(formula, Poly) else sizes.as_poly(formula))
        return super().scalar(formula, at)


class _Writer:
    def __init__(self, recipe: Recipe, basis: Basis) -> None:
        self.recipe, self.basis = recipe, basis
        self.variables: dict[Symbol, Variable] = {}
        self.parameters: dict[tuple[int, Shape], te.Tensor] = {}
        self.scope = _RecordingScope(self._variable)
        self.scope.formulas = []

    def _variable(self, symbol: Symbol) -> Poly:
        stated = self.basis.stated(arith.variable(symbol))
        for new in (x for x in sizes.symbols_in(stated) if x not in self.variables):
            self.variables[new] = te.var(f"n{len(self.variables) or ''}")
        own: dict[Var, Poly] = {x: arith.variable(var._var) for x, var in self.variables.items()}
        return arith.substitute(stated, own, Facts())

    def result(self) -> te.Tensor:
        scope, values, lengths = self.scope, list[Lazy](), list[int]()
        repeated = _repeated(self.recipe)
        for position, (op, operands, order, _) in enumerate(self.recipe):
            scope.order = order
            if isinstance(op, Argument):
                value = self._argument(position, op)
            elif isinstance(op, View) and isinstance(self.recipe[operands[0]].op, Argument):
                value = self._viewed(operands[0], op)
            else:
                value = op.define(scope, *(values[n] for n in operands))
            length = 1 + sum(lengths[n] for n in operands) * (op.kind in ("map", "view"))
            if isinstance(op, View):  # Each division copies the index expressions of its readers.
                at = views.source_indices(op.offset, op.shape, self.recipe[operands[0]].shape)
                length *= 1 + sum(map(views.divisions, at))
            if position == len(self.recipe) - 1:
                value = scope.store("result", value, order)
            elif op.kind != "view" and (position in repeated or length > _LARGEST_EXPRESSION):
                value, length = scope.store(op.name, value, order), 1
            values.append(value)
            lengths.append(length)
        assert values[-1].tensor
        return values[-1].tensor()

    def _parameter(self, position: int, shape: Shape) -> te.Tensor:
        """An argument has one parameter for each shape in which the kernel sees it."""
        if (position, shape) not in self.parameters:
            op, name = self.recipe[position].op, f"X{len(self.parameters)}"
            assert isinstance(op, Argument)
            dims = [*map(self.scope.scalar, shape)]
            self.parameters[position, shape] = te.placeholder(dims, op.dtype, name)
        return self.parameters[position, shape]

    def _argument(self, position: int, op: Argument) -> Lazy:
        order = self.recipe[position].order
        kept = [axis for axis in order if op.shape[axis] != 1]

        def tensor() -> te.Tensor:
            return self._parameter(position, tuple(op.shape[axis] for axis in kept))

        def element(at: Sequence[Index]) -> Scalar:
            return self.scope.load(tensor(), [at[axis] for axis in kept])

        return Lazy(op.shape, op.dtype, element, tensor, order)

    def _viewed(self, position: int, view: View) -> Lazy:
        op, _, order, _ = self.recipe[position]
        assert isinstance(op, Argument)

        def element(at: Sequence[Index]) -> Scalar:
            offset = views.offset_in_memory(view.offset, view.shape, op.shape, order)
            shape, indices = views.as_access(offset, view.shape, tuple(op.shape[n] for n in order))
            tensor = self._parameter(position, shape)
            return self.scope.load(tensor, [self.scope.scalar(index, at) for index in indices])

        return Lazy(view.shape, op.dtype, element)


def _repeated(recipe: Recipe) -> set[int]:
    """The nodes that would be computed more than once for an element if they were inlined. Each
    becomes a stage, which the planner inlines after all if that is cheaper."""

    @cache
    def is_trivial(position: int) -> bool:
        op, operands, *_ = recipe[position]
        if isinstance(op, Argument | Fill | Formula):
            return True
        is_on_indices = isinstance(op, Elementwise) and not any(map(reads_memory, operands))
        return is_on_indices or (isinstance(op, View | Cast) and is_trivial(operands[0]))

    @cache
    def reads_memory(position: int) -> bool:
        op, operands, *_ = recipe[position]
        return isinstance(op, Argument) or any(map(reads_memory, operands))

    # A place is a stage, and the operators that change the indices on the way from it.
    places: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    broadcast, found, last = set[int](), set[int](), len(recipe) - 1
    for position in range(last, -1, -1):
        op, operands, *_ = recipe[position]
        is_repeated = len(places[position]) > 1 or position in broadcast
        if is_repeated and op.kind != "view" and not is_trivial(position):
            found.add(position)
        is_stage = position == last or position in found or op.kind not in ("map", "view")
        own = {(position,)} if is_stage else places[position]
        for operand in operands:
            is_plain = isinstance(op, Elementwise | Cast)
            places[operand] |= own if is_plain else {(*place, position) for place in own}
            if isinstance(op, View) and sizes.estimate(*op.shape) > sizes.estimate(
                *recipe[operand].shape
            ):
                broadcast.add(operand)
    return found
