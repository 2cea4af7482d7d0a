"""Random programs: a few stages, each of a kind that schedules get wrong in its own way."""

import math
import random

from support.fuzz.writer import EXACT, Axis, Nest, Writer, indented, is_float, spatial, variables

LONGEST = 9  # No symbolic size is given a greater value.


def random_program(seed):
    """The script of a function that is valid for all inputs and all sizes from 0 to `LONGEST`."""
    w = Writer(random.Random(seed))
    for stage in w.rng.choices(list(STAGES), STAGES.values(), k=w.rng.choice([1, 2, 2, 3, 3, 4])):
        stage(w)
    for tensor in [t for t in w.tensors if not t.is_param and not t.is_read]:
        elementwise(w, tensor, is_param=True)
    if not any("T.block" in line for line in w.lines):
        elementwise(w, is_param=True, plain=True)
    return w.text()


def _terms(axes):
    return math.prod(a.extent if isinstance(a.extent, int) else 2 * LONGEST for a in axes)


def _assign(w, name, axes, value, dtype, *, is_param=None, plain=False):
    """A new tensor with one element for each point of the axes."""
    text, bound = value
    out = w.output([axis.extent for axis in axes], dtype, bound, is_param=is_param)
    cell = out[variables(axes)]
    body = [f"{cell} = {text}"]
    if not plain and w.chance(0.08):
        body = [f"x: T.{dtype} = {text}", f"{cell} = x + x"]
        out.bound *= 2
    elif axes and not plain and w.chance(0.05):
        other = f"{cell} = {w.const(dtype)}"
        body = [f"if {axes[-1].var} % 3 != 1:", *indented(body), "else:", *indented([other])]
    return out, Nest(name, axes, body, written=cell, plain=plain)


def _add_map(w, *arguments, **options):
    w.add(_assign(w, *arguments, **options)[1])


def elementwise(w, source=None, **options):
    source = source or w.source(1, 2, 2, 3)
    axes, dtype = spatial(source.shape), source.dtype if w.chance(0.85) else w.some_dtype()
    value = w.load(source, variables(axes), dtype)
    _add_map(w, "map", axes, w.mixed(value, axes, dtype), dtype, **options)


def plain_sum(w):
    """What an intrinsic can match."""
    a = w.source(1, 2)
    b, axes = w.input(a.shape, a.dtype), spatial(a.shape)
    (x, x_bound), (y, y_bound) = (w.load(t, variables(axes), a.dtype) for t in (a, b))
    _add_map(w, "add", axes, (f"{x} + {y}", x_bound + y_bound), a.dtype, plain=True)


def rearrange(w):
    """A transpose, broadcast, slice or reversal."""
    source = w.source(1, 2, 2, 3)
    shape = [size if w.chance(0.7) else w.extent() for size in source.shape]
    shape += [w.extent()] * (len(shape) < 3 and w.chance(0.3))
    w.rng.shuffle(shape)
    axes = spatial(shape)
    value = w.mixed(w.read(source, axes, source.dtype), axes, source.dtype, 1)
    _add_map(w, "move", axes, value, source.dtype)


def reshape(w):
    source = w.source(2, fixed=True)
    rows, columns = source.shape
    value = w.load(source, [f"vi // {columns}", f"vi % {columns}"], source.dtype)
    _add_map(w, "flat", spatial([rows * columns]), value, source.dtype)


def _window(w, source):
    """For each axis, how many neighbours a stencil takes, and how many results that leaves."""
    widths = [min(size, w.rng.choice([1, 2, 3, 3])) for size in source.shape]
    return widths, [size - width + 1 for size, width in zip(source.shape, widths, strict=True)]


def stencil(w):
    source = w.source(1, 2, fixed=True)
    widths, shape = _window(w, source)
    axes = spatial(shape)
    taps = [[0] * len(axes), [width - 1 for width in widths], [*map(w.rng.randrange, widths)]]
    values = [
        w.load(source, [f"{a.var} + {k}" for a, k in zip(axes, tap, strict=True)], source.dtype)
        for tap in taps
    ]
    value = w.combine(w.combine(*values[:2], source.dtype), values[2], source.dtype)
    _add_map(w, "stencil", axes, value, source.dtype)


