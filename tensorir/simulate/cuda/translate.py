"""Translates CUDA C into C++ for the emulator, keeping the line numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorir.errors import BuildError
from tensorir.simulate.cuda import ptx
from tensorir.simulate.cuda.c_text import NAMESPACE, closing, code_only, excerpt, line_at, parts

FILE_NAME = "kernel.cu"

_MAX_LOCAL_ARRAYS = 256  # in a kernel: kLocalWindows in machine_calls.h
_ALIGN = r"(?:__align__|alignas)\s*\((?P<alignment>[^()]*)\)"
_DECLARATOR = r"(?P<type>[\w:][\w: ]*?) +(?P<name>\w+) *(?P<extents>(?:\[[^\[\];]*\])*) *;"
_SHARED = re.compile(rf"(?P<extern>extern +)?__shared__ +(?:{_ALIGN} *)?{_DECLARATOR}")
_LOCAL = re.compile(rf"^ *(?:{_ALIGN} *)?{_DECLARATOR}", re.MULTILINE)
_NOT_LOCAL = re.compile(r"\b(?:__shared__|extern|static|typedef|return|const|else|delete)\b")
_VIEW = re.compile(
    r"\* *const +(?P<name>\w+) *= *\((?P<type>[\w: ]+)\*\) *(?P<start>\(.*\)); *"
    r"// (?P<size>.+) bytes *$",
    re.MULTILINE,
)


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def host_source(source: str, kernel_names: Sequence[str]) -> str:
    code = code_only(source)
    edits = [
        *_pragmas(code),
        *_loops(code),
        *_local_arrays(source, code),
        *_shared_arrays(source, code),
        *_shared_views(source, code),
        *_assembly(source, code),
    ]
    pieces, done = [f'#line 1 "{FILE_NAME}"\n'], 0
    for start, end, text in sorted(edits):
        pieces += [source[done:start], text, "\n" * source.count("\n", start, end)]
        done = end
    entries = "".join(f"&{NAMESPACE}::Launcher<&{name}>::entry, " for name in kernel_names)
    table = (
        '\n#line 1 "the list of kernels"\nextern "C" __attribute__((visibility("default")))\n'
        f"const {NAMESPACE}::Entry* const tensorir_entries[] = {{{entries}nullptr}};\n"
    )
    return "".join([*pieces, source[done:], table])


def _pragmas(code: str) -> Iterator[_Edit]:
    """Remove `#pragma unroll`: Clang requires a plain loop after it, and `_loops` wraps loops."""
    for pragma in re.finditer(r"# *pragma +(?:no)?unroll\b.*", code):
        yield _Edit(*pragma.span(), "")


def _loops(code: str) -> Iterator[_Edit]:
    for loop in re.finditer(r"\bfor\s*\(", code):
        header = parts(code, ";", loop.end(), closing(code, loop.end() - 1))
        if len(header) == 3:
            scope = f"if ({NAMESPACE}::Loop tensorir_loop; false) {{}} else "
            step = header[2]
            yield _Edit(loop.start(), loop.start(), scope)
            comma = "," if code[step].strip() else ""
            yield _Edit(step.start, step.start, f" {NAMESPACE}::iterate(){comma}")


def _local_arrays(source: str, code: str) -> Iterator[_Edit]:
    """Other arrays stay on the stack, where only direct subscripts are checked."""
    for kernel in re.finditer(r"\b__global__\b[^{;]*\{", code):
        declarations = _LOCAL.finditer(code, kernel.end(), closing(code, kernel.end() - 1))
        arrays = [x for x in declarations if x["extents"] and not _NOT_LOCAL.search(x["type"])]
        for number, array in enumerate(arrays[:_MAX_LOCAL_ARRAYS]):
            yield _placed(source, code, array, f"local_array({number}, {_layout(array)})")


def _shared_arrays(source: str, code: str) -> Iterator[_Edit]:
    declarations = list(_SHARED.finditer(code))
    for keyword in re.finditer(r"\b__shared__\b", code):
        if not any(found.start() <= keyword.start() < found.end() for found in declarations):
            raise BuildError(
                "the emulator cannot read this declaration of shared memory",
                place=excerpt(source, [line_at(source, keyword.start())]),
                hint="Declare one array at a time: __shared__ __align__(16) float tile[256];",
            )
    for number, found in enumerate(declarations):
        if found["extern"]:
            call = f'dynamic_shared("{found["name"]}", sizeof({found["type"]}))'
        else:
            call = f"static_shared({number}, {_layout(found)})"
        yield _placed(source, code, found, call)


def _layout(declaration: re.Match[str]) -> str:
    element, name, extents, alignment = declaration.group("type", "name", "extents", "alignment")
    sizes = f"sizeof({element}{extents}), sizeof({element})"
    return f'"{name}", {sizes}, {alignment or f"alignof({element})"}'


def _placed(source: str, code: str, declaration: re.Match[str], call: str) -> _Edit:
    """Replace a declaration with one that refers to the memory that `call` returns."""
    element, name, extents = declaration.group("type", "name", "extents")
    if extents and (size := re.search(rf"sizeof[ (]+{name}\b(?! *\[)", code)):
        raise BuildError(
            f"the emulator cannot take the size of the array {name}",
            place=excerpt(source, [line_at(source, size.start())]),
            hint="Write the size as a number.",
        )
    placed = f"{NAMESPACE}::Placed<{element}{extents.replace('[]', '[1]')}>"
    kind = "const auto" if extents else "auto&"
    return _Edit(*declaration.span(), f"{kind} {name} = {placed}::at({NAMESPACE}::{call});")


def _shared_views(source: str, code: str) -> Iterator[_Edit]:
    """`float* const tile = (float*)(arena + 512);  // 256 bytes` has bounds of its own."""
    for view in _VIEW.finditer(source):
        if code[view.start()] == "*":
            arguments = f'"{view["name"]}", {view["start"]}, {view["size"]}, sizeof({view["type"]})'
            yield _Edit(*view.span("start"), f"{NAMESPACE}::shared_view({arguments})")


def _assembly(source: str, code: str) -> Iterator[_Edit]:
    for found in re.finditer(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(", code):
        end = closing(code, found.end() - 1)
        try:
            block = ptx.translated(source[found.end() : end])
        except BuildError as error:
            error.place = excerpt(source, [line_at(source, found.start())])
            raise
        yield _Edit(found.start(), end + 1, f"do {{ {block} }} while (0)")
