"""Skew a nest that has no parallel loop, so that a GPU can run each hyperplane at once."""

from __future__ import annotations

from tensorir.analysis.polyhedra.graph import DependenceGraph
from tensorir.analysis.polyhedra.schedules import write_schedule
from tensorir.arith import Poly, variable
from tensorir.auto.sketch import Sketch
from tensorir.errors import ScheduleError
from tensorir.ir import For, Var
from tensorir.schedule.primitives.affine_schedule import modelled


def skew_to_wavefront(sketch: Sketch, top: For) -> list[For]:
    """The sum of some permutable dimensions carries all that they do. Returns the new nests."""
    depth = len(sketch.program.ancestors(top))
    with modelled(sketch.program, [top]) as model:
        graph = DependenceGraph.of(model)
        band = graph.band() if len(graph.components()) == 1 else []
        if len(band) < 2:
            raise ScheduleError("no two of its loops are permutable")
        parts = []
        for piece in graph.pieces:
            values = [dimension[piece] for dimension in band]
            time = [("wave", sum(values, Poly.of(0))), *(("", value) for value in values[1:])]
            written = piece.statement.site.time[len(model.outside.time) :]
            time += (("", variable(x) if isinstance(x, Var) else Poly.of(x)) for x in written)
            parts.append((piece.statement, piece.guard, time))
        text = write_schedule(model, parts)
    blocks = sketch.sch.apply_affine_schedule([sketch.handle(top)], text)
    tops = dict.fromkeys(sketch.program.paths[block.id][depth] for block in blocks)
    if not all(isinstance(stmt, For) for stmt in tops):
        raise ScheduleError("its wavefront is under a condition")
    return [stmt for stmt in tops if isinstance(stmt, For)]
