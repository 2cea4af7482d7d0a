"""A `DeviceProgram` as JSON, without its source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensorir import ir
from tensorir.artifact.device_program import BoundsCheck, Check, DeviceProgram, HostFunction, Launch
from tensorir.artifact.nodes import TableWriter, read_table
from tensorir.target import Target


def host_part(host: HostFunction) -> ir.PrimFunc:
    """The function without the bodies of its launches, its attributes and its views."""

    def bare(body: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in body:
            if isinstance(stmt, ir.For) and stmt.id in host.launches:
                yield replace(stmt, min=ir.ZERO, extent=ir.ONE, body=())
            elif isinstance(stmt, ir.Attr):
                yield ir.If(ir.TRUE, tuple(bare(stmt.body)))  # It still opens a scope.
            elif not isinstance(stmt, ir.DeclBuffer):
                yield stmt.with_bodies([tuple(bare(inner)) for inner in stmt.bodies])

    return replace(host.func, body=tuple(bare(host.func.body)))


def to_json(program: DeviceProgram) -> dict[str, Any]:
    table, functions = TableWriter(), {}
    for name, host in program.functions.items():
        func = host_part(host)
        loops = {x.id: x for x in ir.traverse.substmts(func.body) if isinstance(x, ir.For)}
        functions[name] = {
            "func": table.add(func),
            "written": sorted(host.written),
            "alignments": [[table.add(data), size] for data, size in host.alignments.items()],
            "launches": [
                {
                    "loop": table.add(loops[loop]),
                    "kernel": launch.kernel,
                    "grid": [table.add(extent) for extent in launch.grid],
                    "block": launch.block,
                    "dynamic_shared_bytes": table.add(launch.dynamic_shared_bytes),
                    "static_shared_bytes": launch.static_shared_bytes,
                    "args": [table.add(arg) for arg in launch.args],
                    "reports": launch.reports,
                }
                for loop, launch in host.launches.items()
            ],
        }
    checks = [[str(check), isinstance(check, BoundsCheck)] for check in program.checks]
    return {"nodes": table.rows, "functions": functions, "entry": program.entry, "checks": checks}


def from_json(stored: Mapping[str, Any], target: Target, source: str) -> DeviceProgram:
    nodes = read_table(stored["nodes"])

    def launch(x: Mapping[str, Any]) -> Launch:
        return Launch(
            x["kernel"],
            tuple(nodes[row] for row in x["grid"]),
            tuple(x["block"]),
            nodes[x["dynamic_shared_bytes"]],
            x["static_shared_bytes"],
            tuple(nodes[row] for row in x["args"]),
            x["reports"],
        )

    functions = {
        name: HostFunction(
            nodes[host["func"]],
            {nodes[x["loop"]].id: launch(x) for x in host["launches"]},
            frozenset(host["written"]),
            {nodes[row]: size for row, size in host["alignments"]},
        )
        for name, host in stored["functions"].items()
    }
    checks = tuple((BoundsCheck if bounds else Check)(text) for text, bounds in stored["checks"])
    return DeviceProgram(target, source, functions, stored["entry"], checks)
