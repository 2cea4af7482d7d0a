"""TVM's `tir.manifest_shared_memory_local_stage`: stage a copy to shared memory through registers.
The copy becomes two statements, so that a software pipeline can put computation between them."""

from __future__ import annotations

from dataclasses import replace

from tensorir.analysis import threads
from tensorir.ir import Allocate, Block, Body, Evaluate, For, IntImm, Load, Stmt, Store, build
from tensorir.ir.rewrite import fresh_copy
from tensorir.ir.traverse import used_buffers
from tensorir.lowering.gpu.common import PER_THREAD, copy_header

_STAGED = "tir.manifest_shared_memory_local_stage"


def through_registers(stmt: Stmt) -> Body:
    """Split a nest of constant loops around such a copy. Other statements are unchanged."""
    loops, block = list[For](), stmt
    while isinstance(block, For) and len(block.body) == 1 and isinstance(block.extent, IntImm):
        loops, block = [*loops, block], block.body[0]
    match block:
        case Block(body=(Store(predicate=None) as store,), init=(), match_buffers=()):
            is_copy = store.buffer not in used_buffers((Evaluate(store.value),))
            if not (block.annotations.get(_STAGED) and is_copy and store.value.dtype.lanes == 1):
                return (stmt,)
        case _:
            return (stmt,)
    own = [loop for loop in loops if loop.thread not in threads.TAGS]
    name, shape = f"{store.buffer.name}_local", [loop.extent for loop in own]
    registers = build.new_buffer(name, store.buffer.dtype, shape, PER_THREAD)
    cell = tuple(loop.loop_var - loop.min for loop in own)

    def half(new: Store) -> Stmt:
        nest: Stmt = replace(block, body=(new,), reads=(), writes=())
        for loop in reversed(loops):
            nest = copy_header(replace(loop, body=(nest,)))
        return fresh_copy((nest,))[0]

    fetch, put = Store(registers, cell, store.value), replace(store, value=Load(registers, cell))
    return Allocate(registers), half(fetch), half(put)
