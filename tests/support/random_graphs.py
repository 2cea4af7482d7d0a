"""Random graphs, each built beside the same computation in numpy, at two values of its sizes."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorir.graph import Graph, ops
from tensorir.graph.ir import sizes

LARGEST = 60_000


@dataclass(eq=False)
class Pair:
    value: object
    arrays: list  # for each call

    @property
    def shape(self):
        return self.value.shape


class RandomGraph:
    def __init__(self, seed, steps=10):
        self.rng = rng = np.random.default_rng(seed)
        self.symbols = [sizes.symbol("a", 1), sizes.symbol("b", 1)] if seed % 2 else []
        self.bindings = [
            {sizes.as_symbol(x): self.pick(options) for x in self.symbols}
            for options in ([1, 2, 3], [4, 5, 19])
        ]
        self.inputs, self.updates, self.pairs = [], {}, []
        shape = [self.pick([1, 2, 3, 4, 6, 8, 17, 32]) for _ in range(rng.integers(2, 5))]
        for axis, symbol in zip(rng.permutation(len(shape)), self.symbols, strict=False):
            shape[axis] = symbol
        self.pairs.append(self.input(shape))
        rules = [name for name in dir(self) if name.startswith("add_")] + ["add_binary"] * 3
        while len(self.pairs) <= steps:
            x = self.pairs[max(len(self.pairs) - rng.geometric(0.6), 0)]
            if x.shape and (made := getattr(self, self.pick(rules))(x)) is not None:
                if all(0 < array.size <= LARGEST for array in made.arrays):
                    self.pairs.append(made)
            elif not x.shape:
                self.pairs.append(self.pairs[0])
        self.outputs = [self.pairs[-1], *(self.pick(self.pairs) for _ in range(rng.integers(3)))]

    def graph(self):
        outputs = tuple((f"y{n}", x.value) for n, x in enumerate(self.outputs))
        updates = tuple((old.value, new.value) for old, new in self.updates.items())
        return Graph(tuple(x.value for x in self.inputs), outputs, updates)

    def check(self, run):
        """`run(inputs, symbols)` returns the outputs, and updates the inputs."""
        for call, symbols in enumerate(self.bindings):
            inputs = [x.arrays[call].copy() for x in self.inputs]
            got = [*run(inputs, symbols), *inputs]
            wanted = [*self.outputs, *(self.updates.get(x, x) for x in self.inputs)]
            for array, pair in zip(got, wanted, strict=True):
                expected = pair.arrays[call]
                assert array.shape == expected.shape
                scale = max(np.abs(expected).max(), 1)
                np.testing.assert_allclose(array, expected, rtol=0, atol=2e-4 * scale)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def concrete(self, shape, call):
        return [sizes.evaluate(size, self.bindings[call]) for size in shape]

    def random(self, shape):
        return self.rng.uniform(-1, 1, shape).astype("float32")

    def input(self, shape):
        arrays = [self.random(self.concrete(shape, call)) for call in (0, 1)]
        self.inputs.append(Pair(ops.placeholder(f"x{len(self.inputs)}", shape, "float32"), arrays))
        return self.inputs[-1]

    def weight(self, shape, scale=1.0):
        """A constant if it can be one, most of the time."""
        if any(isinstance(x, sizes.Dim) for x in shape) or self.rng.random() < 0.2:
            return self.input(shape)
        array = self.random(shape) * np.float32(scale)
        array = array.astype("float16").astype("float32") if self.rng.random() < 0.5 else array
        return Pair(ops.constant(array), [array, array])

    def both(self, ours, theirs, *operands):
        arrays = [np.asarray(theirs(*(x.arrays[call] for x in operands))) for call in (0, 1)]
        return Pair(ours(*(x.value for x in operands)), arrays)

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def add_unary(self, x):
        ours, theirs = self.pick(
            [
                (lambda v: ops.elementwise("tanh", v), np.tanh),
                (ops.relu, lambda a: np.maximum(a, 0)),
                (lambda v: v * 0.5, lambda a: a * 0.5),
                (lambda v: v + 0, lambda a: a),
                (lambda v: 1 - v, lambda a: 1 - a),
                (ops.silu, lambda a: a / (1 + np.exp(-a))),
                (lambda v: ops.cast(ops.cast(v, "float64"), "float32"), lambda a: a),
            ]
        )
        return self.both(ours, theirs, x)

    def add_binary(self, x):
        alike = [y for y in self.pairs if y.shape == x.shape]
        shape = [size if self.rng.random() < 0.5 else 1 for size in x.shape]
        y = self.pick(alike) if self.rng.random() < 0.5 else self.weight(shape)
        function = self.pick([lambda a, b: a + b, lambda a, b: a * b, lambda a, b: b - a])
        return self.both(function, function, x, y)

    def add_permute(self, x):
        axes = self.rng.permutation(len(x.shape)).tolist()
        return self.both(lambda v: ops.permute(v, axes), lambda a: a.transpose(axes), x)

    def add_reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        factors = [n for n in (1, 2, 3, 4) if sizes.exact_quotient(shape[axis], n) is not None]
        if len(shape) < 5 and self.rng.random() < 0.5:
            factor = self.pick(factors)
            shape[axis : axis + 1] = [shape[axis] // factor, factor][:: self.pick([1, -1])]
        else:
            shape[axis : axis + 2] = [sizes.product(shape[axis : axis + 2])]
        arrays = [array.reshape(self.concrete(shape, n)) for n, array in enumerate(x.arrays)]
        return Pair(ops.reshape(x.value, shape), arrays)

    def add_slice(self, x):
        axis, step = self.axis(x), self.pick([1, 2, 3, -1])
        size = x.shape[axis]
        start = int(self.rng.integers(size)) if isinstance(size, int) else 0
        if step < 0:
            return self.both(lambda v: ops.flip(v, axis), lambda a: np.flip(a, axis), x)
        length, cut = (
            sizes.ceildiv(size - start, step),
            (*[slice(None)] * axis, slice(start, None, step)),
        )
        return self.both(
            lambda v: ops.slice_axis(v, axis, start, length, step), lambda a: a[cut], x
        )

    def add_pad(self, x):
        before, after = self.rng.choice([0, 0, 1, 2], (2, len(x.shape))).tolist()
        mode, widths = self.pick(["constant", "edge", "wrap"]), [*zip(before, after, strict=True)]
        if mode == "constant":
            return self.both(lambda v: ops.pad(v, before, after), lambda a: np.pad(a, widths), x)
        return self.both(
            lambda v: ops.pad_with_copies(v, before, after, mode),
            lambda a: np.pad(a, widths, mode),
            x,
        )

    def add_concat(self, x):
        axis = self.axis(x)
        other = self.weight([*x.shape[:axis], self.pick([1, 3, 8]), *x.shape[axis + 1 :]])
        parts = [x, other, self.pick([y for y in self.pairs if y.shape == x.shape])][
            : self.pick([2, 3])
        ]
        return self.both(lambda *v: ops.concat(v, axis), lambda *a: np.concatenate(a, axis), *parts)

    def add_reduce(self, x):
        axes, keep = tuple({self.axis(x), self.axis(x)}), self.rng.random() < 0.7
        if self.rng.random() < 0.5:
            return self.both(
                lambda v: ops.mean(v, axes, keep), lambda a: a.mean(axes, keepdims=keep), x
            )
        return self.both(
            lambda v: ops.reduce("maximum", v, axes, keep), lambda a: a.max(axes, keepdims=keep), x
        )

    def add_normalize(self, x):
        axes = tuple({self.axis(x), len(x.shape) - 1})

        def normalized(a):
            return (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 0.1)

        return self.both(lambda v: ops.normalize(v, axes, 0.1)[0], normalized, x)

    def add_softmax(self, x):
        axis = self.axis(x)
        return self.both(lambda v: ops.softmax(v, axis), lambda a: softmax(a, axis), x)

    def add_linear(self, x):
        weights = self.weight([x.shape[-1], self.pick([1, 5, 16, 40, 600])], 0.3)
        return self.both(ops.matmul, np.matmul, x, weights)

    def add_attention(self, x):
        if len(x.shape) < 2 or sizes.estimate(*x.shape[:-1], x.shape[-2]) > 20 * LARGEST:
            return None
        square, offset = [*x.shape[:-2], x.shape[-1], x.shape[-1]], self.pick([None, 0, 2])
        q, k, v = (
            self.both(ops.matmul, np.matmul, x, self.weight(square[-2:], 0.2))
            if self.rng.random() < 0.7
            else x
            for _ in range(3)
        )

        def attended(q, k, v):
            scores = q @ np.swapaxes(k, -1, -2) * 0.25
            if offset is not None:
                scores = np.where(np.tri(*scores.shape[-2:], offset, bool), scores, -np.inf)
            return softmax(scores, -1) @ v

        return self.both(
            lambda *v: ops.attention(*v, 0.25, causal_offset=offset), attended, q, k, v
        )

    def add_conv(self, x):
        count, channels = len(x.shape) - 2, x.shape[1 % len(x.shape)]
        if not 1 <= count <= 2 or not isinstance(channels, int) or channels > 64:
            return None
        groups = self.pick([1, 1, 1, channels, np.gcd(channels, 2).item()])
        taps, stride, each = self.pick([1, 3, 3]), self.pick([1, 1, 2]), self.pick([1, 2, 32])
        each = min(each, 2) if groups > 2 else each
        weights = self.weight([groups * each, channels // groups, *[taps] * count], 0.3)
        edge, axes = [taps // 2] * count, tuple(range(2, 2 + count))

        def convolved(a, w):
            a = np.pad(a, [(0, 0)] * 2 + [(n, n) for n in edge])
            a = sliding_window_view(a, [taps] * count, axes)[
                :, :, *[slice(None, None, stride)] * count
            ]
            parts = zip(np.split(a, groups, 1), np.split(w, groups), strict=True)
            summed = ([1, *(n + count for n in axes)], [1, *axes])
            return np.moveaxis(np.concatenate([np.tensordot(*x, summed) for x in parts], -1), -1, 1)

        def ours(v, w):
            return ops.conv(v, w, [stride] * count, [1] * count, edge, edge, groups)

        return self.both(ours, convolved, x, weights)

    def add_pool(self, x):
        def pooled(a):
            a = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(1, 1)], constant_values=-np.inf)
            return sliding_window_view(a, 3, -1)[..., ::2, :].max(-1)

        return self.both(lambda v: ops.pool("maximum", v, [3], [2], [1], [1], [1]), pooled, x)

    def indices(self, x, axis, count):
        arrays = [self.rng.integers(0, array.shape[axis], count) for array in x.arrays]
        self.inputs.append(Pair(ops.placeholder(f"i{len(self.inputs)}", [count], "int64"), arrays))
        return self.inputs[-1]

    def add_take(self, x):
        axis = self.axis(x)
        index = self.indices(x, axis, self.pick([1, 5]))
        return self.both(lambda v, i: ops.take(v, i, axis), lambda a, i: a.take(i, axis), x, index)

    def add_scatter(self, x):
        axis, rank = self.axis(x), len(x.shape)
        is_input = self.rng.random() < 0.5
        target = (
            self.input(x.shape)
            if is_input
            else self.pick([y for y in self.pairs if y.shape == x.shape])
        )
        index = self.indices(x, axis, 2)

        def ours(old, new, i):
            own = ops.reshape(i, [2, *[1] * (rank - axis - 1)])
            return ops.scatter(
                old, [own if n == axis else n for n in range(rank)], ops.take(new, i, axis), "add"
            )

        def theirs(old, new, i):
            np.add.at(result := old.copy(), (*[slice(None)] * axis, i), new.take(i, axis))
            return result

        made = self.both(ours, theirs, target, x, index)
        if is_input:
            self.pairs.append(target)
            self.updates |= {target: made} if self.rng.random() < 0.7 else {}
        return made

    def add_scan(self, x):
        axis = self.axis(x)
        return self.both(lambda v: ops.scan(v, axis) / 8, lambda a: a.cumsum(axis) / 8, x)


def softmax(scores, axis):
    terms = np.exp(scores - scores.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)
