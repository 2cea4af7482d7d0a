"""Changes that apply to any block, so that each feature of the language meets each kind of stage.

A variation may change what the block computes. It keeps the program valid: it skips a store only
if the target already holds values, and it reads only what has been written.
"""

import re
from dataclasses import dataclass

from support.fuzz.arrays import Array, listed, row_major
from support.fuzz.writer import EXACT, Axis, indented, is_float

_STORE = re.compile(r"\s*(\w+)\[.*\] \+?= ")


@dataclass
class Access:
    array: Array
    indices: list
    line: int
    start: int
    end: int

    @property
    def text(self):
        return self.array[self.indices]


def _bracketed(line, start):
    """The items of the subscript that opens at `start`, and where it ends."""
    depth, items, first = 0, [], start + 1
    for position in range(start, len(line)):
        depth += (line[position] in "([") - (line[position] in ")]")
        if depth == 0 or (depth == 1 and line[position] == ","):
            items.append(line[first:position].strip())
            first = position + 1
        if depth == 0:
            return [item for item in items if item != "()"], position + 1
    raise ValueError(f"unbalanced brackets in {line}")


class Variation:
    """The variations of one nest. Each is a method, which does nothing where it does not apply."""

    def __init__(self, w, nest):
        self.w, self.nest, self.rng = w, nest, w.rng
        self.arrays = {array.name: array for array in w.tensors}
        self.near = [access.array for access in self.accesses()]
        stores = filter(None, map(_STORE.match, nest.init + nest.body))
        targets = [self.arrays.get(store[1]) for store in stores]
        self.may_skip = all(target and target.is_ready for target in targets)
        self.has_effect = False

    def accesses(self):
        """Those that run whenever the body does. One under a guard may be out of bounds."""
        found = []
        for number, line in enumerate(self.nest.body):
            unguarded = line.partition("T.if_then_else")[0]
            for match in re.finditer(r"(?<!address_of\()\b(\w+)\[", unguarded):
                if match[1] in self.arrays:
                    indices, end = _bracketed(line, match.end() - 1)
                    found.append(Access(self.arrays[match[1]], indices, number, match.start(), end))
        return found

    def access(self, fits=lambda access: True):
        found = list(filter(fits, self.accesses()))
        return self.rng.choice(found) if found else None

    def is_store(self, access):
        return not self.nest.body[access.line][: access.start].strip()

    def replace(self, access, text):
        line = self.nest.body[access.line]
        self.nest.body[access.line] = line[: access.start] + text + line[access.end :]

    def rename(self, access, text):
        """Give an element another name, in one place or in all."""
        if self.w.chance(0.5):
            self.replace(access, text)
        else:
            self.nest.body = [line.replace(access.text, text) for line in self.nest.body]

    def control(self, axes):
        """An int32 for an index, a bound or a condition. One in a nest may have an effect."""
        if not self.has_effect and self.w.chance(0.6 if self.w.root.has_externs else 0.2):
            self.has_effect = True
            return self.w.effect()
        return self.w.control(axes, self.near)

    def clamp_stores(self):
        """Floats that have other names must stay small enough to be summed in any order."""
        for access in self.accesses():
            array = access.array
            grows = is_float(array.dtype) and array.is_shared and array.bound > EXACT**2
            if grows and self.is_store(access):
                line = self.nest.body[access.line]
                low, high = (self.w.const(array.dtype, limit) for limit in (-EXACT, EXACT))
                value = line[access.end + len(" = ") :]
                clamped = f"T.max(T.min({value}, {high}), {low})"
                self.nest.body[access.line] = f"{line[: access.end]} = {clamped}"

    # Other names for an element

    def _row(self, fits=lambda access: True):
        """An access, the corner of a run of elements around it, its length and the index in it."""
        access = self.access(lambda access: access.array.is_fixed and fits(access))
        if access and access.indices and self.w.chance(0.7):
            *outer, last = access.indices
            return access, [*outer, "0"], access.array.shape[-1], last
        return access, access and access.indices, 1, "0"

    def matched_view(self):
        access, corner, length, index = self._row(lambda access: access.indices)
        if access and not self.has_local_names:
            name, array = self.w.name("Part"), access.array
            region = array[[*corner[:-1], f"{corner[-1]} : {corner[-1]} + {length}"]]
            is_strided = bool(array.strides)
            self.nest.views += self.w.match(
                name, region, [length], array.dtype, is_strided=is_strided
            )
            self.rename(access, f"{name}[{index}]")

    def pointer_view(self):
        access, corner, length, index = self._row(lambda access: not access.array.strides)
        if access and not self.has_local_names:
            pointer, name = self.w.name("p"), self.w.name("Part")
            self.rename(access, f"{name}[{index}]")
            self.nest.body[:0] = [
                f"{pointer} = T.address_of({access.array[corner]})",
                f"{name} = T.decl_buffer({self.w.layout([length], access.array.dtype)}, "
                f"data={pointer})",
            ]

    def flat_view(self):
        access = self.access(lambda access: access.array.is_dense and not access.array.has_offset)
        if access:
            name, array = self.w.name("Flat"), access.array
            terms = zip(access.indices, row_major(array.shape), strict=True)
            index = " + ".join(f"({index}) * {stride}" for index, stride in terms) or "0"
            self.rename(access, f"{name}[{index}]")
            layout = f'{listed([array.size])}, "{array.dtype}"'
            self.nest.body.insert(0, f"{name} = T.decl_buffer({layout}, data={array.name}.data)")

    @property
    def has_local_names(self):
        """Whether an index may use a name that the body defines."""
        return any(re.match(r"(Part|Flat|x)\d+\b", line) for line in self.nest.body)

    def let(self):
        access = self.access(lambda access: access.array.is_ready and not self.is_store(access))
        if access and not self.has_local_names:
            name, dtype = self.w.name("x"), access.array.dtype
            if self.w.chance(0.7):
                self.replace(access, name)
                self.nest.body.insert(0, f"{name}: T.{dtype} = {access.text}")
            else:
                self.replace(
                    access, f"T.Let(T.max({name}, {name}), where={{{name}: {access.text}}})"
                )
                self.nest.body.insert(0, f"{name} = T.{dtype}()")

    # More statements

    def _insert(self, line):
        lines = self.nest.init if self.nest.init and self.w.chance(0.6) else self.nest.body
        lines.insert(self.rng.choice([0, len(lines)]), line)

    def _element(self, array):
        axes = self.nest.axes or [Axis("0", 1)]
        return array[[self.w.index(self.rng.choice(axes), size)[0] for size in array.shape]]

    def hint(self):
        if (access := self.access()) and not self.has_local_names:
            ahead = [f"{index} + {self.rng.choice([0, 0, 1, 16])}" for index in access.indices]
            holds = f"{self.w.control(self.nest.axes, self.near)} % 5 < 5"
            prefetch = f"T.prefetch(T.address_of({access.array[ahead]}))"
            choices = [prefetch] * 4 + [f"T.assume({holds})", f'assert {holds}, "never"']
            self.nest.body.insert(0, self.rng.choice(choices))

    def second_store(self):
        """To any array, most often one that the block uses."""
        arrays = self.near if self.w.chance(0.8) else self.w.ready()
        if arrays := [array for array in arrays if array.is_fixed]:
            array = self.rng.choice(arrays)
            value = self.w.const(array.dtype)
            if self.w.chance(0.5):
                value = f'T.Cast("{array.dtype}", {self.w.control(self.nest.axes, self.near)} % 5)'
            array.is_read = False
            self._insert(f"{self._element(array)} = {value}")

    def loaded_init(self):
        """The init starts from its own cell, or from some other."""
        if self.nest.init:
            cell = self.nest.init[-1].partition(" = ")[0]
            if array := self.arrays.get(cell.partition("[")[0]):
                start = f"{self.w.control(self.nest.axes, self.near)} % 5"
                start = f'T.Cast("{array.dtype}", {start})'
                if array.is_ready and self.w.chance(0.4):
                    start = f"{cell} + {start}"
                self.nest.init[-1] = f"{cell} = {start}"

    # Indices and conditions from memory and from calls. These come last, and are never copied.

    def index(self):
        def fits(access):
            is_free = self.may_skip if self.is_store(access) else access.array.is_ready
            return is_free and access.indices and access.array.is_fixed

        if access := self.access(fits):
            indices, axis = list(access.indices), self.rng.randrange(len(access.indices))
            size = access.array.shape[axis]
            indices[axis] = f"{self.control(self.nest.axes)} % {size}"
            if self.w.chance(0.2):
                indices[axis] = f'T.check_bounds({indices[axis]}, {size}, "never")'
            line, update = self.nest.body[access.line], f"{access.text} = {access.text} + "
            if self.is_store(access) and line.startswith(update):
                self.nest.body[access.line] = f"{access.array[indices]} += {line[len(update) :]}"
            else:
                self.replace(access, access.array[indices])

    def offset(self):
        """Shift an index by a value from memory, as when appending to a cache."""

        def room(access):
            axis = next((a for a in self.nest.axes if a.var == access.indices[-1]), None)
            is_known = axis and isinstance(axis.extent, int) and access.array.is_fixed
            return access.array.shape[-1] - axis.extent if is_known else -1

        def fits(access):
            is_free = self.may_skip if self.is_store(access) else access.array.is_ready
            return is_free and access.indices and room(access) >= 0

        if access := self.access(fits):
            shift = f"{self.w.control(self.nest.axes[:-1], self.near)} % {room(access) + 1}"
            indices = [*access.indices[:-1], f"{shift} + {access.indices[-1]}"]
            self.replace(access, access.array[indices])

    def operand(self):
        if access := self.access(lambda access: not self.is_store(access)):
            term = f'T.Cast("{access.array.dtype}", {self.control(self.nest.axes)} % 3)'
            self.replace(access, f"({access.text} - {term})")

    def predicate(self):
        if self.may_skip and not self.nest.where:
            axes = [Axis(f"{{{k}}}", axis.extent) for k, axis in enumerate(self.nest.axes)]
            self.nest.where = f"{self.control(axes)} % 3 != 0"

    def branch(self):
        if self.may_skip:
            condition = f"{self.control(self.nest.axes)} % 3 != 0"
            condition = f"T.likely({condition})" if self.w.chance(0.2) else condition
            self.nest.body = [f"if {condition}:", *indented(self.nest.body)]

    def statement_effect(self):
        self._insert(f"T.evaluate({self.w.effect()})")

    # The loops, once they are written

    def loops(self, lines):
        """Perhaps take a bound from memory, or leave a loop early."""
        found = [re.fullmatch(r"( *)for (\w+) in range\(([^,]*)\):", line) for line in lines]
        depth = next((k for k, match in enumerate(found) if not match), len(found))
        if not (self.may_skip and depth):
            return lines
        level = self.rng.randrange(depth)
        margin, var, extent = found[level].groups()
        axes = [Axis(match[2], "unknown") for match in found[: level + 1]]
        if self.w.chance(0.65):
            limit = f"{self.control(axes[:-1])} % {self.rng.choice([4, 9])}"
            bounds = self.rng.choice(["T.min({}, {} + 1)"] * 3 + ["{1} // 2, {0}"])
            if self.has_effect:  # The extent would repeat the start.
                bounds = "T.min({}, {} + 1)"
            lines[level] = f"{margin}for {var} in range({bounds.format(extent, limit)}):"
        else:
            jump = self.rng.choice(["break", "continue"])
            check = [f"{margin}    if {self.control(axes)} % 4 == 0:", f"{margin}        {jump}"]
            position = self.rng.choice([level + 1, len(lines)])
            lines[position:position] = check
        return lines


