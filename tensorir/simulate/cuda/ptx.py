"""Translates inline PTX into calls to the emulator."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from tensorir.errors import BuildError
from tensorir.simulate.cuda.c_text import NAMESPACE, code_only, parts

_REGISTER_BYTES = {"h": 2, "r": 4, "f": 4, "l": 8, "d": 8}
_TYPE_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "s8": 1, "u8": 1, "s32": 4}
_SHARED = r"\.shared(?:::cta)?"
_NUMBER = r"-?(?:0[xX][0-9a-fA-F]+|\d+)"
_FLOAT = r"0[fF]([0-9a-fA-F]{8})"


class _Operand(NamedTuple):
    """A C expression with its asm constraint."""

    mode: str  # "=" or "+" for an output
    letter: str
    expression: str


class _Statement:
    """The operands of one asm statement. Each has a register, and so has each literal."""

    def __init__(self, operands: list[_Operand]) -> None:
        self._operands = operands
        self._unwritten = {i for i, operand in enumerate(operands) if operand.mode == "="}
        self._values = [self._initial(operand) for operand in operands]

    def source(self, text: str, sizes: tuple[int, ...] = (4,)) -> str:
        if bits := re.fullmatch(_FLOAT, text):
            text = f"0x{bits[1]}"
        if re.fullmatch(_NUMBER, text):
            self._values.append(f"{NAMESPACE}::immediate<{text}>")
            return f"tensorir_registers[{len(self._values) - 1}]"
        number = self._number(text, sizes)
        if number in self._unwritten:
            raise BuildError(f'inline PTX reads {text}, whose constraint has "=" instead of "+"')
        return f"tensorir_registers[{number}]"

    def target(self, text: str) -> str:
        number = self._number(text, (4,))
        if not self._operands[number].mode:
            raise BuildError(f"inline PTX writes {text}, which is an input")
        self._unwritten.discard(number)
        return f"tensorir_registers[{number}]"

    def constant(self, text: str) -> str:
        if re.fullmatch(_NUMBER, text):
            return text
        operand = self._operands[self._number(text, (4, 8))]
        if operand.letter != "n":
            raise BuildError(f'inline PTX needs a constant for {text}, with the constraint "n"')
        return f"({operand.expression})"

    def address(self, text: str, sizes: tuple[int, ...]) -> str:
        found = re.fullmatch(r"\[\s*(%\d+)\s*(?:\+\s*(\S+)\s*)?\]", text)
        if not found:
            raise BuildError(f'inline PTX has "{text}" where it needs an address such as [%0]')
        return f"{self.source(found[1], sizes)} + {self.constant(found[2] or '0')}"

    def around(self, calls: list[str]) -> str:
        registers = f"{NAMESPACE}::Register tensorir_registers[] = {{{', '.join(self._values)}}};"
        results = [
            f"{NAMESPACE}::from_register<{_REGISTER_BYTES[operand.letter]}>"
            f"({operand.expression}, tensorir_registers[{number}]);"
            for number, operand in enumerate(self._operands)
            if operand.mode
        ]
        return " ".join([registers if self._values else "", *calls, *results])

    @staticmethod
    def _initial(operand: _Operand) -> str:
        if operand.mode == "=":
            return "~0ull"
        if operand.letter == "n":
            return f"{NAMESPACE}::immediate<({operand.expression})>"
        return f"{NAMESPACE}::to_register<{_REGISTER_BYTES[operand.letter]}>({operand.expression})"

    def _number(self, text: str, sizes: tuple[int, ...]) -> int:
        if not re.fullmatch(r"%\d+", text) or int(text[1:]) >= len(self._operands):
            raise BuildError(f'inline PTX has "{text}", which is none of its operands')
        letter = self._operands[int(text[1:])].letter
        if letter != "n" and _REGISTER_BYTES[letter] not in sizes:
            raise BuildError(f'inline PTX needs {sizes[0]} bytes for {text}, not a "{letter}"')
        return int(text[1:])


def translated(inside: str) -> str:
    """One line of C++ for the text between the parentheses of an asm statement."""
    code = code_only(inside)
    template, *lists = parts(code, ":")
    operands = [
        _operand(inside, code, part)
        for section in lists[:2]
        if code[section].strip()
        for part in parts(code, ",", section.start, section.stop)
    ]
    literals = re.compile(r'" *"').finditer(code, template.start, template.stop)
    text = "".join(inside[literal.start() + 1 : literal.end() - 1] for literal in literals)
    *instructions, rest = re.sub(r"\\[nt]", " ", text).split(";")
    if rest.strip(" }"):
        raise BuildError(f'inline PTX lacks a ";" after "{rest.strip()}"')
    statement = _Statement(operands)
    return statement.around([_call(statement, each.lstrip(" {")) for each in instructions])


def _operand(inside: str, code: str, part: slice) -> _Operand:
    found = re.fullmatch(r'\s*"( *)"\s*\((.*)\)\s*', code[part], re.DOTALL)
    constraint = found and re.fullmatch(r"([=+]?)([hrfldn])", inside[part][slice(*found.span(1))])
    if not found or not constraint or constraint[0] in ("=n", "+n"):
        raise BuildError(f"the emulator cannot read the asm operand {inside[part].strip()}")
    return _Operand(constraint[1], constraint[2], " ".join(found[2].split()))


def _call(statement: _Statement, instruction: str) -> str:
    name, _, rest = instruction.partition(" ")
    operands = [rest[part].strip() for part in parts(rest, ",")] if rest.strip() else []
    for pattern, counts, translate in _INSTRUCTIONS:
        if found := re.fullmatch(pattern, name):
            if len(operands) not in counts:
                raise BuildError(f"{name} takes {counts[0]} operands, not {len(operands)}")
            return translate(statement, found, operands)
    raise _unknown(name)


def _unknown(name: str) -> BuildError:
    return BuildError(
        f'the emulator does not know the PTX instruction "{name}"',
        hint="It knows mma.sync (m16n8; f16, bf16, s8, u8), ldmatrix, cp.async, min and max.",
    )


def _vector(text: str, count: int, what: str) -> list[str]:
    items = [item.strip() for item in text.strip("{}").split(",")]
    if len(items) != count or not text.startswith("{"):
        raise BuildError(f"{what} is a list of {count} in braces, not {text}")
    return items


def _with_list(registers: list[str], call: str) -> str:
    pointers = ", ".join(f"&{register}" for register in registers)
    return f"{{ {NAMESPACE}::Register* tensorir_list[] = {{{pointers}}}; {NAMESPACE}::{call}; }}"


def _mma(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    k, saturates, (d, a, b, c) = int(name[1]), bool(name[2]), name[3].split(".")
    if {a, b} <= {"s8", "u8"}:
        is_known = c == "s32"
    else:
        is_known = (a, b, c) in _FLOAT_PRODUCTS and not saturates
    if not is_known or c != d or k * _TYPE_BYTES[a] not in (16, 32):
        raise _unknown(name[0])
    tiles, sums = k * _TYPE_BYTES[a] // 16, _TYPE_BYTES[c]
    targets, *sources = (
        _vector(operand, count, f"operand {letter} of {name[0]}")
        for operand, count, letter in zip(
            operands, (sums, 2 * tiles, tiles, sums), "DABC", strict=True
        )
    )
    read = [statement.source(item) for items in sources for item in items]
    types = ", ".join(f"{NAMESPACE}::Type::{each}" for each in (a, b, c))
    call = f"multiply_registers({k}, {types}, {int(saturates)}, tensorir_list)"
    return _with_list([*map(statement.target, targets), *read], call)


def _ldmatrix(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    qualifiers = name[1].split(".")[1:]
    counts = [int(each[1]) for each in qualifiers if each[0] == "x"]
    if len(counts) != 1 or "m8n8" not in qualifiers or len(set(qualifiers)) < len(qualifiers):
        raise _unknown(name[0])
    address = statement.address(operands[1], (4, 8))
    targets = _vector(operands[0], counts[0], f"the result of {name[0]}")
    call = f"load_matrices({counts[0]}, {int('trans' in qualifiers)}, {address}, tensorir_list)"
    return _with_list([*map(statement.target, targets)], call)


def _copy(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    addresses = f"{statement.address(operands[0], (4, 8))}, {statement.address(operands[1], (8,))}"
    size = statement.constant(operands[2])
    source_size = statement.source(operands[3]) if operands[3:] else size
    sizes = (4, 8, 16) if name[1] == "ca" else (16,)
    condition = " || ".join(f"{size} == {each}" for each in sizes)
    rule = f"cp.async.{name[1]} copies {' or '.join(map(str, sizes))} bytes"
    call = f"{NAMESPACE}::copy_async({addresses}, {size}, {source_size});"
    return f'static_assert({condition}, "{rule}"); {call}'


def _commit(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    return f"{NAMESPACE}::commit_copies();"


def _wait(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    if operands:
        return f"{NAMESPACE}::wait_for_copies({statement.constant(operands[0])});"
    return f"{NAMESPACE}::commit_copies(); {NAMESPACE}::wait_for_copies(0);"


def _extremum(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    a, b = (f"::__uint_as_float({statement.source(operand)})" for operand in operands[1:])
    value = f"{NAMESPACE}::extremum({a}, {b}, {int(name[1] == 'max')}, {int(bool(name[2]))})"
    return f"{statement.target(operands[0])} = ::__float_as_uint({value});"


def _dot(statement: _Statement, name: re.Match[str], operands: list[str]) -> str:
    a, b, total = map(statement.source, operands[1:])
    x, y = ("signed char" if kind == "s" else "unsigned char" for kind in name.groups())
    terms = " + ".join(f"({x})({a} >> {n}) * ({y})({b} >> {n})" for n in range(0, 32, 8))
    return f"{statement.target(operands[0])} = (unsigned)({total} + {terms});"


_FLOAT_PRODUCTS = {("f16", "f16", "f16"), ("f16", "f16", "f32"), ("bf16", "bf16", "f32")}

_Translation = Callable[[_Statement, re.Match[str], list[str]], str]

# A pattern for the name, the numbers of operands that it may have, and its translation.
_INSTRUCTIONS: list[tuple[str, tuple[int, ...], _Translation]] = [
    (r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col(\.satfinite)?\.(\w+(?:\.\w+){3})", (4,), _mma),
    (rf"ldmatrix\.sync\.aligned((?:\.m8n8|\.x[124]|\.trans)+){_SHARED}\.b16", (2,), _ldmatrix),
    (rf"cp\.async\.(ca|cg){_SHARED}\.global(?:\.L2::(?:64|128|256)B)?", (3, 4), _copy),
    (r"cp\.async\.commit_group", (0,), _commit),
    (r"cp\.async\.wait_group", (1,), _wait),
    (r"cp\.async\.wait_all", (0,), _wait),
    (r"dp4a\.([su])32\.([su])32", (4,), _dot),
    (r"(min|max)(\.NaN)?\.f32", (3,), _extremum),
]
