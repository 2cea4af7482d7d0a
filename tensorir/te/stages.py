"""TVM's older scheduling API, in which each operation has a stage that controls its loops.

A stage only records its steps, so the order of calls on different stages does not matter. `lower`
applies the recorded steps to a `Schedule`, which checks each one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tensorir.errors import ScheduleError, TensorIRError
from tensorir.ir import ZERO, IntImm
from tensorir.schedule import BlockRV, Schedule
from tensorir.te.blocks import Step, in_order, plain_step
from tensorir.te.tensors import Axis, Operation, Tensor, axes_over
from tensorir.te.values import as_size


class Request(NamedTuple):
    """A call of a primitive on the loops of `axes`. The loops that it returns become `results`."""

    primitive: str
    axes: Sequence[Axis]
    arguments: tuple[object, ...] = ()
    results: Sequence[Axis] = ()


@dataclass(frozen=True)
class ThreadAxis:
    tag: str


def thread_axis(dom: object = None, tag: str = "", name: str = "") -> ThreadAxis:
    """A GPU thread axis, such as "threadIdx.x". An optional leading range is ignored."""
    tag = dom if isinstance(dom, str) else tag
    if not tag or not isinstance(tag, str):
        raise TensorIRError('te.thread_axis needs a tag, such as "threadIdx.x"')
    return ThreadAxis(tag)


class Stage:
    def __init__(self, op: Operation, scope: str = "global") -> None:
        self._step = plain_step(op)._replace(scope=scope)
        self._leaves = [*op.axis, *op.reduce_axis]
        self._place: tuple[Stage, Axis] | Literal["root", "inline"] = "root"
        self._shaping: list[Request] = []
        self._marks: dict[Axis, Request] = {}
        self._hints: list[tuple[str, Callable[[Schedule, BlockRV], object]]] = []  # by name

    @property
    def op(self) -> Operation:
        return self._step.op

    @property
    def leaf_iter_vars(self) -> list[Axis]:
        """The current loops, outermost first."""
        return list(self._leaves)

    def split(
        self, parent: Axis, factor: object = None, nparts: object = None
    ) -> tuple[Axis, Axis]:
        """Split into outer and inner axes. `factor` is the inner extent, `nparts` the outer."""
        if (factor is None) == (nparts is None):
            raise ScheduleError("split takes either a factor or nparts")
        size = as_size(nparts if factor is None else factor, "a split factor")
        if not isinstance(size, IntImm) or size.value < 1:
            raise ScheduleError(f"a split factor must be a positive number, but is {size}")
        factors = [size.value, None] if factor is None else [None, size.value]
        outer, inner = self._replace([parent], [f"{_name(parent)}.outer", f"{_name(parent)}.inner"])
        self._shaping.append(Request("split", [parent], (factors,), [outer, inner]))
        return outer, inner

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: object, y_factor: object
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Split both axes, and return them in their new order: both outer, then both inner."""
        self._positions([x_parent, y_parent])
        (xo, xi), (yo, yi) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(xo, yo, xi, yi)
        return xo, yo, xi, yi

    def fuse(self, *args: Axis) -> Axis:
        positions = self._positions(args)
        axes = [self._leaves[position] for position in sorted(positions)]
        if not axes or max(positions) - min(positions) >= len(axes):
            raise ScheduleError(f"the axes to fuse must be adjacent in {self._leaves}")
        (fused,) = self._replace(axes, [".".join([*map(_name, axes), "fused"])])
        self._shaping.append(Request("fuse", axes, results=[fused]))
        return fused

    def reorder(self, *args: Axis) -> None:
        for position, axis in zip(sorted(self._positions(args)), args, strict=True):
            self._leaves[position] = axis
        self._shaping.append(Request("reorder", args))

    def parallel(self, var: Axis) -> None:
        self._mark(var, "parallel")

    def vectorize(self, var: Axis) -> None:
        self._mark(var, "vectorize")

    def unroll(self, var: Axis) -> None:
        self._mark(var, "unroll")

    def bind(self, ivar: Axis, thread_ivar: ThreadAxis) -> None:
        if not isinstance(thread_ivar, ThreadAxis):
            raise ScheduleError(f'bind takes a te.thread_axis("threadIdx.x"), not {thread_ivar!r}')
        self._mark(ivar, "bind", thread_ivar.tag)

    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """In each iteration of another stage's axis, compute the region that it reads."""
        if not isinstance(parent, Stage) or parent is self:
            raise ScheduleError(f"compute_at takes another stage, such as s[C], not {parent!r}")
        self._positions([])
        parent._positions([scope])
        self._place = parent, scope

    def compute_inline(self) -> None:
        self._positions([])
        self._place = "inline"

    def compute_root(self) -> None:
        self._place = "root"

    def set_scope(self, scope: str) -> None:
        self._step = self._step._replace(scope=scope)

    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pad so that the stride of an axis of `op.axis` equals `offset` modulo `factor`."""
        if axis not in self.op.axis:
            raise ScheduleError(f"storage_align takes one of {list(self.op.axis)}, not {axis!r}")
        args = 0, self.op.axis.index(axis), factor, offset
        self._hints.append(("storage_align", lambda sch, block: sch.storage_align(block, *args)))

    def double_buffer(self) -> None:
        args = "double_buffer_scope", 0
        self._hints.append(("double_buffer", lambda sch, block: sch.annotate(block, *args)))

    def _mark(self, axis: Axis, primitive: str, *args: str) -> None:
        self._positions([axis])
        self._marks[axis] = Request(primitive, [axis], args)

    def _positions(self, axes: Sequence[Axis]) -> list[int]:
        if not self.op.body:
            kind = "placeholder" if self.op.is_placeholder else "scan"
            raise ScheduleError(f"{self.op.name} is a {kind}, and has no loops of its own")
        for axis in axes:
            if not isinstance(axis, Axis) or axis not in self._leaves:
                raise ScheduleError(
                    f"{axis!r} is not one of the current loops of {self.op.name}: {self._leaves}",
                    hint="split and fuse replace their axes, and cache_write moves the reduce axes "
                    "to the cache's stage.",
                )
        if len(set(axes)) < len(axes):
            raise ScheduleError(f"an axis is given twice: {list(axes)}")
        return [*map(self._leaves.index, axes)]

    def _replace(self, axes: Sequence[Axis], names: Sequence[str]) -> list[Axis]:
        first = min(self._positions(axes))
        if marked := [axis for axis in axes if axis in self._marks]:
            cause = f"{marked[0].name} is already marked by {self._marks[marked[0]].primitive}"
            raise ScheduleError(cause, hint="Split and fuse first.")
        new = [Axis(name, ZERO, ZERO, any(axis._reduces for axis in axes)) for name in names]
        self._leaves[first : first + len(axes)] = new
        return new

    def __repr__(self) -> str:
        return f"<stage {self.op.name}: {', '.join(map(_name, self._leaves))}>"


def _name(axis: object) -> str:
    return axis.name if isinstance(axis, Axis) else repr(axis)


class StageSchedule:
    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = list(outputs)
        self._stages = {op: Stage(op) for op in in_order(outputs, plain_step)}

    @property
    def stages(self) -> list[Stage]:
        """The stages, in topological order."""
        return [self._stages[op] for op in in_order(self.outputs, lambda op: self[op]._step)]

    def __getitem__(self, key: object) -> Stage:
        op = key.op if isinstance(key, Tensor) else key
        found = (s for first, s in self._stages.items() if op is first or op is s.op)
        known = self._stages.get(op) if isinstance(op, Operation) else None
        if (stage := known or next(found, None)) is None:
            raise ScheduleError(f"{key!r} is not part of this schedule")
        return stage

    def cache_read(
        self, tensor: Tensor, scope: str, readers: Sequence[Tensor | Operation] | Tensor | Operation
    ) -> Tensor:
        """Create a copy of a tensor, and redirect the readers to it."""
        stages = [self[x] for x in (readers if isinstance(readers, tuple | list) else [readers])]
        for stage in stages:
            if not any(tensor is read for read in stage._step.inputs):
                raise ScheduleError(f"{stage.op.name} does not read {tensor!r}")
        if not stages:
            raise ScheduleError("cache_read needs at least one reader")
        axes = axes_over(tensor._buffer.shape, [f"ax{n}" for n in range(tensor.ndim)])
        op = Operation(f"{tensor.name}_{scope}", axes, (tensor(*axes),), (tensor.dtype,))
        self._stages[op] = Stage(op, scope)
        for stage in stages:
            step = stage._step
            pairs = zip(step.op.input_tensors, step.inputs, strict=True)
            redirected = {old: op.output(0) if now is tensor else now for old, now in pairs}
            stage._step = step._replace(redirected=redirected)
        return op.output(0)

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Tensor | list[Tensor]:
        """Move the computation to a new tensor. The original stage then only copies from it."""
        stage = self[tensor[0] if isinstance(tensor, tuple | list) and tensor else tensor]
        stage._positions([])
        old = stage.op
        if stage._shaping or stage._marks:
            cause = f"cache_write must come before the other steps on {old.name}"
            raise ScheduleError(cause)
        op = replace(old, name=f"{old.name}_{scope}")
        cache = self._stages[op] = Stage(op, scope)
        cache._step = cache._step._replace(redirected=stage._step.redirected)
        copy = Operation(old.name, old.axis, tuple(x(*old.axis) for x in op._outputs), old._dtypes)
        stage._step = Step(copy, stage._step.outputs, {}, stage._step.scope)
        stage._leaves = list(old.axis)
        return list(op._outputs) if isinstance(tensor, tuple | list) else op.output(0)


def create_schedule(ops: Operation | Sequence[Operation]) -> StageSchedule:
    """Create a schedule with a stage for each of these operations and all their producers."""
    outputs = []
    for given in ops if isinstance(ops, tuple | list) else [ops]:
        if not isinstance(given, Operation | Tensor):
            raise ScheduleError(f"create_schedule takes operations, such as C.op, not {given!r}")
        outputs.append(given.op if isinstance(given, Tensor) else given)
    return StageSchedule(outputs)
