"""Graphs and functions, read once from their messages and put in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from onnx import AttributeProto, helper

from tensorir.errors import ModelError

_MAX_NESTING = 30


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified(domain: str, operator: str) -> str:
    return f"{domain}::{operator}" if domain_of(domain) else str(operator)


class Attribute:
    def __init__(self, proto: Any, depth: int = 0) -> None:
        self.proto, self.kind, self.reference = proto, proto.type, proto.ref_attr_name
        is_graph = self.kind == AttributeProto.GRAPH and not self.reference
        self.body = Body.of_graph(proto.g, depth + 1) if is_graph else None

    @cached_property
    def value(self) -> Any:
        """A tensor stays a message."""
        if self.kind == AttributeProto.STRING:
            return self.proto.s.decode(errors="replace")
        if self.kind == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in self.proto.strings]
        return helper.get_attribute_value(self.proto)


class Step:
    """A node, apart from the values of its inputs."""

    def __init__(self, proto: Any, depth: int) -> None:
        self.domain, self.op_type = domain_of(proto.domain), proto.op_type
        self.operator, self.overload = qualified(self.domain, self.op_type), proto.overload
        self.inputs, self.outputs = tuple[str, ...](proto.input), tuple[str, ...](proto.output)
        self.label = str(proto.name or next(filter(None, self.outputs), self.op_type))
        self.attributes = {x.name: Attribute(x, depth) for x in proto.attribute}
        self.bodies = {name: x.body for name, x in self.attributes.items() if x.body}
        captured = (name for body in self.bodies.values() for name in body.free)
        self.reads = [*filter(None, self.inputs), *captured]


class Body:
    """`steps` are those that the outputs need, each after those that it reads. `free` has the names
    that come from an enclosing graph."""

    def __init__(
        self,
        nodes: Iterable[Any],
        inputs: Iterable[str],
        outputs: Iterable[str],
        graph: Any = None,
        depth: int = 0,
    ) -> None:
        if depth > _MAX_NESTING:
            raise ModelError(f"graphs are nested more than {_MAX_NESTING} deep")
        self.inputs, self.outputs = list(inputs), list(outputs)
        weights = {x.name: x for x in graph.initializer} if graph else {}
        weights |= {x.values.name: x for x in graph.sparse_initializer} if graph else {}
        self.output_types = [x.type for x in graph.output] if graph else []
        self.steps = _in_order([Step(node, depth) for node in nodes], self.outputs)
        reads = dict.fromkeys([*(x for step in self.steps for x in step.reads), *self.outputs])
        self.weights = {name: x for name, x in weights.items() if name in reads}
        own = {"", *self.inputs, *weights, *(x for step in self.steps for x in step.outputs)}
        self.free: list[str] = [name for name in reads if name not in own]

    @staticmethod
    def of_graph(graph: Any, depth: int = 0) -> Body:
        inputs, outputs = ([x.name for x in each] for each in (graph.input, graph.output))
        return Body(graph.node, inputs, outputs, graph, depth)

    @staticmethod
    def of_function(function: Any) -> Body:
        """An optional output that the function does not compute has no name."""
        known = {*function.input, *(name for node in function.node for name in node.output)}
        return Body(
            function.node, function.input, [x if x in known else "" for x in function.output]
        )


def _in_order(steps: Sequence[Step], outputs: Sequence[str]) -> list[Step]:
    writers: dict[str, Step] = {}
    for step in steps:
        for name in filter(None, step.outputs):
            if name in writers:
                raise ModelError(f"the model is invalid: it computes {name!r} twice")
            writers[name] = step
    done: dict[Step, None] = {}
    entered: set[Step] = set()
    pending = [(writers[name], False) for name in reversed(outputs) if name in writers]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            done[step] = None
        elif step not in done:
            if step in entered:
                raise ModelError(f"the model is invalid: it has a cycle through {step.label!r}")
            entered.add(step)
            pending.append((step, True))
            pending += ((writers[name], False) for name in reversed(step.reads) if name in writers)
    return list(done)
