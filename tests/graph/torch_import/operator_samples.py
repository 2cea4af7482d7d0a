"""PyTorch's own samples for each operator, as cases for the importer."""

import contextlib
import io
import itertools
import logging
import re
import traceback
import warnings

import torch
from graph.torch_import.running import assert_same, flattened, runner
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tensorir.errors import ModelError
from tensorir.graph import from_torch

_MAX_ELEMENTS = 200_000  # of an operand; the evaluator is slow on more
_MAX_CONSIDERED = 60  # Some operators have thousands of samples.
_SELECTIONS = "topk", "kthvalue", "median"  # Which of several equal elements they index is open.
_NARROW = torch.bfloat16, torch.float16


class Sample(torch.nn.Module):
    """Takes the sample's tensors, and holds its other arguments."""

    def __init__(self, op, sample):
        super().__init__()
        self.function = op.op
        leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self.others = {n: x for n, x in enumerate(leaves) if not torch.is_tensor(x)}
        self.count = len(leaves)
        self.operands = lambda: [x.detach().clone() for x in leaves if torch.is_tensor(x)]

    def forward(self, operands):
        rest = iter(operands)
        leaves = [self.others[n] if n in self.others else next(rest) for n in range(self.count)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


def outcomes(pattern, dtype, limit, compiles, dynamic=False):
    """Yields the operator's name, the sample's position, the outcome and a detail."""
    dtype = getattr(torch, dtype)
    for op in op_db:
        name = ".".join(filter(None, (op.name, op.variant_test_name)))
        if not re.search(pattern, name) or not op.supports_dtype(dtype, "cpu"):
            continue
        torch.manual_seed(0)
        with _quiet():
            samples = [*itertools.islice(op.sample_inputs("cpu", dtype), _MAX_CONSIDERED)]
        count = min(limit, len(samples))
        for position in ((2 * n + 1) * len(samples) // (2 * count) for n in range(count)):
            with _quiet():
                outcome = _outcome(op, Sample(op, samples[position]), compiles, dynamic)
            yield name, position, *outcome


def _outcome(op, module, compiles, dynamic):
    try:
        operands = module.operands()
        if any(x.numel() > _MAX_ELEMENTS for x in operands):
            return "skipped", "too large"
        expected = flattened(module(operands))
        shapes = ([[torch.export.Dim.AUTO] * x.ndim for x in operands],) if dynamic else None
        program = torch.export.export(module, (module.operands(),), dynamic_shapes=shapes)
        assert_same(
            [x.new_zeros(x.shape) for x in flattened(program.module()(module.operands()))],
            [x.new_zeros(x.shape) for x in expected],
        )
    except Exception as error:
        return "skipped", type(error).__name__
    try:
        try:
            g = from_torch(program)
        except ModelError as error:
            return "refused", " ".join(error.cause.split()).removeprefix(
                "cannot compile this model: "
            )
        given = module.operands()
        results = flattened(runner(g, compiles)(given))
    except Exception:
        return "crashed", " | ".join(traceback.format_exc().splitlines()[-5:])
    try:
        if op.has_nondeterministic_output or "empty" in op.name:  # The elements are unspecified.
            results, expected = ([x.new_zeros(x.shape) for x in y] for y in (results, expected))
        if op.name in _SELECTIONS and operands[0].unique().numel() < operands[0].numel():
            results, expected = results[:1], expected[:1]
        assert_same(given, operands)
        _assert_same_or_more_exact(results, expected, module)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:200]
    return "right", ""


def _assert_same_or_more_exact(results, expected, module):
    """Some of PyTorch's kernels round every step to 16 bits, where ours keep float32."""
    try:
        assert_same(results, expected)
    except AssertionError:
        if not any(x.dtype in _NARROW for x in expected):
            raise
        exact = module([x.float() if x.dtype in _NARROW else x for x in module.operands()])
        assert_same(
            results, [x.to(y.dtype) for x, y in zip(flattened(exact), expected, strict=True)]
        )


@contextlib.contextmanager
def _quiet():
    """PyTorch prints much about a sample that it cannot export."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