def pad(w):
    source = w.source(1, 2)
    shape, indices, inside = [], [], []
    for axis in spatial(source.shape):
        v, size = axis.var, axis.extent
        before, after = w.rng.choice([(1, 1), (1, 1), (0, 2), (2, 0), (0, 0)][: 5 if inside else 4])
        grown = size + before + after if isinstance(size, int) else f"{size} + {before + after}"
        shape.append(grown if before + after else size)
        indices.append(f"{v} - {before}")
        inside += [f"{before} <= {v}"] * bool(before) + [f"{v} < {size} + {before}"] * bool(after)
    text, bound = w.load(source, indices, source.dtype)
    filler = w.const(source.dtype, w.rng.choice([0, 0, 3]))
    value = f"T.if_then_else({' and '.join(inside)}, {text}, {filler})", bound
    _add_map(w, "pad", spatial(shape), value, source.dtype)


def _reduce(w, name, kept, reduced, value, dtype, *, plain=False):
    text, bound = value
    op = "+" if plain else w.rng.choice(["+"] * 5 + ["max", "min", "*", "horner", "-", "last"])
    if is_float(dtype) and op in ("*", "horner"):
        op = "+"
    shape, bound = [axis.extent for axis in kept], bound * _terms(reduced) + 5
    # A reduction of no terms runs no init, and would leave a temporary unwritten.
    may_be_empty = any(isinstance(axis.extent, str) for axis in reduced)
    start = w.rng.choice(["init"] * 7 + ["block", "caller"])
    if start == "init" and may_be_empty and w.chance(0.5):
        start = "block"
    is_param = True if start == "caller" or (start == "init" and may_be_empty) else None
    out = w.output(shape, dtype, bound, is_param=is_param)
    cell = out[variables(kept)]
    first = w.const(dtype, {"+": 0, "*": 1}.get(op) if w.chance(0.8) else None)
    if op in ("max", "min") and not may_be_empty and w.chance(0.7):
        first = f'T.{"min" if op == "max" else "max"}_value("{dtype}")'
    update = {
        "max": f"T.max({cell}, {text})",
        "min": f"T.min({text}, {cell})",
        "horner": f"{cell} * {w.const(dtype, 3)} + {text}",
        "last": text,
    }.get(op, f"{cell} {op} {text}")
    nest = Nest(name, kept + reduced, [f"{cell} = {update}"], written=cell, plain=plain)
    if start == "init":
        nest.init = [f"{cell} = {first}"]
    elif start == "block":
        w.add(Nest("zero", kept, [f"{cell} = {first}"]))
    if kept and not plain and w.chance(0.12):
        nest.where = f"{{{len(kept)}}} <= {{0}}"
    w.add(nest)


def reduction(w):
    source = w.source(1, 2, 2, 3)
    axes = spatial(source.shape)
    for axis in w.rng.sample(axes, w.rng.choice([1, 1, min(2, len(axes))])):
        axis.kind = "reduce"
    value = w.mixed(w.load(source, variables(axes), source.dtype), axes, source.dtype, 1)
    kept = [axis for axis in axes if axis.kind == "spatial"]
    _reduce(w, "sum", kept, [axis for axis in axes if axis not in kept], value, source.dtype)


def matmul(w):
    a = w.source(2)
    i, j, k = Axis("vi", a.shape[0]), Axis("vj", w.extent()), Axis("vk", a.shape[1], "reduce")
    order = [k, j] if w.chance(0.75) else [j, k]
    b = w.input([axis.extent for axis in order], a.dtype)
    dtype = "int32" if a.dtype in ("int8", "uint8") else a.dtype
    (x, x_bound), (y, y_bound) = w.load(a, ["vi", "vk"], dtype), w.load(b, variables(order), dtype)
    _reduce(w, "mm", [i, j], [k], (f"{x} * {y}", x_bound * y_bound), dtype, plain=w.chance(0.7))


