"""Steps that make GPU kernels: threads, cooperative fetches, on-chip scopes and pipelines."""

from dataclasses import replace

from support.fuzz.choices import WEIGHTS, Chooser
from support.fuzz.steps import step
from support.fuzz.survey import is_bound
from tensorir import ir
from tensorir.ir.traverse import substmts

GPU_WEIGHTS = {
    **{name: weight / 6 for name, weight in WEIGHTS.items()},
    **{"launch": 8, "fetch": 9, "fuse_producer": 8, "write_back": 5, "share_loop": 5},
    **{"pipeline": 5, "on_chip": 2},
}


def _is_in_kernel(block):
    return any(loop.node.thread for loop in block.loops)


class GpuChooser(Chooser):
    """All the kernels of one schedule have the same threads, as they must if they are to merge."""

    def __init__(self, sch, rng):
        super().__init__(sch, rng)
        self.threads = {"threadIdx.x": rng.choice([2, 2, 3, 4, 4, 8, 32, 40])}
        if self.chance(0.4):
            self.threads = {"threadIdx.y": rng.choice([2, 3]), **self.threads}

    @property
    def weights(self):
        has_kernel = any(map(is_bound, substmts(self.sch.mod["main"].body)))
        return GPU_WEIGHTS | ({} if has_kernel else {"launch": 150})

    def spread(self, block, position, outer=(), vector=False):
        """Split a loop among the threads, inside more parts that are bound to `outer`."""
        tags = [*outer, *self.threads]
        factors = [self.threads.get(tag, 2) for tag in tags] + [self.rng.choice([1, 2, 4])]
        loop = self.pick(block.loops[position : position + 1])
        is_grid = tags[0].startswith("block")
        yield step("split", loop.code, factors=[None, *factors[is_grid:]])
        parts = self.again(block).loops[position + (not is_grid) :]
        for part, tag in zip(parts, tags, strict=False):
            yield step("bind", part.code, tag)
        if vector and self.chance(0.6):
            yield step("vectorize", parts[len(tags)].code)

    def own_loop(self, block):
        """Fuse the serial loops that end a block's nest; the position of the result."""
        loops = self.again(block).loops
        own = []
        while loops and loops[-1].node.kind == "serial" and len(loops[-1].node.body) == 1:
            own, loops = [loops[-1], *own], loops[:-1]
        self.pick(own)
        own = own[-2:]
        if len(own) > 1 and self.chance(0.7):
            yield step("fuse", *(loop.code for loop in own))
        return len(self.again(block).loops) - 1

    def cooperate(self, block):
        position = yield from self.own_loop(block)
        yield from self.spread(self.again(block), position, vector=True)

    def launch(self):
        free = [block for block in self.blocks if block.loops and not _is_in_kernel(block)]
        block = self.pick(free[-1:] if self.chance(0.7) else free)
        if self.chance(0.4):
            yield step("bind", block.loops[0].code, "blockIdx.x")
            yield from self.spread(self.again(block), 1, ["vthread.x"] * self.chance(0.3))
        else:
            outer = ["blockIdx.x", *["vthread.x"] * self.chance(0.3)]
            yield from self.spread(block, 0, outer, vector=len(block.loops) == 1)

    def share_loop(self):
        block = self.block(lambda block: _is_in_kernel(block) and block.reduces)
        loop = self.pick(block.loops, lambda loop: loop.is_reduce and not loop.node.thread)
        yield from self.spread(block, block.loops.index(loop))

    def newest(self, before):
        known = {block.node.id for block in before}
        return self.pick(block for block in self.blocks if block.node.id not in known)

    def fetch(self):
        block, position, _ = self.access("read", lambda block, _: _is_in_kernel(block))
        scope, before = (
            self.rng.choice(["shared"] * 4 + ["shared.dyn", "local", "warp"]),
            self.blocks,
        )
        yield step("cache_read", block.code, position, scope)
        copy = self.newest(before)
        yield step("compute_at", copy.code, self.pick(self.again(block).loops).code)
        if self.chance(0.2 if scope == "local" else 0.8):
            yield from self.cooperate(copy)

    def write_back(self):
        block, position, _ = self.access("write", lambda block, _: _is_in_kernel(block))
        scope, before = self.rng.choice(["local", "local", "shared"]), self.blocks
        yield step("cache_write", block.code, position, scope)
        copy = self.newest(before)
        loop = self.pick(self.again(block).loops, lambda loop: not loop.is_reduce)
        yield step("reverse_compute_at", copy.code, loop.code)
        if self.chance(0.4):
            yield from self.cooperate(copy)

    def fuse_producer(self):
        producer, consumer = self.producer_and_consumer(
            lambda a, b: _is_in_kernel(b) and not _is_in_kernel(a)
        )
        yield self._move("compute_at", producer, consumer)
        if self.chance(0.7):
            yield step(
                "set_scope", self.again(producer).code, 0, self.rng.choice(["shared", "local"])
            )
        if self.chance(0.6):
            yield from self.cooperate(producer)

    def on_chip(self):
        block, position, _ = self.temporary()
        yield step("set_scope", block.code, position, self.rng.choice(["shared", "local"]))

    def pipeline(self):
        loop = self.loop(lambda loop: len(loop.node.body) > 1)
        count = len(loop.node.body)
        stages = sorted(self.rng.randint(0, 2) for _ in range(count))
        order = self.rng.sample(range(count), count) if self.chance(0.4) else list(range(count))
        if self.chance(0.1):
            self.rng.shuffle(stages)
        yield step("annotate", loop.code, "software_pipeline_stage", stages)
        yield step("annotate", loop.code, "software_pipeline_order", order)
        yield step("annotate", loop.code, "software_pipeline_async_stages", [0])


def all_in_kernels(mod):
    """The program with a thread of its own for each statement that has something unbound."""

    def is_launched(stmt):
        inner = [child for body in stmt.bodies for child in body]
        return is_bound(stmt) or (isinstance(stmt, ir.For) and all(map(is_launched, inner)))

    def launched(stmt):
        if is_launched(stmt) or isinstance(stmt, ir.Bind | ir.Allocate | ir.DeclBuffer):
            return stmt
        return ir.For(ir.Var("only"), ir.ZERO, ir.ONE, (stmt,), "thread_binding", "blockIdx.z")

    (root,) = mod["main"].body
    return replace(mod["main"], body=(replace(root, body=tuple(map(launched, root.body))),))
