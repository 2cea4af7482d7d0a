"""Finding blocks and loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tensorir.analysis.accesses import Access
from tensorir.analysis.dependences import is_written_before
from tensorir.errors import ScheduleError, did_you_mean, suggest
from tensorir.ir import Block, Body, Buffer, For, Var
from tensorir.ir.traverse import variables
from tensorir.schedule.program import Edit, Program


def find_block(program: Program, name: str) -> Block:
    outline = program.outline
    near = (x for part in outline.parts if name in part.block_names for x in part.stmts)
    found = [x for x in (outline.root, *near) if isinstance(x, Block) and x.name_hint == name]
    if not found:
        blocks = [path[-1] for path in program.paths.values() if isinstance(path[-1], Block)]
        names = [block.name_hint for block in blocks]
        listing = ", ".join(f'"{known}"' for known in names[:12])
        if len(names) > 12:
            listing += ", ..."
        hint = did_you_mean(name, names) or (names and f"Its blocks are {listing}.") or ""
        raise ScheduleError(f'{program.func.name} has no block "{name}"', hint=hint)
    # Every other block can be found from the root, so the root keeps a name that it shares.
    if len(found) > 1 and program.func.body != (found[0],):
        hint = "Use the handle that was returned when the block was created, or get_child_blocks."
        program.refuse(f'{len(found)} blocks are named "{name}"', *found, hint=hint)
    return found[0]


def get_block(program: Program, name: str, func_name: str | None) -> Edit:
    return Edit(program, find_block(program, name))


def sizes(program: Program) -> list[Var]:
    """The symbolic sizes and the integer parameters."""
    parts = (p.layout if isinstance(p, Buffer) else (p,) for p in program.func.params)
    return [var for var in variables(*itertools.chain(*parts)) if var.is_index]


def get_size(program: Program, size_name: str, func_name: str | None) -> Edit:
    known = {var.name: var for var in sizes(program)}
    if size_name not in known:
        cause = f'{program.func.name} has no symbolic size "{size_name}"'
        raise ScheduleError(cause, hint=suggest(size_name, known))
    return Edit(program, known[size_name])


def get_loops(program: Program, block: Block) -> Edit:
    return Edit(program, program.loops(block))


def child_blocks(body: Body) -> list[Block]:
    found = []
    for stmt in body:
        if isinstance(stmt, Block):
            found.append(stmt)
        else:
            found += [block for inner in stmt.bodies for block in child_blocks(inner)]
    return found


def get_child_blocks(program: Program, block_or_loop: Block | For) -> Edit:
    return Edit(program, [block for body in block_or_loop.bodies for block in child_blocks(body)])


def blocks_making(accesses: Iterable[Access], scope: Block) -> list[Block]:
    """The child blocks of a scope that contain the accesses."""
    found = []
    for access in accesses:
        if scope in access.site.path:
            below = access.site.path[access.site.path.index(scope) + 1 :]
            found += [stmt for stmt in below if isinstance(stmt, Block)][:1]
    return list(dict.fromkeys(found))


def _neighbours(program: Program, block: Block, producers: bool) -> list[Block]:
    mine = program.accesses_in(block)
    found = [
        other
        for access in mine
        if producers or access.is_write
        for other in (
            program.writes_to({access.memory}) if producers else program.memories[access.memory]
        )
        if not other.under(block) and is_written_before(other, access) == producers
    ]
    return blocks_making(found, program.scope(block))


def get_producers(program: Program, block: Block) -> Edit:
    return Edit(program, _neighbours(program, block, producers=True))


def get_consumers(program: Program, block: Block) -> Edit:
    return Edit(program, _neighbours(program, block, producers=False))


def get_output_blocks(program: Program, scope_block: Block) -> Edit:
    depth = len(program.site(scope_block).time)
    visible = [a for a in program.accesses if a.is_write and a.memory.born < depth]
    return Edit(program, blocks_making(visible, scope_block))
