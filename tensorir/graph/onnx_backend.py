"""The module that `onnx.backend` describes, so that the standard's tests and tools can run models.

A model is compiled by `prepare` where that is possible. If one of its shapes, axes or trip counts
is an input, or an input is a sequence or an optional, it is compiled by `run` instead: once for
each set of input shapes and of values of the inputs that such things depend on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorir import graph
from tensorir.errors import ArgumentError, ModelError
from tensorir.graph.frontends.onnx import require_onnx

require_onnx()

import onnx  # noqa: E402
from onnx.backend import base  # noqa: E402

from tensorir.graph.frontends.onnx import items, loading, signature  # noqa: E402
from tensorir.graph.frontends.onnx.importer import Importer  # noqa: E402
from tensorir.graph.frontends.onnx.items import Item, NotStaticError, Widened  # noqa: E402
from tensorir.graph.ir.operators import Input  # noqa: E402
from tensorir.graph.ir.values import Graph, Value, in_order, type_text  # noqa: E402
from tensorir.interpreter.scalars import numpy_type  # noqa: E402
from tensorir.ir.arrays import Array  # noqa: E402

__all__ = ["BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_Compiler: TypeAlias = Callable[[Graph], Callable[..., Sequence[Array]]]

_MAX_VERSIONS = 64  # that one model keeps


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: Any, device: str = "CPU", **kwargs: Any) -> bool:
    """False if the model is refused whatever its inputs are. Nothing is compiled."""
    try:
        _imported(loading.load(model), kwargs.get("operators") or {})
    except ModelError:
        return False
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """`operators` is as for `from_onnx`, and `target`, `trials` and `database` as for `build`.
    Other keywords are ignored, since the standard's test runner passes some of its own."""
    if not supports_device(device):
        raise ModelError(f"the device {device!r} is not supported", hint='Use "CPU".')
    options = {name: kwargs[name] for name in ("target", "trials", "database") if name in kwargs}
    build: Any = graph.build
    return BackendRep(model, lambda g: build(g, **options), kwargs.get("operators"))


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """`inputs` has a value for each input that the node does not omit. `opset_version` is that of
    the node's domain, and is by default the newest."""
    names = [name for name in node.input if name]
    given = dict(zip(names, _ordered(inputs, names), strict=True))
    helper = onnx.helper
    declared = [helper.make_value_info(name, _type_of(x)) for name, x in given.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {"": onnx.defs.onnx_opset_version()}
    opsets[node.domain] = kwargs.get("opset_version", opsets.get(node.domain, 1))
    model = helper.make_model(
        helper.make_graph([node], node.op_type, declared, results),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
    )
    return run_model(model, given, device, **kwargs)


class BackendRep(base.BackendRep):  # type: ignore[misc]
    def __init__(
        self, model: Any, compiler: _Compiler, operators: Mapping[str, Any] | None = None
    ) -> None:
        self._model, self._compiler, self._operators = (
            loading.load(model),
            compiler,
            operators or {},
        )
        self._types = {x.name: x.type for x in signature.declared_inputs(self._model)}
        self._outputs = base.namedtupledict(
            "Outputs", [x.name for x in self._model.proto.graph.output]
        )
        self._versions: list[_Version] = []
        found = _imported(self._model, self._operators)
        self._general = found and _Version(*found, compiler, {})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list or a dict. A sequence is a list, and an empty optional is None."""
        given = zip(self._types.items(), _ordered(inputs, [*self._types]), strict=True)
        arguments = {name: _argument(name, x, declared) for (name, declared), x in given}
        arrays = [array for argument in arguments.values() for array in _arrays_in(argument)]
        return self._outputs(*self._results(arguments, arrays))  # type: ignore[no-any-return]

    def _results(self, arguments: Mapping[str, Any], arrays: Sequence[Array]) -> list[Any]:
        if self._general is None:
            return self._specialized(arguments, arrays).run(arrays)
        try:
            return self._general.run(arrays)
        except ArgumentError as error:
            # The general version assumes, for example, that no symbolic axis is broadcast.
            try:
                version = self._specialized(arguments, arrays)
            except ModelError:
                raise error from None
        return version.run(arrays)

    def _specialized(self, arguments: Mapping[str, Any], arrays: Sequence[Array]) -> _Version:
        structure = [*map(_structure, arguments.values())]
        for version in self._versions:
            if version.structure == structure and version.fits(arrays):
                return version
        inputs = {name: _placeholder(name, x, self._types[name]) for name, x in arguments.items()}
        tensors = [x for name, item in inputs.items() for _, x in signature.tensors_in(name, item)]
        importer = _Specializer(
            self._model, self._operators, dict(zip(tensors, arrays, strict=True))
        )
        outputs = importer.convert(inputs)
        assumed = {n: arrays[n].tobytes() for n, x in enumerate(tensors) if x in importer.assumed}
        version = _Version(inputs, outputs, self._compiler, assumed, structure)
        self._versions = [version, *self._versions[: _MAX_VERSIONS - 1]]
        return version


def _imported(
    model: loading.Model, operators: Mapping[str, Any]
) -> tuple[Mapping[str, Item], signature.Outputs] | None:
    """None if the model can be converted only when its inputs are known."""
    importer = Importer(model, operators)
    try:
        inputs = signature.placeholders(model, {})
    except NotStaticError:
        importer.check_operators()
        return None
    try:
        return importer.convert_general(inputs)
    except NotStaticError:
        return None


class _Specializer(Importer):
    """Reads the values of short lists and scalars where a shape or an attribute needs them. They
    remain inputs for every other use."""

    def __init__(
        self, model: loading.Model, operators: Mapping[str, Any], arrays: Mapping[Value, Array]
    ) -> None:
        super().__init__(model, operators)
        self._arrays = arrays
        self.assumed: set[Value] = set()

    def inputs_of(self, value: Value) -> dict[Value, Array] | None:
        needed = [x for x in in_order([value], lambda x: x.is_constant) if isinstance(x.op, Input)]
        if not all(x.rank <= 1 and items.is_small(x.shape) for x in needed):
            return None
        self.assumed.update(needed)
        return {x: self._arrays[x] for x in needed}


class _Version:
    """A compiled graph, and what it assumes of its inputs."""

    def __init__(
        self,
        inputs: Mapping[str, Item],
        outputs: signature.Outputs,
        compiler: _Compiler,
        assumed: Mapping[int, bytes],
        structure: object = None,
    ) -> None:
        self.structure, self._assumed = structure, assumed
        self._layout = [_layout(item) for _, item in outputs.named]
        converted = signature.as_graph(inputs, outputs)
        self._function = compiler(converted) if converted.outputs else None

    def fits(self, arrays: Sequence[Array]) -> bool:
        return all(arrays[n].tobytes() == data for n, data in self._assumed.items())

    def run(self, arrays: Sequence[Array]) -> list[Any]:
        results = iter(self._function(*arrays) if self._function else ())

        def filled(layout: Any) -> Any:
            if isinstance(layout, list):
                return [*map(filled, layout)]
            return None if layout is None else next(results).astype(layout, copy=False)

        return [*map(filled, self._layout)]


def _layout(item: Item) -> Any:
    """An output with a numpy type in place of each tensor, which keeps no weights alive."""
    if isinstance(item, list):
        return [*map(_layout, item)]
    if isinstance(item, Widened):
        return onnx.helper.tensor_dtype_to_np_dtype(item.code)
    return None if item is None else numpy_type(item.dtype)


# Arguments


def _ordered(inputs: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise ArgumentError(f"the inputs are {list(names)}, but {list(inputs)} are given")
        return [inputs[name] for name in names]
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(given) != len(names):
        raise ArgumentError(f"the inputs are {list(names)}, but {len(given)} are given")
    return given


def _as_array(x: Any) -> Array:
    return np.asarray(onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x)


def _type_of(x: Any) -> Any:
    if isinstance(x, list):
        element = _type_of(x[0] if x else np.float32(0))
        element.tensor_type.ClearField("shape")
        return onnx.helper.make_sequence_type_proto(element)
    array = _as_array(x)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_type_proto(code, array.shape)


def _argument(name: str, x: Any, declared: Any) -> Any:
    """Check an input against its declared type, and widen a type that TensorIR lacks."""
    if declared.HasField("optional_type"):
        return None if x is None else _argument(name, x, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        if not isinstance(x, list | tuple):
            raise ArgumentError(f"the input {name!r} must be a list")
        element = onnx.TypeProto()
        element.CopyFrom(declared.sequence_type.elem_type)
        if element.HasField("tensor_type"):  # Exporters declare the shape of the first element.
            element.tensor_type.ClearField("shape")
        return [_argument(name, each, element) for each in x]
    if not declared.HasField("tensor_type"):
        raise ModelError(f"the type of the input {name!r} is not supported")
    array, code = _as_array(x), declared.tensor_type.elem_type
    holder, dtype = items.dtype_of(code), onnx.helper.tensor_dtype_to_np_dtype(code)
    shape: Any = signature.declared_shape(declared.tensor_type)
    shape = array.shape if shape is None else [size if size != "" else "?" for size in shape]
    fits = all(isinstance(a, str) or a == b for a, b in zip(shape, array.shape, strict=False))
    if array.dtype != dtype or len(shape) != array.ndim or not fits:
        wanted, got = type_text(dtype.name, shape), type_text(array.dtype.name, array.shape)
        raise ArgumentError(f"the input {name!r} must be {wanted}, but is {got}")
    return array.astype(numpy_type(holder), copy=False)


def _arrays_in(argument: Any) -> Iterator[Array]:
    if isinstance(argument, list):
        for element in argument:
            yield from _arrays_in(element)
    elif argument is not None:
        yield argument


def _structure(argument: Any) -> object:
    if isinstance(argument, list):
        return [*map(_structure, argument)]
    return None if argument is None else argument.shape


def _placeholder(name: str, argument: Any, declared: Any) -> Item:
    if argument is None:
        return None
    if declared.HasField("optional_type"):
        return _placeholder(name, argument, declared.optional_type.elem_type)
    if isinstance(argument, list):
        element = declared.sequence_type.elem_type
        return [_placeholder(f"{name}.{n}", x, element) for n, x in enumerate(argument)]
    return signature.placeholder(name, argument.shape, declared.tensor_type.elem_type)
