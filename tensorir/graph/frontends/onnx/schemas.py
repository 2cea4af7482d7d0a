"""What the standard says of an operator: its operands, its attributes and its function body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, helper

from tensorir.errors import ModelError
from tensorir.graph.frontends.onnx import items
from tensorir.graph.frontends.onnx.bodies import Attribute, Body, Step, domain_of
from tensorir.graph.frontends.onnx.items import Item, Widened

_OPTION = onnx.defs.OpSchema.FormalParameterOption


def opsets_of(proto: Any) -> dict[str, int]:
    return {domain_of(x.domain): x.version for x in proto.opset_import}


class Function:
    def __init__(self, proto: Any) -> None:
        self.proto, self.opsets = proto, opsets_of(proto)
        self.defaults = {x.name: Attribute(x) for x in proto.attribute_proto}

    @cached_property
    def body(self) -> Body:
        return Body.of_function(self.proto)


@lru_cache(1024)
def find(domain: str, op_type: str, opset: int) -> Schema | None:
    try:
        return Schema(onnx.defs.get_schema(op_type, opset, domain), opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


class Schema:
    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        self.has_body = bool(schema.has_function or schema.has_context_dependent_function)
        attributes = schema.attributes
        self._kinds = {name: int(x.type) for name, x in attributes.items()}
        self._required = [name for name, x in attributes.items() if x.required]
        self.defaults = {
            name: Attribute(x.default_value)
            for name, x in attributes.items()
            if x.default_value.type
        }
        self._inputs = [(x.name, x.option == _OPTION.Single, x.types) for x in schema.inputs]
        self._counts = range(schema.min_input, schema.max_input + 1)
        self._most_outputs = schema.max_output
        self._keeps_type = bool(schema.inputs) and all(
            x.type_str == schema.inputs[0].type_str for x in schema.outputs
        )

    def check(
        self, step: Step, inputs: Sequence[Item], attributes: Mapping[str, Attribute]
    ) -> None:
        if len(inputs) not in self._counts:
            raise ModelError(f"it cannot have {len(inputs)} inputs")
        if any(step.outputs[self._most_outputs :]):
            raise ModelError(f"it cannot have {len(step.outputs)} outputs")
        for name in self._required:
            if name not in attributes:
                raise ModelError(f"its attribute {name!r} is missing")
        for name, attribute in attributes.items():
            if name not in self._kinds:
                raise ModelError(f"it has no attribute {name!r} in opset {self._opset}")
            if attribute.kind != self._kinds[name]:
                wanted = AttributeProto.AttributeType.Name(self._kinds[name]).lower()
                raise ModelError(f"its attribute {name!r} must be of type {wanted}")
        for position, item in enumerate(inputs):
            name, is_required, types = self._inputs[min(position, len(self._inputs) - 1)]
            if is_required and not step.inputs[position]:
                raise ModelError(f"its input {name} is missing")
            if item is not None and not isinstance(item, list):
                text = _type_text(items.code_of(item))
                if text not in types and f"optional({text})" not in types:
                    raise ModelError(f"its input {name} cannot be a {text}")

    def with_types(self, inputs: Sequence[Item], results: list[Item]) -> list[Item]:
        """An operator that only moves elements keeps a type that TensorIR lacks."""
        if not (self._keeps_type and inputs and isinstance(first := inputs[0], Widened)):
            return results
        return [Widened(items.as_value(x), first.code) for x in results]

    def function(
        self, step: Step, inputs: Sequence[Item], attributes: Mapping[str, Attribute]
    ) -> Function:
        schema = self._schema
        if schema.has_function:
            return self._fixed_function
        node = helper.make_node(step.op_type, step.inputs, step.outputs, domain=step.domain)
        for name, attribute in attributes.items():
            node.attribute.append(attribute.proto)
            node.attribute[-1].name = name
        version = self._version(schema.context_dependent_function_opset_versions)
        types = [_type_proto(item).SerializeToString() for item in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except Exception as error:  # The builders are in C++, and throw many types.
            raise ModelError(f"it is invalid: {error}") from None
        if not (proto := onnx.FunctionProto.FromString(data)).node:
            raise ModelError("the standard does not define it for these inputs and attributes")
        return Function(proto)

    @cached_property
    def _fixed_function(self) -> Function:
        version = self._version(self._schema.function_opset_versions)
        data = self._schema.get_function_with_opset_version(version)
        return Function(onnx.FunctionProto.FromString(data))

    def _version(self, versions: Sequence[int]) -> int:
        return max((x for x in versions if x <= self._opset), default=min(versions))


@lru_cache(64)
def _type_text(code: int) -> str:
    return f"tensor({items.type_name(code)})"


def _type_proto(item: Item) -> Any:
    if item is None or item == []:
        return onnx.TypeProto()
    if isinstance(item, list):
        return helper.make_sequence_type_proto(_type_proto(item[0]))
    shape = [size if isinstance(size, int) else str(size) for size in items.as_value(item).shape]
    return helper.make_tensor_type_proto(items.code_of(item), shape)
