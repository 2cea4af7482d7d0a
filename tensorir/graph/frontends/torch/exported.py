"""`from_torch`: export a module, and convert its inputs, weights and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.torch import tensors
from tensorir.graph.frontends.torch.aliasing import Tensor
from tensorir.graph.frontends.torch.complex_numbers import Complex
from tensorir.graph.frontends.torch.interpreter import Conversion, Interpreter
from tensorir.graph.frontends.torch.symbolic import SYMBOLIC, Symbols, bounds_of
from tensorir.graph.ir import sizes
from tensorir.graph.ir.values import Condition, Fixed, Graph, Value, located
from tensorir.ir import IRModule, PrimFunc

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_MUTATIONS = "BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION"


def from_torch(
    module_or_exported_program: Any,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    operators: Mapping[str, PrimFunc | IRModule | Callable[..., Any]] | None = None,
) -> Graph:
    """Import a module, a function or an `ExportedProgram`.

    `example_inputs` is a tuple of arguments, one tensor, or a dict of keyword arguments, and
    `dynamic_shapes` is as for `torch.export.export`. The graph shares the module's weights, which
    must not change until it is built.

    `operators` defines or replaces operators by name, such as "mylib::op" or "aten::add.Tensor". A
    PrimFunc is applied to the tensor arguments. A Python function gets all the arguments, with a
    `Value` for each tensor, and uses `graph.ops`.
    """
    program = module_or_exported_program
    for name, definition in (operators or {}).items():
        if not isinstance(name, str) or "::" not in name:
            raise ModelError(f'{name!r} is not the name of an operator, such as "aten::relu"')
        if not isinstance(definition, PrimFunc | IRModule) and not callable(definition):
            raise ModelError(f"the operator {name} must be a PrimFunc or a Python function")
    if not isinstance(program, ExportedProgram):
        program = _exported(program, example_inputs, example_kwargs, dynamic_shapes)
    elif dynamic_shapes is not None:
        raise ModelError(
            "the shapes of an exported program cannot be changed",
            hint="Pass dynamic_shapes to torch.export.export.",
        )
    importer = _Importer(program, operators or {})
    while (graph := importer.graph()) is None:
        pass
    return graph


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        with contextlib.suppress(ValueError):  # A built-in function has no signature.
            forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        self.owner, self.forward = getattr(function, "__self__", None), forward


def _exported(module: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Any:
    if not callable(module):
        kind = type(module).__name__
        raise ModelError(f"from_torch takes a module, a function or an ExportedProgram, not {kind}")
    if args is None and kwargs is None:
        raise ModelError("from_torch needs example_inputs, to trace the model with")
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    args = () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,)
    module = module if isinstance(module, torch.nn.Module) else _Function(module)
    try:
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # A collection knows tensors by identity.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        args, kwargs = _distinct((args, dict(kwargs or {})))
        with torch.no_grad():
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:  # The model's own code runs, and may raise anything.
        cause = "\n".join(str(error).strip().splitlines()[:12])
        hint = 'torch.compile(module, backend="tensorir") runs what it cannot trace in PyTorch.'
        if "cache_utils" in cause:
            hint = "Pass use_cache=False, or wrap the model so that its cache is plain tensors."
        cause = f"torch.export cannot trace this model: {type(error).__name__}: {cause}"
        raise ModelError(cause, hint=hint) from error


def _distinct(examples: Any) -> Any:
    """Export takes two arguments for one if their examples are the same tensor."""
    leaves, structure = pytree.tree_flatten(examples)
    first = {id(x): n for n, x in reversed([*enumerate(leaves)])}
    repeats = [n for n, x in enumerate(leaves) if torch.is_tensor(x) and first[id(x)] != n]
    for position in repeats:
        leaves[position] = leaves[position].clone()
    return pytree.tree_unflatten(leaves, structure) if repeats else examples


class _Importer:
    def __init__(self, program: Any, operators: Mapping[str, Any]) -> None:
        self._program, self._operators = program, operators
        self._placeholders = program.graph.find_nodes(op="placeholder")
        self._inputs = [*zip(program.graph_signature.input_specs, self._placeholders, strict=True)]
        self._user_inputs = [x for spec, x in self._inputs if spec.kind is InputKind.USER_INPUT]
        self._weights = {**program.state_dict, **program.constants}
        self._mutated = set[tuple[Any, ...]]()
        self._items_are_sizes = False
        self._symbols = self._declared_symbols()
        self._traces: dict[Any, Any] = {}

    def _declared_symbols(self) -> Symbols:
        symbols, names = Symbols(), set[str]()
        for node in self._user_inputs:
            traced = node.meta["val"]
            is_tensor = isinstance(traced, torch.Tensor)
            for axis, size in enumerate(traced.shape if is_tensor else [traced]):
                if not isinstance(size, torch.SymInt):
                    continue
                env = size.node.shape_env
                for symbol in sorted(size.node.expr.free_symbols, key=str):
                    if symbols.is_bound(symbol):
                        continue
                    name = _users_name(env, symbol)
                    if name is None or name in names:
                        name = f"{node.name}_size{axis}" if is_tensor else node.name
                    names.add(name)
                    low, high = bounds_of(self._program.range_constraints, symbol, env.guards)
                    symbols.declare(symbol, name, low, high, _examples(env).get(symbol))
        return symbols

    def graph(self) -> Graph | None:
        """None if it must try again: a weight that turns out to be written becomes a state, and an
        integer input that is needed as a size becomes a symbol, which cannot be negative."""
        program = self._program
        conversion = Conversion(
            self._operators, program.range_constraints, self._items_are_sizes, traces=self._traces
        )
        symbols = self._symbols.copy()
        arguments, inputs, weights = self._arguments(conversion, symbols)
        initial = {x: x.read() for x in arguments if isinstance(x, Tensor)}
        results = Interpreter(conversion, symbols).run(program.graph_module, arguments)
        outputs = self._outputs(results, arguments)
        if written := {key for key, x in weights.items() if x.version} - self._mutated:
            self._mutated |= written
            return None
        if conversion.refused and symbols.data and not self._items_are_sizes:
            self._items_are_sizes = True
            return None
        conversion.require_supported()
        conversion.conditions.update(self._guards(symbols))
        updates = [(old, x.read()) for x, old in initial.items() if x.read() is not old]
        graph = conversion.graph(inputs, [(name, _as_value(x)) for name, x in outputs], updates)
        return dataclasses.replace(graph, keys=_input_keys(program.call_spec.in_spec))

    def _arguments(
        self, conversion: Conversion, symbols: Symbols
    ) -> tuple[list[Any], list[Value | Fixed], dict[Any, Tensor]]:
        """What each placeholder stands for, the graph's inputs, and the distinct weights."""
        arguments: list[Any] = []
        inputs, weights = list[Value | Fixed](), dict[Any, Tensor]()
        for spec, node in self._inputs:
            try:
                if spec.kind in _WEIGHTS:
                    arguments.append(self._weight(spec.target, conversion, weights))
                elif spec.kind is InputKind.USER_INPUT:
                    given, argument = _input(node, spec, conversion, symbols)
                    inputs.append(given)
                    arguments.append(argument)
                else:
                    raise ModelError(f"an input of the kind {spec.kind.name} is not supported")
            except ModelError as error:
                raise ModelError(
                    f"cannot import {spec.target or node.name}: {error.cause}"
                ) from None
        return arguments, inputs, weights

    def _weight(self, name: str, conversion: Conversion, weights: dict[Any, Tensor]) -> Any:
        tensor = self._weights[name]
        with located(name):
            if tensor.is_complex():
                pairs = torch.view_as_real(tensor.detach().resolve_conj())
                return Complex.of_pairs(conversion.constants.of(pairs))
            value = conversion.constants.of(tensor)
            key = tensors.identity(tensor) if tensor.numel() else (name,)
            if key in self._mutated and key not in weights:
                self._require_unshared(name, tensor)
                value = ops.state(name, tensors.as_numpy(tensor).copy())
        return weights.setdefault(key, Tensor(value))

    def _require_unshared(self, name: str, tensor: Any) -> None:
        for other, x in self._weights.items():
            is_distinct = isinstance(x, torch.Tensor) and tensors.identity(x) != tensors.identity(
                tensor
            )
            if is_distinct and tensors.overlap(x, tensor):
                raise ModelError(f"it is written, and shares its memory with {other}")

    def _outputs(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[tuple[str, Any]]:
        """The named results. A functionalized program also returns what it writes."""
        targets = {
            spec.target or spec.arg.name: x
            for (spec, _), x in zip(self._inputs, arguments, strict=True)
        }
        results = [x.read() if isinstance(x, Tensor) else x for x in results]
        returned = []
        for spec, result in zip(self._program.graph_signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(result)
            elif spec.kind.name not in _MUTATIONS:
                raise ModelError(f"an output of the kind {spec.kind.name} is not supported")
            elif isinstance(result, Value):
                target = targets[spec.target]
                target.write(ops.cast(result, target.read().dtype))
        names = _output_names(self._program.call_spec.out_spec, len(returned))
        return [x for x in zip(names, returned, strict=True) if not isinstance(x[1], str | None)]

    def _guards(self, symbols: Symbols) -> list[Condition]:
        traced = [x.meta.get("val") for x in self._user_inputs]
        numbers = [n for x in traced for n in (x.shape if isinstance(x, torch.Tensor) else [x])]
        env = next((x.node.shape_env for x in numbers if isinstance(x, torch.SymInt)), None)
        if env is None:
            return []
        # A program from a file has its guards only as code. Running that on symbols records them.
        if getattr(self._program, "_guards_code", None) and not env.tracked_fakes:
            check = getattr(self._program.module(), "_guards_fn", None)
            if check is not None:
                check(*traced)
        return symbols.guards(env)


def _input(
    node: Any, spec: Any, conversion: Conversion, symbols: Symbols
) -> tuple[Value | Fixed, Any]:
    traced = node.meta.get("val")
    if isinstance(traced, torch.Tensor):
        tensors.require_plain(traced)
        value = ops.placeholder(node.name, symbols.shape(traced), tensors.as_dtype(traced.dtype))
        return value, Tensor(value)
    if not isinstance(traced, SYMBOLIC):
        return Fixed(node.name, getattr(spec.arg, "value", traced)), traced
    size = symbols.size(traced.node.expr)
    if isinstance(size, int):
        return Fixed(node.name, size), size
    if (symbol := sizes.as_symbol(size)) is None or symbol in conversion.counts:
        raise ModelError(f"an int that must equal {size} is not supported")
    conversion.counts[symbol] = ops.placeholder(node.name, (), "int64")
    return conversion.counts[symbol], size


def _as_value(result: Any) -> Value:
    if isinstance(result, Value):
        return result
    if isinstance(result, Complex):
        raise ModelError("a model cannot return a complex tensor", hint="Use torch.view_as_real.")
    dtype = {bool: "bool", float: "float64"}.get(type(result), "int64")
    return ops.full((), result, dtype)


def _examples(env: Any) -> Mapping[Any, int]:
    return getattr(env, "backed_var_to_val", None) or env.var_to_val  # type: ignore[no-any-return]


def _users_name(env: Any, symbol: Any) -> str | None:
    for source in env.var_to_sources.get(symbol, ()):
        key = source.name() if callable(source.name) else source.name
        if (name := env.source_name_to_debug_name.get(key, "")).isidentifier():
            return str(name)
    return None


def _input_keys(structure: Any) -> tuple[tuple[str, ...], ...]:
    """For each input, the keys of the dictionaries around it, within its argument."""
    found: list[tuple[str, ...]] = []
    pending: list[tuple[tuple[str, ...], int, Any]] = [((), 0, structure)]
    while pending:
        keys, depth, spec = pending.pop()
        if spec.is_leaf():
            found.append(keys)
            continue
        children = spec.children()
        is_keyed = depth > 1 and issubclass(spec.type, Mapping)
        names = [(str(key),) * is_keyed for key in _keys(spec, len(children))]
        pending += reversed(
            [(keys + x, depth + 1, y) for x, y in zip(names, children, strict=True)]
        )
    return tuple(found)


def _output_names(structure: Any, count: int) -> list[str]:
    """The path of each output, such as "logits" or "hidden_states.2"."""
    names: list[str] = []
    pending = [("", structure)]
    while pending:
        path, spec = pending.pop()
        if spec.is_leaf():
            names.append(path if path[:1].isidentifier() else f"output{path}")
            continue
        children = spec.children()
        keys = [f"{path}.{key}".lstrip(".") for key in _keys(spec, len(children))]
        pending += reversed([*zip(keys, children, strict=True)])
    is_usable = len(set(names)) == len(names) == count
    return names if is_usable else [f"output{n}" for n in range(count)]


def _keys(spec: Any, count: int) -> Iterable[Any]:
    keys = getattr(spec.context, "_fields", None) or getattr(spec.type, "_fields", spec.context)
    if dataclasses.is_dataclass(spec.type) and keys and isinstance(keys[0], list):
        keys = keys[0]
    return keys if isinstance(keys, list | tuple) and len(keys) == count else range(count)
