"""Split a functional graph into parts that are compiled, and operators that PyTorch runs.

Views and arithmetic on sizes cost nothing, so they are repeated wherever they are used. A view that
leaves a part is thus taken by PyTorch, and has the strides and aliases that it has in eager mode.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from tensorir.graph.frontends.torch import schemas, tensors
from tensorir.graph.frontends.torch.interpreter import Conversion, Interpreter, is_unknown, name_of
from tensorir.graph.frontends.torch.parts import Part
from tensorir.graph.frontends.torch.symbolic import SYMBOLIC, DataDependentError, Symbols

_COPY = torch.ops.aten.copy_.default


def partitioned(
    module: Any, weights: Iterable[int], options: Mapping[str, Any]
) -> tuple[Any, dict[str, str]]:
    """An equivalent module that calls parts, and the operators that it leaves to PyTorch, each
    with the reason. `weights` has the positions of the inputs that are parameters or buffers."""
    graph, options = module.graph, dict(options)
    inputs = graph.find_nodes(op="placeholder")
    conversion = Conversion(options.pop("operators", None) or {})
    symbols, sources = _declared_symbols(inputs)
    unsupported = _unsupported(graph, conversion, symbols)
    left = set(unsupported)
    while strided := _strided_results(runs := _runs(graph, left), left):
        left |= strided
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=_COPY)}
    constants = {inputs[position] for position in weights} - written

    def part(subgraph: Any, operands: Sequence[Node]) -> Part:
        positions = [n for n, x in enumerate(operands) if x in constants]
        return Part(subgraph, positions, conversion, symbols, options)

    result = _with_parts(module, runs, left, sources, part)
    named = {name_of(node): why for node, why in unsupported.items() if why is not None}
    return result, named


def _declared_symbols(inputs: Sequence[Node]) -> tuple[Symbols, list[Node]]:
    """The symbols, and the inputs that give their values."""
    symbols, sources = Symbols(), []
    for node in inputs:
        traced = node.meta.get("val")
        if not isinstance(traced, torch.SymInt) or traced.node.hint is None:
            continue
        if (expr := traced.node.expr).is_Symbol and not symbols.is_bound(expr):
            bounds = traced.node.shape_env.var_to_range[expr]
            symbols.declare(expr, str(expr), bounds.lower, bounds.upper, traced.node.hint)
            sources.append(node)
    return symbols, sources


def _unsupported(graph: Any, conversion: Conversion, symbols: Symbols) -> dict[Node, str | None]:
    """Try to convert every node. The reason is None for a node that is not worth a warning."""
    interpreter, found = Interpreter(conversion, symbols.copy()), dict[Node, str | None]()
    known = {x: interpreter.stand_in(x) for x in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        conversion.refused.clear()
        operands, obstacle = node.all_input_nodes, _obstacle(node, symbols)
        if node.target is operator.getitem and node.args[0] in found:
            found[node] = None
        elif obstacle or schemas.reads_a_number(node.target) or not _has_a_result(node):
            is_computation = obstacle and not _is_free(node) and _has_a_result(node)
            found[node] = obstacle if is_computation else None
        elif node.target is not operator.getitem and any(is_unknown(known[x]) for x in operands):
            found[node] = "the type of an operand is not supported"
        else:
            interpreter.run_nodes([node], known)
            results = known[node] if isinstance(known[node], list | tuple) else []
            used = [x.args[1] for x in node.users if x.target is operator.getitem]
            if conversion.refused or any(is_unknown(results[n]) for n in used):
                found[node] = next(iter(conversion.refused.values()), "")
        if node in found:
            known[node] = interpreter.stand_in(node)
    return found


def _obstacle(node: Node, symbols: Symbols) -> str:
    for traced in pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)]):
        if isinstance(traced, torch.Tensor) and traced.device.type != "cpu":
            return f"on the device {traced.device.type}"
        if isinstance(traced, torch.Tensor) and traced.layout is not torch.strided:
            return "sparse"
        if isinstance(traced, torch.Tensor) and traced.is_complex():
            return "complex"
        numbers = traced.shape if isinstance(traced, torch.Tensor) else [traced]
        used = (
            x for number in numbers if isinstance(number, SYMBOLIC) for x in free_symbols(number)
        )
        if not all(map(symbols.is_bound, used)):
            return DataDependentError().cause
    return ""


def _has_a_result(node: Node) -> bool:
    return node.op == "get_attr" or node.meta.get("val") is not None


def _is_free(node: Node) -> bool:
    if node.target is operator.getitem:
        return schemas.is_view(node.args[0].target)
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    is_size = is_number and not schemas.reads_a_number(node.target)
    return node.op == "get_attr" or is_size or schemas.is_view(node.target)


def _runs(graph: Any, left: set[Node]) -> list[list[Node]]:
    """The longest runs of nodes that are compiled. They keep the order of effects."""
    runs, current = [list[Node]()], set[Node]()
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or (_is_free(node) and node not in left):
            continue
        is_result = node.target is operator.getitem
        if (is_result and node.args[0] in left) or (node.target is _COPY and not current):
            left.add(node)
        if node in left:
            runs.append([])
            current.clear()
        elif not is_result:
            runs[-1] += node, *(x for x in node.users if x.target is operator.getitem)
            current.add(node)
    return [run for run in runs if run]


def _needed(roots: Iterable[Node], is_repeated: Callable[[Node], bool]) -> set[Node]:
    """The operands of the roots, and in turn those of the operands that are repeated."""
    found, pending = set[Node](), [x for root in roots for x in root.all_input_nodes]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes if is_repeated(node) else ()
    return found


def _leaving(runs: Sequence[Sequence[Node]], left: set[Node]) -> set[Node]:
    """The nodes whose values are used outside their own run."""
    others = [*left, *(run[0].graph.output_node() for run in runs[:1])]
    repeated = _repeated(left)
    return _needed(others, repeated).union(*(_needed(run, repeated) - {*run} for run in runs))


def _repeated(left: set[Node]) -> Callable[[Node], bool]:
    return lambda node: node.op != "placeholder" and node not in left and _is_free(node)


def _strided_results(runs: Sequence[Sequence[Node]], left: set[Node]) -> set[Node]:
    """A part returns only dense tensors, and later nodes may depend on the traced strides."""
    leaving = _leaving(runs, left)
    return {
        node.args[0] if node.target is operator.getitem else node
        for node in itertools.chain(*runs)
        if node in leaving and node.target is not _COPY
        if tensors.dense_order(node.meta["val"]) is None
    }


def _with_parts(
    module: Any,
    runs: Sequence[Sequence[Node]],
    left: set[Node],
    sources: Sequence[Node],
    part: Callable[[Any, Sequence[Node]], Part],
) -> Any:
    graph, repeated = torch.fx.Graph(), _repeated(left)
    places = {node: n for n, node in enumerate(module.graph.nodes)}
    leaving, starts = _leaving(runs, left), {run[0]: run for run in runs}
    new: dict[Node, Any] = {}

    def copied(node: Node) -> Any:
        if node not in new:
            missing = _needed([node], lambda x: x not in new) - new.keys()
            for x in (*sorted(missing, key=places.__getitem__), node):
                new[x] = graph.node_copy(x, new.__getitem__)
        return new[node]

    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or node in left:
            copied(node)
        elif run := starts.get(node):
            needed = _needed(run, repeated) - {*run}
            body = sorted({*run, *filter(repeated, needed)}, key=places.__getitem__)
            operands = sorted((needed | {*sources}) - {*body}, key=places.__getitem__)
            results = [x for x in run if x in leaving and x.target is not _COPY]
            compiled = part(_extracted(module, operands, body, results), operands)
            call = graph.call_function(compiled.as_function(), tuple(map(copied, operands)))
            for position, x in enumerate(results):
                new[x] = graph.call_function(operator.getitem, (call, position))
            new |= {x: copied(x.args[0]) for x in run if x.target is _COPY}
    return GraphModule(module, graph)


def _extracted(
    module: Any, operands: Sequence[Node], body: Sequence[Node], results: Sequence[Node]
) -> Any:
    graph, new = torch.fx.Graph(), {}
    for node in operands:
        new[node] = graph.placeholder(node.name)
        new[node].meta["val"] = node.meta["val"]
    for node in body:
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output(tuple(new[node] for node in results))
    return GraphModule(module, graph)