FIRST = {
    Variation.matched_view: 4, Variation.pointer_view: 2, Variation.flat_view: 2, Variation.let: 2,
    Variation.hint: 3, Variation.second_store: 3,
}  # fmt: skip
LAST = {
    Variation.index: 3, Variation.operand: 3, Variation.predicate: 2, Variation.branch: 2,
    Variation.statement_effect: 1, Variation.offset: 3,
}  # fmt: skip


def varied_nest(w, nest, write):
    """The lines of a nest after some variations, as `write(nest)` spells it."""
    if any("T.block" in line or line.startswith("for ") for line in nest.body):
        return write(nest)
    nest.body, nest.init = list(nest.body), list(nest.init)
    if w.is_block:
        nest.written = ""  # A call that is given a pointer into a view is held to the signature.
    variation = Variation(w, nest)
    variation.clamp_stores()
    if nest.init and w.chance(0.4):
        w.rng.choice([variation.loaded_init, variation.second_store])()
    for table, share in (FIRST, 1), (LAST, 1.5 if w.root.has_externs else 0.6):
        if w.chance(w.variety * share):
            w.rng.choices(list(table), table.values())[0](variation)
    lines = write(nest)
    return variation.loops(lines) if w.chance(0.6 if w.must_be_ready else 0.1) else lines