def scaled_product(w):
    """A matrix product with zero points or a scale, as a quantized model or attention has."""
    a = w.source(2, fixed=True)
    i, j, k = Axis("vi", a.shape[0]), Axis("vj", w.extent()), Axis("vk", a.shape[1], "reduce")
    dtype = a.dtype if is_float(a.dtype) or a.dtype == "int64" else "int32"
    x, x_bound = w.load(a, ["vi", "vk"], dtype)
    y, y_bound = w.load(w.input([k.extent, j.extent], a.dtype), ["vk", "vj"], dtype)
    if is_float(dtype):
        text = f"{x} * {y} * {w.const(dtype, w.rng.choice([2, -2]))}"
    else:
        zero, _ = w.load(w.input([j.extent], dtype), ["vj"], dtype)
        text = f"({x} - {w.const(dtype)}) * ({y} + {zero})" + f" * {zero}" * w.chance(0.3)
    _reduce(w, "scaled", [i, j], [k], (text, 2 * x_bound * y_bound), dtype, plain=w.chance(0.7))


def convolution(w):
    source = w.source(1, 2, fixed=True)
    widths, shape = _window(w, source)
    stride = w.rng.choice([1, 1, 2])
    kept = spatial([-(-size // stride) for size in shape])
    taps = [Axis(f"v{name}", width, "reduce") for name, width in zip("rs", widths, strict=False)]
    indices = [f"{a.var} * {stride} + {tap.var}" for a, tap in zip(kept, taps, strict=True)]
    x, x_bound = w.load(source, indices, source.dtype)
    y, y_bound = w.load(w.input(widths, source.dtype), variables(taps), source.dtype)
    _reduce(w, "conv", kept, taps, (f"{x} * {y}", x_bound * y_bound), source.dtype)


def transposed_convolution(w):
    """A convolution over a tensor with a constant between its elements, inlined or not."""
    source = w.source(1, 2, fixed=True)
    (size, *channels), dtype = source.shape, source.dtype
    stride, width, edge = w.rng.choice([2, 2, 3]), w.rng.randint(1, 4), w.rng.randint(0, 2)
    length = max((size - 1) * stride + 1 + 2 * edge, width)
    fill, rest = w.const(dtype, w.rng.choice([0, 0, 3])), ["vj"] if channels else []

    def dilated(index):
        at = f"({index} - {edge})"
        text, bound = w.load(source, [f"{at} // {stride}", *rest], dtype)
        inside, is_data = f"0 <= {at} and {at} < {size * stride}", f"{at} % {stride} == 0"
        if w.chance(0.3):
            text = f"T.if_then_else({inside}, {text}, {fill})"
        else:
            is_data = f"{inside} and {is_data}"
        return f"T.if_then_else({is_data}, {text}, {fill})", max(bound, 3)

    index = w.rng.choice(["vi + vr", f"vi - vr + {width - 1}"])
    if w.chance(0.7):
        x, x_bound = dilated(index)
    else:
        spread, nest = _assign(w, "up", spatial([length, *channels]), dilated("vi"), dtype)
        w.add(nest)
        x, x_bound = w.load(spread, [index, *rest], dtype)
    y, y_bound = w.load(w.input([width, *channels], dtype), ["vr", *rest], dtype)
    kept, reduced = [Axis("vi", length - width + 1)], [Axis("vr", width, "reduce")]
    if channels and w.chance(0.5):
        reduced.append(Axis("vj", channels[0], "reduce"))
    elif channels:
        kept.append(Axis("vj", channels[0]))
    _reduce(
        w, "deconv", kept, reduced, (f"{x} * {y}", x_bound * y_bound), dtype, plain=w.chance(0.7)
    )


def argmax(w):
    source = w.source(2, fixed=True)
    (rows, columns), dtype = source.shape, source.dtype
    score, bound = w.load(source, ["vi", "vk"], dtype)
    where, best = w.output([rows], "int32", 0)[["vi"]], w.output([rows], dtype, bound)[["vi"]]
    label = 'T.Cast("int32", vk)' if w.chance(0.5) else w.input(source.shape, "int32")[["vi", "vk"]]
    tie = f"{best} > {score} or ({best} == {score} and {where} < {label})"
    keeps = w.rng.choice([tie, tie, f"{best} >= {score}", f"{best} > {score}"])
    body = [
        f"pos: T.int32 = T.Select({keeps}, {where}, {label})",
        f"top: T.{dtype} = T.Select({best} > {score}, {best}, {score})",
        f"{where} = pos",
        f"{best} = top",
    ]
    init = [f"{where} = -1", f'{best} = T.min_value("{dtype}")']
    w.add(Nest("argmax", [Axis("vi", rows), Axis("vk", columns, "reduce")], body, init))


def _table(w, size):
    """Axes, and an index below `size` that comes from data."""
    table = w.input([w.extent()], "int32")
    return spatial(table.shape), f"{table[['vi']]} % {size}"


def gather(w):
    source = w.source(1, 2, fixed=True)
    axes, index = _table(w, source.shape[0])
    axes += spatial(source.shape)[1:]
    value = w.load(source, [index, *variables(axes[1:])], source.dtype)
    _add_map(w, "gather", axes, value, source.dtype)


def _update(w, name, target, axes, indices, others, where=""):
    """Change a tensor in place, from its own elements at each of `others`."""
    target.bound = math.inf  # Sums in a fixed order may round; later readers clamp them.
    terms = [target[other] for other in others]
    if not is_float(target.dtype):
        terms.append(w.operand(axes, target.dtype)[0])
    elif len(terms) < 2:
        terms.append(w.const(target.dtype))
    text = terms[0]
    for term in terms[1:]:
        text = f"{text} - {term}" if w.chance(0.3) else f"{text} + {term}"
    if is_float(target.dtype) and indices in others:
        # This may count as a reduction, and be reordered, so it must not round.
        text = (
            f"T.max(T.min({text}, {w.const(target.dtype, EXACT)}), {w.const(target.dtype, -EXACT)})"
        )
    target.is_read = False
    cell = target[indices]
    return Nest(name, axes, [f"{cell} = {text}"], where=where, written=cell)


def scatter(w):
    target = w.source(1, fixed=True)
    axes, index = _table(w, target.shape[0])
    w.add(_update(w, "scatter", target, axes, [index], [[index]] if w.chance(0.6) else [["0"]]))


def sweep(w):
    """A scan, or a stencil in place."""
    target = w.source(1, 2, 2)
    margins = [int(size != 1 and w.chance(0.8)) for size in target.shape]
    axes = spatial(
        size - margin if isinstance(size, int) else f"{size} - {margin}"
        for size, margin in zip(target.shape, margins, strict=True)
    )
    cell, *others = (
        [f"{a.var} + {w.rng.randint(0, margin)}" for a, margin in zip(axes, margins, strict=True)]
        for _ in range(w.rng.choice([2, 3]))
    )
    w.add(_update(w, "sweep", target, axes, cell, others))


def overwrite(w):
    """A second writer, of some or all of a tensor."""
    target = w.source(1, 2)
    axes = spatial(target.shape)
    where = w.rng.choice(["", "", "{0} % 2 == 0", "{0} >= 2", f"{{{len(axes) - 1}}} <= {{0}}"])
    cell = variables(axes)
    if w.chance(0.5):
        w.add(_update(w, "bump", target, axes, cell, [cell], where))
        return
    target.bound = math.inf  # The value may come from the target itself.
    text, _ = w.mixed(w.operand(axes, target.dtype), axes, target.dtype, 1)
    target.is_read = False
    w.add(Nest("again", axes, [f"{target[cell]} = {text}"], where=where, written=target[cell]))


def triangle(w):
    """An inner loop whose bounds depend on the outer one."""
    size = w.extent()
    target, n = w.shaped([size, size]), w.size(size)
    axes = [Axis("vi", size, binding="i"), Axis("vj", size, binding="j")]
    nest = _update(
        w, "tri", target, axes, ["vi", "vj"], [w.rng.choice([["vj", "vi"], ["vi", "0"]])]
    )
    inner = w.rng.choice(["range(i)", "range(i + 1)", f"range(i, {n})"])
    w.lines += [
        f"for i in range({n}):",
        f"    for j in {inner}:",
        *indented(indented(w.nest(nest))),
    ]


def time_steps(w):
    """A stencil, repeated: in place, or into a second tensor and back."""
    size = w.rng.randint(4, 8)
    state, steps = w.shaped([size]), w.rng.randint(2, 4)
    axes, lines = spatial([size - 2]), []
    if w.chance(0.5):
        axes.insert(0, Axis("vt", steps, w.rng.choice(["spatial", "opaque"]), binding="t"))
        lines = w.nest(_update(w, "relax", state, axes, ["vi + 1"], [["vi"], ["vi + 2"]]))
    else:
        state.bound = math.inf
        value = f"{state[['vi']]} + {state[['vi + 2']]}", math.inf
        following, nest = _assign(w, "smooth", axes, value, state.dtype)
        back = Nest("back", axes, [f"{state[['vi + 1']]} = {following[['vi']]}"])
        following.is_read, state.is_read = True, False
        lines = w.nest(nest) + w.nest(back)
    w.lines += [f"for t in range({w.size(steps)}):", *indented(lines)]


def shared_loop(w):
    """Two blocks under one loop; the second reads the rows that the first has reached."""
    source = w.source(1, 2, 2)
    axes, dtype = spatial(source.shape), source.dtype
    axes[0].binding = "i"
    value = w.mixed(w.load(source, variables(axes), dtype), axes, dtype, 1)
    middle, first = _assign(w, "first", axes, value, dtype)
    row = w.rng.choice(["vi", "vi", "vi", "T.max(vi - 1, 0)", "0"])
    rest = [w.index(axis, axis.extent)[0] for axis in axes[1:]]
    value = w.combine(w.load(middle, [row, *rest], dtype), (w.const(dtype), 5), dtype)
    _, second = _assign(w, "second", axes, value, dtype)
    w.lines += [
        f"for i in range({w.size(source.shape[0])}):",
        *indented(w.nest(first) + w.nest(second)),
    ]


def nested(w):
    """A block for each row, with a private buffer and blocks of its own."""
    source = w.source(2)
    (rows, columns), dtype = source.shape, source.dtype
    scratch, axes = w.name("Row"), [Axis("vj", columns)]
    x, bound = w.load(source, ["vi", "vj"], dtype)
    out = w.output(source.shape, dtype, bound * (_terms(axes) + 1) + 5)
    cell, body = out[["vi", "vj"]], []
    if w.chance(0.3):
        view = w.name("View")
        layout = f'({w.size(columns)},), "{dtype}", offset_factor=1'
        body.append(f"{view} = T.match_buffer({out.name}[vi, 0:{w.size(columns)}], {layout})")
        cell = f"{view}[vj]"
    if w.chance(0.5):
        body.append(f'{scratch} = T.alloc_buffer(({w.size(columns)},), "{dtype}")')
        body += w.nest(Nest("fill", axes, [f"{scratch}[vj] = {x} + {w.const(dtype)}"]))
        held = f"{scratch}[{w.index(axes[0], columns)[0]}]"
    else:
        held = f"{scratch}[0]"
        body.append(f'{scratch} = T.alloc_buffer((1,), "{dtype}")')
        total = [f"{held} = {held} + {x}"], [f"{held} = {w.const(dtype, 0)}"]
        body += w.nest(Nest("total", [Axis("vj", columns, "reduce")], *total))
    body += w.nest(Nest("use", axes, [f"{cell} = {x} - {held}"]))
    w.add(Nest("row", [Axis("vi", rows)], body, plain=True))


def loose_statement(w):
    """A store outside every block and loop."""
    target = w.source(1, 2, fixed=True)
    first, last = target[[0] * len(target.shape)], target[[size - 1 for size in target.shape]]
    w.lines.append(f"{first} = {last} + {w.const(target.dtype)}")
    target.bound += 5
    target.is_read = False


STAGES = {
    elementwise: 7, plain_sum: 2, rearrange: 4, reshape: 1, stencil: 3, pad: 3,
    reduction: 5, matmul: 5, convolution: 3, argmax: 1, gather: 1, scatter: 1,
    sweep: 2, overwrite: 2, triangle: 1, time_steps: 1, shared_loop: 2, nested: 2,
    loose_statement: 1, transposed_convolution: 2, scaled_product: 3,
}  # fmt: skip
