"""Run an FX graph of ATen operators on values. Each operator is the user's, or has a lowering, or
is decomposed into others."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.refusals import Refusals
from tensorir.graph.frontends.torch import (
    complex_numbers,
    decompositions,
    lowerings,
    schemas,
    tensors,
)
from tensorir.graph.frontends.torch.aliasing import Tensor
from tensorir.graph.frontends.torch.decompositions import Decomposed, TensorType
from tensorir.graph.frontends.torch.lowerings.table import Call
from tensorir.graph.frontends.torch.symbolic import (
    SYMBOLIC,
    DataDependentError,
    Symbols,
    bounds_of,
    size_in,
)
from tensorir.graph.ir import sizes
from tensorir.graph.ir.evaluation import as_array
from tensorir.graph.ir.operators import Input
from tensorir.graph.ir.sizes import Dim, Symbol
from tensorir.graph.ir.values import Condition, Fixed, Graph, Value, located, type_text
from tensorir.ir import BOOL, IRModule, PrimFunc

_MAX_NESTING = 12  # of decompositions; some of PyTorch's are defined in terms of each other
_ASSERTIONS = "aten::_assert_scalar", "aten::_assert_async", "aten::_functional_assert_async"


_UNKNOWN_OPERAND = "it reads a result that is not supported"


class _Unknown:
    """A result that has no value. It is an error only if something needs it."""


@dataclass
class Conversion:
    """What the graphs of one model share, and what they yield besides their results."""

    operators: Mapping[str, Any] = field(default_factory=dict)
    bounds: Mapping[Any, Any] = field(default_factory=dict)  # of symbols that are read from inputs
    items_are_sizes: bool = False  # even those that tracing allowed to be negative
    constants: tensors.Constants = field(default_factory=tensors.Constants)
    traces: dict[Any, Decomposed] = field(default_factory=dict)
    conditions: set[Condition] = field(default_factory=set)
    counts: dict[Symbol, Value] = field(default_factory=dict)
    assertions: list[tuple[Value, str]] = field(default_factory=list)
    refused: dict[Node, str] = field(default_factory=dict)  # with the reason, if there is one

    def require_supported(self) -> None:
        refusals = Refusals()
        for node, reason in self.refused.items():
            refusals.add(name_of(node), place_of(node), reason)
        if refusals:
            raise refusals.error()

    def graph(
        self,
        inputs: Iterable[Value | Fixed],
        outputs: Iterable[tuple[str, Value]],
        updates: Iterable[tuple[Value, Value]],
    ) -> Graph:
        written = *updates, *lowerings.assertion_updates(self.assertions)
        conditions = frozenset(self.conditions)
        return Graph(tuple(inputs), tuple(outputs), written, self.counts, conditions)


class Interpreter:
    def __init__(self, conversion: Conversion, symbols: Symbols, nesting: int = 0) -> None:
        """`nesting` counts the decompositions that the graph is inside of."""
        self._conversion, self._symbols, self._nesting = conversion, symbols, nesting

    def run(self, module: Any, inputs: Sequence[Any]) -> Any:
        graph = module.graph
        known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.run_nodes(_live_nodes(graph), known)
        for node in graph.output_node().all_input_nodes:
            if is_unknown(known[node]) and not self._nesting and not self._conversion.refused:
                self._conversion.refused[node] = "this result is not supported"
        return map_arg(graph.output_node().args[0], known.__getitem__)

    def run_nodes(self, nodes: Sequence[Node], known: dict[Node, Any]) -> None:
        """Add the nodes' results to `known`. Conversion goes on past a node that is refused."""
        for node in nodes:
            if self._nesting:
                known[node] = self._nested(node, known)
                continue
            try:
                with located(place_of(node)):
                    known[node] = self._result(node, known)
            except ModelError as error:
                follows = any(is_unknown(known.get(x)) for x in node.all_input_nodes)
                if not follows or not self._conversion.refused:
                    self._conversion.refused[node] = error.cause
                elif not self._is_known(node.target):
                    self._conversion.refused[node] = ""
                known[node] = self.stand_in(node)

    def _nested(self, node: Node, known: dict[Node, Any]) -> Any:
        try:
            return self._result(node, known)
        except ModelError as error:
            raise (error if error.cause else ModelError(f"it needs {name_of(node)}")) from None

    def stand_in(self, node: Node) -> Any:
        """A result for a node that is not converted."""
        return map_aggregate(node.meta.get("val"), self._stand_in)

    def _stand_in(self, traced: Any) -> Any:
        try:
            if isinstance(traced, torch.Tensor):
                self._symbols.declare_missing(traced)
                shape = self._symbols.shape(traced)
                return Tensor(ops.placeholder("refused", shape, tensors.as_dtype(traced.dtype)))
            return self._symbols.number(traced) if isinstance(traced, SYMBOLIC) else traced
        except ModelError:
            return _Unknown()

    def _is_known(self, op: Any) -> bool:
        if not isinstance(op, torch._ops.OpOverload) or op._schema.name in _ASSERTIONS:
            return True
        op = schemas.functional(op) or op
        is_defined = self._users(op) or lowerings.find(op) or decompositions.decomposition(op)
        return bool(is_defined) or schemas.reads_a_number(op)

    def _result(self, node: Node, known: dict[Node, Any]) -> Any:
        op, traced = node.target, node.meta.get("val")
        if node.op == "get_attr":
            found = operator.attrgetter(op)(node.graph.owning_module)
            is_tensor = isinstance(found, torch.Tensor)
            return Tensor(self._conversion.constants.of(found)) if is_tensor else found
        if schemas.reads_a_number(op):
            return self._item(known[node.args[0]], traced)
        if isinstance(traced, SYMBOLIC):
            try:
                return self._symbols.number(traced)
            except DataDependentError:
                if op is not operator.getitem:  # such as an offset, which only an assertion reads
                    return _Unknown()
        if isinstance(traced, int | float) and not isinstance(op, torch._ops.HigherOrderOperator):
            return traced
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        if op is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], list | tuple) else _Unknown()
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._higher_order(op.name(), args)
        if not isinstance(op, torch._ops.OpOverload):
            raise ModelError("")
        if is_unknown([args, kwargs]):
            if op._schema.name == "aten::_assert_scalar":
                return None
            raise ModelError(_UNKNOWN_OPERAND)
        if op._schema.name in _ASSERTIONS:
            return self._assert(node, args)
        return self._operator(node, schemas.arguments(op, args, kwargs))

    # Operators on tensors

    def _operator(self, node: Node, given: dict[str, Any]) -> Any:
        op, traced = node.target, node.meta.get("val")
        for x in pytree.tree_leaves(traced):
            if isinstance(x, torch.Tensor):
                tensors.require_plain(x)
        if _is_complex(node):
            return self._complex(node, given)
        if not (pure := schemas.functional(op)) or (self._users(op) and not self._users(pure)):
            return self._pure(op, node, given)
        written = [given[name] for name in schemas.written(op)]
        names = [x.name for x in pure._schema.arguments]
        inputs = [x for name, x in given.items() if name not in schemas.outputs(op)]
        results = self._pure(pure, node, dict(zip(names, inputs, strict=False)))
        if torch.Tag.inplace_view in op.tags:  # Later nodes refer to this one, not to its operand.
            return results
        targets = pytree.tree_leaves(written)
        for target, result in zip(targets, pytree.tree_leaves(results), strict=True):
            old, new = target.read(), result.read()
            if old.rank != new.rank or old.size == 0 != new.size:
                raise ModelError("it resizes its output")
            target.write(ops.with_shape(ops.cast(new, old.dtype), old.shape))
        return written[0] if len(written) == 1 else written

    def _complex(self, node: Node, given: dict[str, Any]) -> Any:
        call = Call(self._symbols, self._conversion.conditions, node)
        result = complex_numbers.applied(node.target, call, map_aggregate(given, _read))
        result = self._checked(result, node.meta["val"]) if isinstance(result, Value) else result
        for x in (next(iter(given.values())), result) if node.target.is_view else ():
            if isinstance(x, Tensor):
                x.base.has_complex_view = True
        return result

    def _pure(self, op: Any, node: Node, given: dict[str, Any]) -> Any:
        traced = node.meta.get("val")
        if custom := self._users(op):
            if op._schema.is_mutable:
                raise ModelError("an operator that you add cannot write its arguments")
            return self._checked(self._custom(custom, op, given), traced, converts=False)
        if lowering := lowerings.find(op):
            call = Call(self._symbols, self._conversion.conditions, node)

            def lowered(given: dict[str, Any]) -> Any:
                return lowering(call, *schemas.split(op, map_aggregate(given, _read)))

            if (result := lowered(given)) is not NotImplemented:
                checked = self._checked(result, traced)
                if not schemas.returns_a_view(op, node):
                    return checked
                return self._views(checked, given, lowered)
        if torch.Tag.dynamic_output_shape in op.tags:
            map_aggregate(traced, self._symbols.shape)  # It raises if a size depends on data.
        if schemas.is_random(op):
            raise ModelError("it draws random numbers")
        return self._checked(self._decomposed(op, given), traced)

    def _views(self, results: Any, given: dict[str, Any], lowered: Callable[..., Any]) -> Any:
        name, parent = next(iter(given.items()))
        others = map_aggregate(given, _read)

        def view(position: int | None, shape: Any, x: Value) -> Value:
            found = lowered({**others, name: x})
            return ops.with_shape(found if position is None else found[position], shape)

        def aliased(x: Tensor, position: int | None = None) -> Tensor:
            return Tensor(x.read(), parent, functools.partial(view, position, x.read().shape))

        if isinstance(results, Tensor):
            return aliased(results)
        return [aliased(x, position) for position, x in enumerate(results)]

    def _checked(self, result: Any, traced: Any, converts: bool = True) -> Any:
        """The result with the type and the sizes that PyTorch gave it."""
        if isinstance(traced, list | tuple):
            if not isinstance(result, list | tuple) or len(result) != len(traced):
                raise ModelError(f"it must give {len(traced)} results")
            return [self._checked(*pair, converts) for pair in zip(result, traced, strict=True)]
        if not isinstance(traced, torch.Tensor):
            return Tensor(result) if isinstance(result, Value) else result
        if is_unknown(result) or (result is None and converts):
            return _Unknown()
        if not isinstance(value := _read(result), Value):
            raise ModelError(f"it must give a tensor, not {type(value).__name__}")
        self._conversion.conditions.update(self._symbols.match(traced, value.shape))
        shape, dtype = self._symbols.shape(traced), tensors.as_dtype(traced.dtype)
        if (value.shape, value.dtype) == (shape, dtype):
            return result if isinstance(result, Tensor) else Tensor(value)
        try:
            if value.rank == len(shape) and (converts or value.dtype is dtype):
                if not isinstance(result, Tensor) or value.dtype is not dtype:
                    return Tensor(ops.with_shape(ops.cast(value, dtype), shape))
                view = functools.partial(ops.with_shape, shape=shape)
                return Tensor(view(value), result, view)
        except ModelError:
            pass
        got, wanted = type_text(value.dtype, value.shape), type_text(dtype, shape)
        raise ModelError(f"it gives {got}, where PyTorch has {wanted}")

    def _users(self, op: Any) -> Any:
        operators = self._conversion.operators
        return operators.get(op.name()) or operators.get(op._schema.name)

    def _custom(self, custom: Any, op: Any, given: dict[str, Any]) -> Any:
        read = map_aggregate(given, _read)
        if isinstance(custom, PrimFunc | IRModule):
            operands = [x for x in pytree.tree_leaves([*read.values()]) if isinstance(x, Value)]
            results = ops.call(custom, operands)
            returns = [str(x.type) for x in op._schema.returns]
            return results[0] if returns == ["Tensor"] and len(results) == 1 else results
        args, kwargs = schemas.split(op, read)
        return custom(*args, **kwargs)

    def _decomposed(self, op: Any, given: dict[str, Any]) -> Any:
        function = decompositions.decomposition(op)
        if function is None or self._nesting == _MAX_NESTING:
            raise ModelError("not supported with these arguments" if lowerings.find(op) else "")
        args, kwargs = schemas.split(op, given)
        kwargs = {name: x for name, x in kwargs.items() if not schemas.is_enum_default(name, x)}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if any(isinstance(x, Value) for x in leaves):
            raise ModelError("a number among its arguments is not known until the model runs")
        types = [
            TensorType(x.read().shape, x.read().dtype) if isinstance(x, Tensor) else x
            for x in leaves
        ]
        key = (
            op,
            str(structure),
            tuple(x if type(x) in (TensorType, Dim) else repr(x) for x in types),
        )
        traces = self._conversion.traces
        if key not in traces:
            traces[key] = decompositions.traced(function, types, structure, self._symbols.examples)
        module, symbols, conditions = traces[key]
        self._conversion.conditions.update(conditions)
        inner = Interpreter(self._conversion, symbols.copy(), self._nesting + 1)
        results = inner.run(module, [x for x in leaves if isinstance(x, Tensor | Dim)])
        return results if op.is_view or op._can_decompose() else map_aggregate(results, _read)

    # Numbers, assertions and control flow

    def _item(self, tensor: Any, traced: Any) -> Any:
        if not isinstance(traced, SYMBOLIC):
            return traced
        if not isinstance(tensor, Tensor):
            raise DataDependentError
        value, symbols, expr = tensor.read(), self._symbols, traced.node.expr
        scalar, is_integer = ops.reshape(value, ()), isinstance(traced, torch.SymInt)
        name = (
            op.label
            if isinstance(op := value.source.op, Input) and value.source.size == 1
            else None
        )
        for symbol in expr.free_symbols:
            if symbols.is_bound(symbol) and not self._nesting:
                continue
            low, high = bounds_of(self._conversion.bounds, symbol)
            if is_integer and (known := size_in(scalar)) is not None:
                symbols.bind(symbol, known)
            elif is_integer and name and (low >= 0 or self._conversion.items_are_sizes):
                size = symbols.declare(symbol, name, low, high, None)
                self._conversion.counts[sizes.symbols_in(size.poly)[0]] = value.source
            else:
                wide = "float64" if isinstance(traced, torch.SymFloat) else "int64"
                symbols.data[symbol] = ops.cast(scalar, wide)
        return symbols.number(traced)

    def _assert(self, node: Node, args: Sequence[Any]) -> None:
        holds, traced = _read(args[0]), node.args[0]
        if isinstance(traced, Node) and isinstance(traced.meta.get("val"), torch.SymBool):
            try:
                expr = traced.meta["val"].node.expr
                return self._conversion.conditions.update(self._symbols.conditions(expr))
            except ModelError:
                pass
        holds = ops.cast(holds, BOOL) if isinstance(holds, Value) else ops.full((), holds, BOOL)
        if not holds.scalar:
            message = args[1] if len(args) > 1 else "an assertion of the model failed"
            self._conversion.assertions.append((ops.reshape(holds, ()), message))
        return None

    def _higher_order(self, name: str, args: Sequence[Any]) -> Any:
        if name == "wrap_with_set_grad_enabled":
            return self.run(args[1], args[2:])
        if name == "wrap_with_autocast":
            return self.run(args[4], args[5:])
        if name == "cond":
            return self._cond(*args)
        raise ModelError("")

    def _cond(self, predicate: Any, first: Any, second: Any, operands: Sequence[Any]) -> Any:
        test = _read(predicate)
        if isinstance(test, Value) and test.is_constant:
            test = as_array(test).item()
        if not isinstance(test, Value):
            return self.run(first if test else second, operands)
        conversion = self._conversion
        before = len(conversion.conditions), len(conversion.assertions)
        branches = [[*map(_read, self.run(x, operands))] for x in (first, second)]
        if is_unknown(branches):
            raise DataDependentError
        inputs = [x for x in map(_read, [test, *operands]) if isinstance(x, Value)]
        has_checks = before != (len(conversion.conditions), len(conversion.assertions))
        if has_checks or not lowerings.cannot_fail([*branches[0], *branches[1]], inputs):
            raise ModelError("both branches would run, and one has a check that might fail")
        if [x.shape for x in branches[0]] != [x.shape for x in branches[1]]:
            raise ModelError("its branches give different shapes")
        test = ops.reshape(ops.cast(test, BOOL), ())
        return [Tensor(ops.where(test, a, b)) for a, b in zip(*branches, strict=True)]


def _read(x: Any) -> Any:
    return x.read() if isinstance(x, Tensor) else x


def is_unknown(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(is_unknown, x.values() if isinstance(x, dict) else x))
    return isinstance(x, _Unknown)


def _is_complex(node: Node) -> bool:
    traced = (x.meta.get("val") for x in (node, *node.all_input_nodes))
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in traced)


def _live_nodes(graph: Any) -> list[Node]:
    live = set[Node]()
    for node in reversed(graph.nodes):
        if node in live or node.op == "output" or schemas.has_effects(node.target):
            live.update((node, *node.all_input_nodes))
    return [x for x in graph.nodes if x in live and x.op not in ("placeholder", "output")]


def name_of(node: Node) -> str:
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        return str(op._schema.name)
    return str(getattr(op, "__name__", op))


def place_of(node: Node) -> str:
    """The path of the innermost module that the node is in, or else the node's name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)
