"""What a call may do through the pointers that it is given."""

from __future__ import annotations

from collections.abc import Iterator

from tensorir.ir import HANDLE, Address, Block, Buffer, Call, Expr, IntImm, Var, calls

_MAKES_NO_ACCESS = calls.HINTS | {"tvm_access_ptr", "reinterpret"}


def escaping_pointers(node: Expr) -> Iterator[tuple[Buffer | Var, int]]:
    """For a call, each buffer or data pointer that it can reach, with a mask of READ and WRITE."""
    if isinstance(node, Call) and node.op not in _MAKES_NO_ACCESS:
        allowed = calls.READ if node.op in calls.PURE else calls.READ | calls.WRITE
        for arg in node.args:
            for target, mask in (found := list(pointer_targets(arg))):
                yield target, mask & allowed
            allowed = calls.READ if found and node.op in calls.COPIES else allowed


def pointer_targets(pointer: Expr) -> Iterator[tuple[Buffer | Var, int]]:
    pending = [(pointer, calls.READ | calls.WRITE)]
    while pending:
        node, mask = pending.pop()
        if isinstance(node, Address):
            yield node.buffer, mask
        elif isinstance(node, Var) and node.dtype is HANDLE:
            yield node, mask
        elif isinstance(node, Call) and node.op == "tvm_access_ptr":
            stated = node.args[4]
            pending.append((node.args[1], stated.value if isinstance(stated, IntImm) else mask))
        elif node.dtype is HANDLE:
            pending += [(child, mask) for child in node.children]


def claimed_mask(block: Block, view: Buffer, mask: int) -> int:
    """`mask`, narrowed by the signature of the block that matched `view`.

    Foreign code cannot be read, so here alone a signature is believed: for a tensorized block it
    comes from the intrinsic's description.
    """
    source = next((m.source.buffer for m in block.match_buffers if m.buffer is view), None)
    claims = (block.reads, calls.READ), (block.writes, calls.WRITE)
    claimed = sum(bit for regions, bit in claims if any(r.buffer is source for r in regions))
    if block.init and claimed & calls.WRITE:
        claimed |= calls.READ
    return mask & claimed if claimed else mask
