"""Walk a model's graph, and convert each node with a converter or by expanding a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from tensorir.errors import ModelError, TensorIRError
from tensorir.graph import ops
from tensorir.graph.frontends.onnx import folding, items, schemas, signature
from tensorir.graph.frontends.onnx.bodies import Attribute, Body, Step, qualified
from tensorir.graph.frontends.onnx.converters import CONVERTERS, REFUSED
from tensorir.graph.frontends.onnx.items import Host, Item, NotStaticError
from tensorir.graph.frontends.onnx.loading import Model
from tensorir.graph.frontends.onnx.nodes import Node
from tensorir.graph.frontends.onnx.schemas import Function, Schema
from tensorir.graph.frontends.onnx.signature import Outputs
from tensorir.graph.frontends.refusals import Refusals
from tensorir.graph.ir import evaluation, values
from tensorir.graph.ir.sizes import Size
from tensorir.graph.ir.values import Condition, Value
from tensorir.ir import IRModule, PrimFunc
from tensorir.ir.arrays import Array

MAX_NODES = 500_000  # after functions are expanded and loops are unrolled
_MAX_DEPTH = 64  # of functions and graphs inside one another
_MAX_EVALUATED = 1 << 16  # the elements of a shape or an attribute that is computed


class _BlockedError(Exception):
    """A node needs the result of one that was refused."""


class _TooLargeError(ModelError):
    """It ends the import, since trying the other nodes could take exponential time."""


@dataclass(frozen=True)
class _Frame:
    """One use of a graph or a function."""

    names: ChainMap[str, Item]
    refused: ChainMap[str, bool]  # whether the node that computes a name was refused or blocked
    opsets: Mapping[str, int]
    attributes: Mapping[str, Attribute]  # of the enclosing function
    place: str = ""
    depth: int = 0
    owner: str = ""  # the standard operator whose function body this is


class Importer:
    def __init__(self, model: Model, operators: Mapping[str, Any]) -> None:
        self.model = model
        self.conditions: set[Condition] = set()
        self.extents: set[Size] = set()
        self._body = Body.of_graph(model.proto.graph)
        self._custom = {qualified(*name.rpartition("::")[::2]): x for name, x in operators.items()}
        for name, given in self._custom.items():
            if not (isinstance(given, PrimFunc | IRModule) or callable(given)):
                raise ModelError(f"operators[{name!r}] must be a PrimFunc or a Python function")
        self._functions = {
            (qualified(x.domain, x.name), x.overload): Function(x) for x in model.proto.functions
        }
        self._weights: dict[Body, dict[str, Item]] = {}
        self._evaluated: dict[Value, Host] = {}
        self._refusals: dict[tuple[str, str, str], bool] = {}  # whether a call's values would help
        self._surveyed: set[Body] = set()
        self._count = 0

    def convert(self, inputs: Mapping[str, Item]) -> Outputs:
        body, self.conditions, self.extents, self._count = self._body, set(), set(), 0
        if body.free:
            raise ModelError(f"the model is invalid: nothing computes {body.free[0]!r}")
        if not body.outputs:
            raise ModelError("the model has no outputs")
        frame = _Frame(ChainMap(), ChainMap(), schemas.opsets_of(self.model.proto), {})
        try:
            results = self._run(body, inputs, frame)
        except _BlockedError:
            raise self._error() from None
        return Outputs([*zip(body.outputs, results, strict=True)], frozenset(self.conditions))

    def convert_general(self, inputs: Mapping[str, Item]) -> tuple[Mapping[str, Item], Outputs]:
        """Convert again if symbols turn out to be equal, as they do where an exporter gives each
        input its own. With one symbol, the compiler can see that the sizes match."""
        outputs = self.convert(inputs)
        if (merged := signature.with_equal_symbols_merged(inputs, outputs)) is None:
            return inputs, outputs
        return merged, self.convert(merged)

    def check_operators(self) -> None:
        """Refuse the operators that are unsupported whatever their inputs are."""
        for step in self._body.steps:
            self._survey(step, schemas.opsets_of(self.model.proto), step.label)
        if self._refusals:
            raise self._error()

    def evaluated(self, value: Value) -> Host | None:
        """The elements of a tensor that a shape or an attribute needs, if they are known."""
        if value not in self._evaluated:
            if not isinstance(value.size, int) or value.size > _MAX_EVALUATED:
                return None
            if (given := self.inputs_of(value)) is None:
                return None
            self._evaluated[value] = Host(evaluation.evaluate([value], given)[0], value.dtype)
        return self._evaluated[value]

    def inputs_of(self, value: Value) -> dict[Value, Array] | None:
        """The arrays of the inputs on which a value depends, if the graph may assume them."""
        return {} if value.is_constant else None

    def _error(self) -> ModelError:
        refusals = Refusals()
        for operator, place, reason in self._refusals:
            refusals.add(operator, place, reason)
        error = refusals.error()
        if all(self._refusals.values()):
            return NotStaticError(error.cause, hint=error.hint)
        return error

    # Graphs

    def _run(self, body: Body, inputs: Mapping[str, Item], outer: _Frame) -> list[Item]:
        if outer.depth > _MAX_DEPTH:
            raise _TooLargeError(f"functions are recursive, or nested more than {_MAX_DEPTH} deep")
        names = {**self._weights_of(body), **inputs}
        refused = dict.fromkeys(names, False)
        scopes = outer.names.new_child(names), outer.refused.new_child(refused)
        frame = replace(outer, names=scopes[0], refused=scopes[1], depth=outer.depth + 1)
        for name in body.free:
            if name not in frame.refused:
                raise ModelError(f"nothing computes {name!r}")
        for step in body.steps:
            results = self._attempt(step, frame)
            refused.update(dict.fromkeys(step.outputs, results is None))
            names.update(zip(step.outputs, results or (), strict=False))
        if any(frame.refused.get(name) for name in filter(None, body.outputs)):
            raise _BlockedError
        return [frame.names.get(name) if name else None for name in body.outputs]

    def _weights_of(self, body: Body) -> dict[str, Item]:
        if body not in self._weights:
            found: dict[str, Item] = {}
            for name, proto in body.weights.items():
                is_dense = isinstance(proto, onnx.TensorProto)
                read = self.model.tensor if is_dense else self.model.sparse_tensor
                try:
                    with values.located(str(name)):
                        found[name] = read(proto)
                except ModelError as error:
                    cause = f"cannot read the tensor {name!r}: {error.cause}"
                    raise ModelError(cause, hint=error.hint) from None
            self._weights[body] = found
        return self._weights[body]

    # Nodes

    def _attempt(self, step: Step, frame: _Frame) -> list[Item] | None:
        """The results, or None after recording why there are none."""
        place = frame.place if frame.owner else frame.place + step.label
        self._count += 1
        if self._count > MAX_NODES:
            raise _TooLargeError(f"the model expands to more than {MAX_NODES} nodes")
        if self._why_unsupported(step, frame.opsets) is None and not any(
            frame.refused[name] for name in step.reads
        ):
            try:
                with values.located(place):
                    return self._converted(step, frame, place)
            except _BlockedError:
                pass
            except _TooLargeError:
                raise
            except ModelError as error:
                key = frame.owner or step.operator, place, error.cause
                self._refusals[key] = isinstance(error, NotStaticError)
        self._survey(step, frame.opsets, place)
        return None

    def _survey(self, step: Step, opsets: Mapping[str, int], place: str) -> None:
        """Record the unsupported operators in a node that cannot be converted."""
        pending = [(step, opsets, place)]
        while pending:
            step, opsets, place = pending.pop()
            if (reason := self._why_unsupported(step, opsets)) is not None:
                self._refusals[step.operator, place, reason] = False
            inner = [(body, opsets, f"{place}/{name}/") for name, body in step.bodies.items()]
            function = self._functions.get((step.operator, step.overload))
            if function and step.operator not in self._custom:
                inner.append((function.body, function.opsets, f"{place}/"))
            for body, own, prefix in inner:
                if body not in self._surveyed:
                    self._surveyed.add(body)
                    pending += ((x, own, prefix + x.label) for x in reversed(body.steps))

    def _why_unsupported(self, step: Step, opsets: Mapping[str, int]) -> str | None:
        if step.operator in self._custom or (step.operator, step.overload) in self._functions:
            return None
        if step.operator in REFUSED:
            return REFUSED[step.operator]
        schema = _schema_of(step, opsets)
        is_missing = (
            not schema and step.operator in CONVERTERS and onnx.defs.has(step.op_type, step.domain)
        )
        # onnxruntime's optimiser writes LayerNormalization into models of any opset.
        if is_missing and step.operator != "LayerNormalization":
            return f"it is not in opset {opsets.get(step.domain, 0)}, which the model imports"
        return None if step.operator in CONVERTERS or (schema and schema.has_body) else ""

    def _converted(self, step: Step, frame: _Frame, place: str) -> list[Item]:
        inputs = [frame.names[name] if name else None for name in step.inputs]
        attributes = {
            name: frame.attributes[x.reference] if x.reference else x
            for name, x in step.attributes.items()
            if not x.reference or x.reference in frame.attributes
        }
        if step.operator in self._custom:
            results = self._called(self._custom[step.operator], inputs, attributes)
        elif function := self._functions.get((step.operator, step.overload)):
            inner = replace(frame, place=f"{place}/")
            results = self._expanded(function, inputs, function.defaults | attributes, inner)
        else:
            results = self._standard(step, inputs, attributes, frame, place)
        if any(step.outputs[len(results) :]):
            raise ModelError(f"it has {len(step.outputs)} outputs, but gives {len(results)}")
        return results

    def _standard(
        self,
        step: Step,
        inputs: list[Item],
        attributes: dict[str, Attribute],
        frame: _Frame,
        place: str,
    ) -> list[Item]:
        def call(name: str, arguments: Sequence[Item]) -> list[Item]:
            body = node.body(name)
            if len(arguments) != len(body.inputs):
                raise ModelError(f"its {name} has {len(body.inputs)} inputs, not {len(arguments)}")
            inner = frame if frame.owner else replace(frame, place=f"{place}/{name}/")
            return self._run(body, dict(zip(body.inputs, arguments, strict=True)), inner)

        if schema := _schema_of(step, frame.opsets):
            if not frame.owner:
                schema.check(step, inputs, attributes)
            attributes = schema.defaults | attributes
            if step.operator not in CONVERTERS:
                inner = replace(frame, place=place, owner=frame.owner or step.operator)
                function = schema.function(step, inputs, attributes)
                return self._expanded(function, inputs, attributes, inner)
        opset = frame.opsets.get(step.domain, 1)
        node = Node(self, step.op_type, place, opset, inputs, attributes, step.outputs, call)
        try:
            folded = None if step.domain else folding.folded(node)
            result = CONVERTERS[step.operator](node) if folded is None else folded
        except ModelError:
            raise
        except TensorIRError as error:
            raise ModelError(error.cause) from error
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # Lists of the wrong length and the like are caught here, not in each converter.
            raise ModelError(f"its inputs and attributes do not fit ({error})") from error
        results = list(result) if isinstance(result, tuple) else [result]
        return schema.with_types(inputs, results) if schema else results

    def _expanded(
        self,
        function: Function,
        inputs: Sequence[Item],
        attributes: Mapping[str, Attribute],
        frame: _Frame,
    ) -> list[Item]:
        body = function.body
        if len(inputs) > len(body.inputs):
            raise ModelError(f"it has {len(inputs)} inputs, but takes {len(body.inputs)}")
        if not any(x.body for x in attributes.values()):  # A graph may use its caller's names.
            frame = replace(frame, names=ChainMap(), refused=ChainMap())
        frame = replace(frame, opsets={**frame.opsets, **function.opsets}, attributes=attributes)
        given = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        return self._run(body, given, frame)

    def _called(
        self, custom: Any, inputs: Sequence[Item], attributes: Mapping[str, Attribute]
    ) -> list[Item]:
        operands = [None if x is None else items.as_value(x) for x in inputs]
        if isinstance(custom, PrimFunc | IRModule):
            return list(ops.call(custom, [x for x in operands if x is not None]))
        keywords = {
            name: items.as_value(self.model.tensor(x.value))
            if x.kind == onnx.AttributeProto.TENSOR
            else x.value
            for name, x in attributes.items()
        }
        result = custom(*operands, **keywords)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not all(isinstance(x, Value) for x in results):
            raise ModelError("its function must return values that graph.ops has made")
        return results


def _schema_of(step: Step, opsets: Mapping[str, int]) -> Schema | None:
    return schemas.find(step.domain, step.op_type, opsets.get(step.domain, 0))
