"""Inferring the read and write regions of the blocks that a step creates or changes."""

from __future__ import annotations

from dataclasses import replace

from tensorir import arith
from tensorir.arith.block_regions import Regions, infer_regions, whole
from tensorir.ir import Binary, Block, Buffer, BufferRegion, Load, Range
from tensorir.ir.traverse import subexprs


def with_signature(block: Block) -> Block:
    """Infer a block's regions from its body. They keep their order if the buffers are the same."""

    def ordered(was: Regions, now: Regions) -> Regions:
        found = {claim.buffer: _legible(claim) for claim in now}
        order = dict.fromkeys(claim.buffer for claim in was)
        return tuple(map(found.__getitem__, order if order.keys() == found.keys() else found))

    reads, writes = infer_regions(block)
    return replace(block, reads=ordered(block.reads, reads), writes=ordered(block.writes, writes))


def with_redirected_signature(block: Block, old: Buffer, new: Buffer) -> Block:
    """Update the regions after `old` is redirected to `new`. Those of other buffers are kept."""

    def is_involved(claim: BufferRegion) -> bool:
        nodes = subexprs(*(x for span in claim.region for x in (span.min, span.extent)))
        loaded = [node.buffer for node in nodes if isinstance(node, Load)]
        return not {old, new}.isdisjoint([claim.buffer, *loaded])

    def merged(was: Regions, now: Regions) -> Regions:
        stale = {old, new} | {claim.buffer for claim in was if is_involved(claim)}
        fresh = [claim for claim in now if claim.buffer in stale]
        kept = [claim for claim in was if claim.buffer not in stale]
        at = next((n for n, claim in enumerate(was) if claim.buffer in stale), len(was))
        return (*kept[:at], *fresh, *kept[at:])

    now = with_signature(block)
    reads, writes = merged(block.reads, now.reads), merged(block.writes, now.writes)
    return replace(block, reads=reads, writes=writes)


def _legible(claim: BufferRegion) -> BufferRegion:
    if not any(map(_is_tangled, claim.region)):
        return claim
    pairs = zip(claim.region, whole(claim.buffer).region, strict=True)
    return replace(claim, region=tuple(full if _is_tangled(span) else span for span, full in pairs))


def _is_tangled(span: Range) -> bool:
    """Whether an extent, such as `T.max(0, i) - T.min(0, i) + 1` or `3 - i * 20 - j * 5`, is harder
    to read than the whole axis. TVM's parser would also rewrite it."""
    extent = span.extent
    if not (isinstance(extent, Binary) and extent.op in ("+", "-")):
        return False
    operations = [node.op for node in subexprs(extent) if isinstance(node, Binary)]
    subtracted = [c for c in arith.index_poly(extent, arith.Facts()).terms.values() if c < 0]
    is_long = len(subtracted) > 1 or operations.count("//") > 1
    return is_long or not {"min", "max", "%"}.isdisjoint(operations)
