"""Converts operations to a function with one block per operation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorir.analysis.scoping import stray_name
from tensorir.arith.block_regions import with_signature
from tensorir.errors import TensorIRError
from tensorir.ir import (
    ONE,
    ZERO,
    Bind,
    Block,
    Body,
    Buffer,
    Expr,
    For,
    IterVar,
    Load,
    PrimFunc,
    Range,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import Substitution
from tensorir.ir.traverse import variables
from tensorir.te.tensors import Operation, Tensor
from tensorir.te.values import Value, Variable


class Step(NamedTuple):
    """An operation as scheduled, whose inputs and outputs may have been replaced by caches."""

    op: Operation
    outputs: Sequence[Tensor]
    redirected: Mapping[Tensor, Tensor]
    scope: str = "global"

    @property
    def inputs(self) -> list[Tensor]:
        return [self.redirected.get(tensor, tensor) for tensor in self.op.input_tensors]


def plain_step(op: Operation) -> Step:
    return Step(op, op._outputs, {})


def in_order(ops: Iterable[Operation], step_of: Callable[[Operation], Step]) -> list[Operation]:
    """The operations and everything that they read, in topological order."""
    done: dict[Operation, None] = {}
    pending = [(op, False) for op in reversed(list(ops))]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            pending += (op, True), *((x.op, False) for x in reversed(step_of(op).inputs))
    return list(done)


def create_prim_func(ops: Sequence[Tensor | Variable]) -> PrimFunc:
    """Create a function with these parameters. Any other tensor becomes a temporary."""
    tensors = [x for x in checked_arguments(ops) if isinstance(x, Tensor)]
    steps = map(plain_step, in_order((tensor.op for tensor in tensors), plain_step))
    return function_of(list(steps), ops, "main")[0]


def checked_arguments(args: object) -> Sequence[Tensor | Variable]:
    if not isinstance(args, tuple | list):
        raise TensorIRError(f"expected a list of tensors, such as [A, B, C], but got {args!r}")
    for position, arg in enumerate(args):
        if not isinstance(arg, Tensor) and type(arg) is not Variable:
            raise TensorIRError(f"a parameter must be a tensor or a te.var, but one is {arg!r}")
        if any(arg is other for other in args[:position]):
            raise TensorIRError(f"{arg.name} is listed twice in the parameters")
    return args


def function_of(
    steps: Sequence[Step], args: Sequence[Tensor | Variable], name: str
) -> tuple[PrimFunc, list[list[str]]]:
    """Return the function, and the names of each step's blocks."""
    given = {arg for arg in args if isinstance(arg, Tensor)}
    buffers = {tensor._buffer: _fresh(tensor, "global") for tensor in given}
    temporaries, taken = [], {"root"}
    for step in steps:
        for tensor in (tensor for tensor in step.outputs if tensor not in given):
            if not step.op.body:
                raise TensorIRError(f"{tensor.name} is read, but is not among the parameters")
            temporaries.append(buffers.setdefault(tensor._buffer, _fresh(tensor, step.scope)))
    body: list[Stmt] = []
    names = []
    for step in steps:
        sources = {
            old._buffer: buffers[new._buffer]
            for old, new in zip(step.op.input_tensors, step.inputs, strict=True)
        }
        outputs = [buffers[tensor._buffer] for tensor in step.outputs]
        count = len(step.op.body)
        groups = [range(count)] if step.op._fold else [range(n, n + 1) for n in range(count)]
        stems = [step.op.name] if len(groups) == 1 else [output.name for output in outputs]
        names.append([_unique(stem, taken) for stem in stems[: len(groups)]])
        for group, label in zip(groups, names[-1], strict=True):
            body += _nest(step.op, group, outputs, sources, label)
    params = tuple(buffers[x._buffer] if isinstance(x, Tensor) else x._var for x in args)
    root = Block("root", (), tuple(body), alloc_buffers=tuple(temporaries))
    func = PrimFunc(name, params, (root,), {"global_symbol": name, "tir.noalias": True})
    _require_defined(func)
    return func, names


def _fresh(tensor: Tensor, scope: str) -> Buffer:
    return build.new_buffer(tensor.name, tensor.dtype, tensor._buffer.shape, scope)


def _unique(stem: str, taken: set[str]) -> str:
    candidates = (f"{stem}_{n}" if n else stem for n in range(len(taken) + 1))
    name = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(name)
    return name


def _nest(
    op: Operation,
    group: range,
    outputs: Sequence[Buffer],
    sources: Mapping[Buffer, Buffer],
    name: str,
) -> Body:
    axes = *op.axis, *op.reduce_axis
    loops = {axis: Var(axis.name, axis.dtype) for axis in axes}
    iterators = {axis._var: Var(f"v_{axis.name}", axis.dtype) for axis in axes}
    inside = Substitution(iterators, sources)
    outside = Substitution({axis._var: var for axis, var in loops.items()})
    cell = tuple(iterators[axis._var] for axis in op.axis)

    def stores(values: Iterable[Expr]) -> Body:
        return tuple(Store(outputs[n], cell, x) for n, x in zip(group, values, strict=True))

    init: Body = ()
    if fold := op._fold:
        init = stores(inside.expr(start._expr) for start in fold.starts)
        old = [Value(Load(output, cell)) for output in outputs]
        values = [inside.expr(new._expr) for new in fold.combine(old, fold.terms)]
        # Each new value is computed from the old ones, before any is stored.
        lets = [
            Bind(Var(f"v_{x.name}", x.dtype, is_data=True), new)
            for x, new in zip(outputs, values, strict=True)
        ]
        body = stores(values) if len(values) == 1 else (*lets, *stores(let.var for let in lets))
    else:
        body = stores(inside.expr(op.body[n]._expr) for n in group)
    iter_vars = tuple(
        IterVar(
            iterators[axis._var],
            Range(outside.expr(axis._start), outside.expr(axis._extent)),
            "reduce" if axis._reduces else "spatial",
            loops[axis],
        )
        for axis in axes
    ) or (IterVar(Var("vi"), Range(ZERO, ONE), "spatial", ZERO),)
    nest: Stmt = with_signature(Block(name, iter_vars, body, init, annotations=op._annotations))
    for axis in reversed(axes):
        nest = For(loops[axis], outside.expr(axis._start), outside.expr(axis._extent), (nest,))
    return (nest,)


def _require_defined(func: PrimFunc) -> None:
    bare = {size for buffer in func.buffers for size in buffer.shape} | set(func.params)
    sizes = variables(*(size for buffer in func.buffers for size in buffer.shape))
    strays = [*(var for var in sizes if var not in bare), stray_name(func)]
    if (stray := strays[0]) is not None:
        raise TensorIRError(
            f"the variable {stray.name} is never bound to a value",
            hint="A te.var must be a parameter, or a dimension of one. A reduce axis must be "
            "named in the `axis` of the reduction that uses it.",
        )
