"""The signatures and symbols of a compiled CPU module, and making a `Kernel` from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tensorir.artifact.nodes import TableWriter, read_table
from tensorir.errors import ArgumentError
from tensorir.runtime.call.kernel import Kernel, always_raises
from tensorir.runtime.call.outputs import OutputAllocator
from tensorir.runtime.call.signature import Signature
from tensorir.runtime.cpu.abi import Library
from tensorir.runtime.cpu.function import CompiledFunction
from tensorir.runtime.cpu.thread_pool import ThreadPool


class Public(NamedTuple):
    signature: Signature
    symbol: str  # of the packed form
    is_brief: bool


@dataclass(frozen=True)
class Interface:
    functions: Mapping[str, Public]
    obstacles: Mapping[str, str]  # why each other function cannot be called: "is private"
    entry: str | None

    def to_json(self) -> dict[str, Any]:
        table = TableWriter()
        functions = {
            name: {
                "func": table.add(signature.outline),
                "written": sorted(signature.written),
                "symbol": symbol,
                "is_brief": is_brief,
            }
            for name, (signature, symbol, is_brief) in self.functions.items()
        }
        rest = {"obstacles": self.obstacles, "entry": self.entry}
        return {"nodes": table.rows, "functions": functions, **rest}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Interface:
        nodes = read_table(stored["nodes"])
        functions = {
            name: Public(
                Signature(nodes[x["func"]], frozenset(x["written"])), x["symbol"], x["is_brief"]
            )
            for name, x in stored["functions"].items()
        }
        return Interface(functions, stored["obstacles"], stored["entry"])

    def kernel(
        self,
        library: Library,
        *,
        may_alias: Callable[[str, int, int], bool],
        pool: ThreadPool | None,
        native_entry: int | None,
        sources: Mapping[str, Callable[[], str]],
    ) -> Kernel:
        """`may_alias(function, input position, output position)`: whether one array can be both."""
        functions, allocators = {}, {}
        for name, (signature, symbol, is_brief) in self.functions.items():
            compiled = CompiledFunction(
                signature,
                library,
                symbol,
                may_alias=partial(may_alias, name),
                pool=pool,
                keeps_gil=is_brief,
            )
            call = compiled.with_native_entry(native_entry) if native_entry else compiled.call
            functions[name], allocators[name] = call, OutputAllocator(signature, call)
        return Kernel(functions | self.refusals(), self.entry, sources, allocators)

    def refusals(self) -> dict[str, Callable[..., object]]:
        return {
            name: always_raises(ArgumentError, f'Python cannot call "{name}": it {obstacle}')
            for name, obstacle in self.obstacles.items()
        }
