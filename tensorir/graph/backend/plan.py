"""The plan of a model: its distinct kernels, the steps that call them, and where each value is."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.graph.backend import kernels, recipes
from tensorir.graph.backend.fusion import Group, fuse, widens_integers
from tensorir.graph.backend.kernels import Function
from tensorir.graph.backend.layouts import choose_orders
from tensorir.graph.backend.memory import plan_arena
from tensorir.graph.ir.operators import Elementwise, FuncCall, Source, State
from tensorir.graph.ir.queries import is_free, is_reshape
from tensorir.graph.ir.sizes import Size, as_poly, as_size
from tensorir.graph.ir.values import Graph, Value, in_order
from tensorir.graph.passes.rewriting import replaced, with_operands
from tensorir.ir import PrimFunc, Var, structural_equal, structural_hash


class Place(NamedTuple):
    """`number` counts inputs, outputs, states, constants, or the slots of the arena."""

    area: Literal["input", "output", "state", "weights", "arena"]
    number: int


class Step(NamedTuple):
    kernel: str
    places: tuple[Place, ...]  # one for each buffer of the kernel
    sizes: tuple[Size, ...]
    origin: str


@dataclass(frozen=True)
class Plan:
    functions: Mapping[str, Function]
    steps: Sequence[Step]
    slots: Sequence[
        Sequence[Size]
    ]  # of the arena: the distinct sizes in bytes of each one's values


class Stored(NamedTuple):
    """The values in the areas "weights" and "state". A plan does not keep their arrays alive."""

    constants: Sequence[Value]
    states: Sequence[Value]


class _Call(NamedTuple):
    """A step before memory is assigned."""

    function: Function
    values: list[Value]  # one for each buffer
    results: list[Value]
    overwritten: dict[Value, Value]  # a result -> the value that it starts as


def make_plan(graph: Graph) -> tuple[Plan, Stored]:
    updated = [target for target, _ in graph.updates]
    graph = _with_dense_results(_with_dense_operands(_with_own_widening(graph)))
    values = in_order(graph.results, lambda x: x.is_constant)
    dense = {x.source for x in graph.results}
    dense |= {
        x.source for value in values if isinstance(value.op, FuncCall) for x in value.operands
    }
    groups = fuse(graph.results, dense)
    orders = choose_orders(groups, dense)
    fused = [group for group in groups if not isinstance(group.root.op, FuncCall)]
    described = recipes.generalized([recipes.describe(x, orders) for x in fused])
    instances, planner = dict(zip(fused, described, strict=True)), _Planner(graph)
    for group in groups:
        if group in instances:
            planner.calls.append(planner.fused_call(instances[group], group.root))
        else:
            planner.add_program(group.root)
    return planner.plan(updated)


def _copy(value: Value) -> Value:
    """A copy that is made in every call, even of a constant."""
    return Value(Elementwise("copy"), (value,), value.shape, value.dtype, origin=value.origin)


def _is_dense(value: Value) -> bool:
    return (value.source is value or is_reshape(value)) and not is_free(value)


def _with_own_widening(graph: Graph) -> Graph:
    """Each product of integers widens its input itself, even if others read the same input, so that
    the planner can see that it is narrow."""

    def duplicate(value: Value) -> Value:
        if value.is_constant or not widens_integers(value.source):
            return value
        return replace(value, operands=(duplicate(value.operands[0]), *value.operands[1:]))

    values = in_order(graph.results, lambda x: x.is_constant)
    products = (x for x in values if x.op.kind == "anchor" and x.dtype.is_integer)
    changed = {x: with_operands(x, [duplicate(x.operands[0]), x.operands[1]]) for x in products}
    return replaced(graph, changed) if changed else graph


def _with_dense_operands(graph: Graph) -> Graph:
    """A program takes whole row-major arrays."""
    copies: dict[Value, Value] = {}
    changed = {}
    for value in in_order(graph.results, lambda x: x.is_constant):
        if isinstance(value.op, FuncCall) and not all(map(_is_dense, value.operands)):
            operands = (
                x if _is_dense(x) else copies.setdefault(x, _copy(x)) for x in value.operands
            )
            changed[value] = with_operands(value, [*operands])
    return replaced(graph, changed) if changed else graph


def _with_dense_results(graph: Graph) -> Graph:
    """Each result is a whole array that a kernel writes, and that is no other result."""
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        source = value.source
        is_computed = not (source.is_constant or isinstance(source.op, Source))
        found = value if is_computed and _is_dense(value) and source not in taken else _copy(value)
        taken.add(found.source)
        return found

    updates = tuple((x, own(new)) for x, new in graph.updates if new is not x and 0 not in x.shape)
    outputs = tuple((name, own(value)) for name, value in graph.outputs)
    return Graph(graph.inputs, outputs, updates, graph.counts, graph.conditions)


class _Names:
    """Gives one name to functions that are structurally equal."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._known: dict[PrimFunc, str] = {}
        self._by_hash: dict[int, list[PrimFunc]] = defaultdict(list)
        self._counts = Counter[str]()

    def of(self, function: Function) -> str:
        if (func := function.func) not in self._known:
            alike = self._by_hash[structural_hash(func)]
            if twin := next((x for x in alike if structural_equal(x, func)), None):
                return self._known.setdefault(func, self._known[twin])
            alike.append(func)
            # The names become symbols, which must differ within their first 33 ASCII characters.
            stem = re.sub(r"\W", "_", func.name, flags=re.ASCII)[:26].rstrip("_") or "kernel"
            self._counts[stem] += 1
            name = self._known[func] = f"{stem}_{self._counts[stem]}"
            self.functions[name] = function.named(name)
        return self._known[func]


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.calls = graph, list[_Call]()
        self._functions: dict[recipes.Recipe, Function] = {}
        self._programs: dict[Hashable, _Call] = {}

    def fused_call(self, instance: recipes.Instance, result: Value) -> _Call:
        if (function := self._functions.get(instance.recipe)) is None:
            function = self._functions[instance.recipe] = kernels.recipe_function(instance.recipe)
        values = [*(instance.arguments[node] for node in function.nodes), result]
        if instance.counts:
            known: dict[Var, Poly] = {x: Poly.of(count) for x, count in instance.counts.items()}
            passed = (arith.substitute(as_poly(x), known, Facts()) for x in function.sizes)
            function = function._replace(sizes=tuple(map(as_size, passed)))
        return _Call(function, values, [result], {})

    def _copy_call(self, value: Value, result: Value) -> _Call:
        copy = _copy(value)
        return self.fused_call(recipes.describe(Group(copy, {copy}), {}), result)

    def add_program(self, value: Value) -> None:
        """The results of one call are separate values, of which some may be unused."""
        op = value.op
        assert isinstance(op, FuncCall)
        if (call := self._programs.get(key := (op.func, value.operands))) is None:
            given = {n: x.source for n, x in zip(op.given, value.operands, strict=True)}
            made = {n: Value(op, (), shape, op.func.buffers[n].dtype) for n, shape in op.written}
            values = [made.get(n) or given[n] for n in range(len(op.func.params))]
            starts = {made[n]: given[n] for n in made if n in given}
            call = _Call(kernels.program_function(op), values, [*made.values()], starts)
            self.calls.append(self._programs.setdefault(key, call))
        unused = call.values[op.result]
        call.values[op.result] = call.results[call.results.index(unused)] = value
        if unused in call.overwritten:
            call.overwritten[value] = call.overwritten.pop(unused)

    def plan(self, updated: Sequence[Value]) -> tuple[Plan, Stored]:
        graph = self.graph
        calls, owner = self._in_place()
        for target, new in graph.updates:
            if owner.get(new.source) is not target:
                calls.append(self._copy_call(new.source, target))
        calls = [call for call in calls if any(0 not in x.shape for x in call.results)]
        places = {x: Place("input", n) for n, x in enumerate(graph.tensor_inputs)}
        for number, (_, value) in enumerate(graph.outputs):
            places[owner.get(value.source, value.source)] = Place("output", number)
        lives: dict[Value, range] = {}
        for position, call in enumerate(calls):
            for value in (owner.get(x, x) for x in call.values):
                lives[value] = range(
                    lives[value].start if value in lives else position, position + 1
                )
        states = [x for x in dict.fromkeys((*lives, *updated)) if isinstance(x.op, State)]
        constants = [x for x in lives if x.is_constant]
        places |= {x: Place("state", n) for n, x in enumerate(states)}
        places |= {x: Place("weights", n) for n, x in enumerate(constants)}
        arena = plan_arena({x: life for x, life in lives.items() if x not in places})
        places |= {x: Place("arena", slot) for x, slot in arena.slot_of.items()}

        names, steps = _Names(), []
        for function, values, results, _ in calls:
            where = tuple(places[owner.get(x, x)] for x in values)
            steps.append(Step(names.of(function), where, function.sizes, results[0].origin))
        return Plan(names.functions, steps, arena.slots), Stored(constants, states)

    def _successors(self) -> dict[Value, Value]:
        """The values whose memory a result that starts as them may take over, and those results."""
        last_use = {
            x: n
            for n, call in enumerate(self.calls)
            for x in (*call.values, *call.overwritten.values())
        }
        last_use |= {x.source: len(self.calls) for x in self.graph.results}
        successor = {
            start: result
            for position, call in enumerate(self.calls)
            for result, start in call.overwritten.items()
            if last_use[start] == position
            and start not in call.values
            and [*call.overwritten.values()].count(start) == 1
        }
        updates = {target: new.source for target, new in self.graph.updates}
        for start in [x for x in successor if x.is_constant or isinstance(x.op, Source)]:
            end = start
            while end in successor:
                end = successor[end]
            if updates.get(start) is not end:  # Only a value that is to be updated may be changed.
                del successor[start]
        return successor

    def _in_place(self) -> tuple[list[_Call], dict[Value, Value]]:
        """The calls, with a copy before each update that cannot be made in place; and for each
        value that took over another's memory, the first value that was in it."""
        successor, calls, owner = self._successors(), [], dict[Value, Value]()
        for call in self.calls:
            for result, start in call.overwritten.items():
                if successor.get(start) is result:
                    owner[result] = owner.get(start, start)
                else:
                    calls.append(self._copy_call(start, result))
            calls.append(call)
        return calls, owner
