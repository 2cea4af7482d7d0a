"""Run a plan one kernel at a time from Python: to time each kernel, and in the emulator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate

from tensorir.graph.backend.plan import Place, Plan, Step
from tensorir.graph.backend.weights import Storage
from tensorir.graph.runtime.interface import Sizes
from tensorir.graph.runtime.model import Frame, aligned_zeros, typed
from tensorir.ir import Buffer, Var, integers
from tensorir.ir.arrays import Array


def calls_of(
    plan: Plan, storage: Storage, frame: Frame
) -> Iterator[tuple[Step, list[Array | int]]]:
    """Each step, with its kernel's arguments."""
    known = Sizes(frame.symbols)
    starts = [0, *accumulate(max(map(known.__getitem__, slot)) for slot in plan.slots)]
    arena = aligned_zeros(starts[-1])
    areas: dict[str, Callable[[int], tuple[Array, int]]] = {
        "input": lambda n: (frame.inputs[n].reshape(-1).view("uint8"), 0),
        "output": lambda n: (frame.outputs[n].reshape(-1).view("uint8"), 0),
        "state": lambda n: (frame.state, storage.states[n].offset),
        "weights": lambda n: (frame.weights, storage.layout.offsets[n]),
        "arena": lambda n: (arena, starts[n]),
    }

    def array(buffer: Buffer, place: Place, values: dict[Var, int]) -> Array:
        shape = [integers.evaluate(size, values) for size in buffer.shape]
        return typed(*areas[place.area](place.number), buffer.dtype, shape)

    for step in plan.steps:
        function = plan.functions[step.kernel]
        values = dict(zip(function.size_variables, known.shape(step.sizes), strict=True))
        buffers = zip(function.func.buffers, step.places, strict=True)
        arrays = [array(buffer, place, values) for buffer, place in buffers]
        yield step, [*arrays, *(values[x] for x in function.func.params if isinstance(x, Var))]
