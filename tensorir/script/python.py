"""Python's operators and built-in functions, on parse-time values and on IR expressions.

Untrusted scripts can run these, so each one limits the size of its result.
"""

from __future__ import annotations

import functools
import numbers
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tensorir.errors import ScriptError
from tensorir.ir import COMPARISONS, INT64, Expr, IntImm, Operator, Var, build
from tensorir.script import expressions, forms, values
from tensorir.script.buffers import Region
from tensorir.script.limits import MAX_INTEGER_BITS, MAX_ITEM_NESTING, MAX_ITEMS
from tensorir.script.values import Value, describe, operand

V = TypeVar("V")

_OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod, "**": operator.pow, "&": operator.and_,
    "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge, "is": operator.is_, "is not": operator.is_not,
    "in": lambda a, b: a in b, "not in": lambda a, b: a not in b,
}  # fmt: skip


def is_dynamic(value: object) -> bool:
    """Whether `value` is a run-time value, so that operators on it build IR expressions."""
    return isinstance(value, Expr | Value)


def binary(op: str, a: object, b: object) -> object:
    if op in ("is", "is not"):
        return _OPERATORS[op](a, b)
    if op in ("in", "not in") and (_holds_dynamic(a) or _holds_dynamic(b)):
        options = values.items(b, 'the operand of "in"')
        found = _connective("or")([_equal(a, option) for option in options])
        found = bool(found) if isinstance(found, IntImm) else found
        return found if op == "in" else unary("not", found)
    if not (is_dynamic(a) or is_dynamic(b)):
        if op in COMPARISONS and (_holds_dynamic(a) or _holds_dynamic(b)):
            return _compare_lists(op, a, b)
        return _on_python_values(op, a, b)
    if op == "**":
        return build.power(operand(a), operand(b))
    result = build.binary(cast(Operator, op), operand(a), operand(b))
    if op == "/":
        build.require_float_division(result)
    return result


def _holds_dynamic(value: object) -> bool:
    return any(map(_holds_dynamic, value)) if isinstance(value, tuple | list) else is_dynamic(value)


def _equal(a: object, b: object) -> object:
    """Compare items of lists, which need not be numbers."""
    if a is b and isinstance(a, Expr) and a.is_index:
        return True
    if is_dynamic(a) or is_dynamic(b):
        if not all(isinstance(x, Expr | Region | numbers.Real) for x in (a, b)):
            return a is b
    return binary("==", a, b)


def _compare_lists(op: str, a: object, b: object) -> object:
    """Python would compare the expressions in them by identity."""
    if op not in ("==", "!="):
        raise ScriptError(f'"{op}" does not apply to lists of expressions')
    if not (isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b)):
        return op == "!="
    equal = _connective("and")([*map(_equal, a, b)])
    equal = bool(equal) if isinstance(equal, IntImm) else equal
    return equal if op == "==" else unary("not", equal)


def _on_python_values(op: str, a: object, b: object) -> object:
    if isinstance(a, int) and isinstance(b, int):
        bits = {"**": (abs(a).bit_length() - 1) * b, "<<": b}.get(op, 0)
        if bits > MAX_INTEGER_BITS:
            raise _too_large()
    elif op == "*" and (count := next((n for n in (a, b) if isinstance(n, int)), None)):
        if any(isinstance(x, str | tuple | list) and len(x) * count > MAX_ITEMS for x in (a, b)):
            raise _too_many()
    elif op == "%" and isinstance(a, str):
        _check_format(" ".join(re.findall(r"%[^a-z%]*", a)))
    elif isinstance(a, tuple | list) and isinstance(b, tuple | list):
        a, b = tuple(a), tuple(b)
    try:
        result = _OPERATORS[op](a, b)
    except ZeroDivisionError:
        raise ScriptError("a constant is divided by zero") from None
    except OverflowError:
        raise ScriptError(f'the result of "{op}" is too large') from None
    except (TypeError, ValueError, KeyError):
        raise ScriptError(f'"{op}" does not apply to {describe(a)} and {describe(b)}') from None
    return bounded(values.plain(result))


def unary(op: str, value: Any) -> object:
    if not is_dynamic(value):
        if op == "not":
            return not holds(value)
        if not isinstance(value, int if op == "~" else int | float):
            raise ScriptError(f'"{op}" does not apply to {describe(value)}')
        return -value - 1 if op == "~" else -value if op == "-" else +value
    if op == "not":
        return build.logical_not(values.truth(value, vector=True))
    if op == "~":
        return build.invert(values.expression(value))
    return build.negate(values.expression(value)) if op == "-" else values.expression(value)


def holds(value: object) -> bool:
    """Evaluate a condition that must be known at parse time."""
    if is_dynamic(value) and not isinstance(value, IntImm):
        raise ScriptError(f"this condition must be a constant, but it is {describe(value)}")
    try:
        return bool(value)
    except ValueError as error:
        raise ScriptError(str(error)) from None


def bounded(value: V) -> V:
    """Return `value`, after checking it against the size limits."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise _too_large()
    if isinstance(value, str) and len(value) > MAX_ITEMS:
        raise _too_many()
    level: list[object] = [value]
    count = 0
    for _ in range(MAX_ITEM_NESTING + 1):
        inner = [x.values() if type(x) is dict else x for x in level if isinstance(x, tuple | dict)]
        if not inner:
            return value
        if (count := count + sum(map(len, inner))) > MAX_ITEMS:
            raise _too_many()
        level = [item for container in inner for item in container]
    raise ScriptError(f"lists are nested deeper than the limit of {MAX_ITEM_NESTING}")


def _too_large() -> ScriptError:
    return ScriptError(f"this constant has more bits than the limit of {MAX_INTEGER_BITS}")


def _too_many() -> ScriptError:
    return ScriptError(f"this value has more items than the limit of {MAX_ITEMS}")


def _check_format(spec: str) -> None:
    if re.search(r"\d{4}|\*", spec):
        raise ScriptError("the width of a formatted field must be at most 999")


def formatted(value: object, conversion: str = "", spec: str = "") -> str:
    if isinstance(value, IntImm | Var):
        value = value.value if isinstance(value, IntImm) else value.name
    if is_dynamic(value) or callable(value) or isinstance(value, tuple | dict):
        raise ScriptError(f"{describe(value)} cannot be formatted as a string")
    _check_format(spec)
    try:
        return format(repr(value) if conversion == "r" else value, spec)
    except (TypeError, ValueError, OverflowError):
        raise ScriptError(f'"{spec}" is not a format for {describe(value)}') from None


def subscript(container: Any, key: object) -> object:
    if not hasattr(container, "__getitem__"):
        raise ScriptError(f"{describe(container)} cannot be indexed")
    is_computed = isinstance(key, Expr) and not isinstance(key, IntImm)
    if is_computed and not isinstance(container, Mapping | Value):
        raise ScriptError(f"{describe(container)} is not a buffer, so its index must be a constant")
    try:
        return values.plain(container[key])
    except (LookupError, TypeError, ValueError):
        raise ScriptError(f"{describe(container)} has no item at {describe(key)}") from None


def _range(
    start: object, stop: object = None, step: object = None, *, annotations: object = None
) -> object:
    """Constant bounds give a Python range, which a loop or a comprehension can then iterate."""
    given = [x for x in (start, stop, step) if x is not None]
    is_plain = annotations is None and all(type(x) is int for x in given)
    if is_plain and step != 0 and (stop is not None or step is None):
        return range(*cast(list[int], given)) if given else forms.loop("serial", start)
    return forms.loop("serial", start, stop, step, annotations=annotations)


def sequence(value: object, what: str = "this argument") -> tuple[object, ...]:
    """The items of a list, or of a range whose bounds are constant expressions."""
    if isinstance(value, forms.Loops) and len(value.ranges) == 1:
        span = value.ranges[0]
        start, step = value.stepping or (span.min, IntImm(1))
        first, stride, count = (
            values.whole(x, "a bound of this range", -(2**63), 2**63)
            for x in (start, step, span.extent)
        )
        value = range(first, first + stride * count, stride)
    return values.items(value, what)


def _reversed(seq: object) -> object:
    if isinstance(seq, forms.Loops) and len(seq.ranges) == 1 and seq.stepping is None:
        span = seq.ranges[0]
        return forms.loop(
            seq.kind, span.min + span.extent - 1, span.min - 1, -1, seq.thread, seq.annotations
        )
    return (seq if isinstance(seq, range) else sequence(seq))[::-1]


def _extreme(op: Operator, choose: Callable[[Any], object]) -> Callable[..., object]:
    def function(*given: object) -> object:
        operands = [*map(operand, sequence(given[0]) if len(given) == 1 else given)]
        if not operands:
            raise ScriptError(f"{op} needs at least one value")
        if len(operands) > 1 and any(map(is_dynamic, operands)):
            return expressions.reduction(op)(*operands)
        return choose(operands)

    return function


def _connective(op: Operator) -> Callable[[object], object]:
    def function(iterable: object) -> object:
        parts = sequence(iterable)
        if any(map(is_dynamic, parts)):
            return expressions.reduction(op)(*parts)
        return (all if op == "and" else any)(map(holds, parts))

    return function


def _sum(iterable: object, start: object = 0) -> object:
    parts = [*map(operand, sequence(iterable))]
    if parts and type(start) is int and start == 0 and isinstance(parts[0], Expr):
        start = parts.pop(0)
    return functools.reduce(functools.partial(binary, "+"), parts, start)


def _number(kind: Callable[[Any], object]) -> Callable[[object], object]:
    def function(x: object) -> object:
        value = x.value if isinstance(x, IntImm) else x
        if not isinstance(value, int | float | str):
            hint = 'To convert a run-time value, use a cast such as T.cast(x, "float32").'
            raise ScriptError(f"expected a constant, but got {describe(value)}", hint=hint)
        try:
            return bounded(kind(value))
        except (TypeError, ValueError, OverflowError):
            raise ScriptError(f"this function does not apply to {describe(value)}") from None

    return function


BUILTINS: dict[str, Callable[..., object]] = {
    "range": _range,
    "len": lambda obj: len(sequence(obj)),
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    "all": _connective("and"),
    "any": _connective("or"),
    "sum": _sum,
    "abs": lambda x: abs(x) if isinstance(x, int | float) else expressions.absolute(x),
    "pow": lambda base, exp: binary("**", base, exp),
    "divmod": lambda a, b: (binary("//", a, b), binary("%", a, b)),
    "int": _number(int),
    "float": _number(float),
    "round": _number(round),
    "bool": holds,
    "str": lambda x: formatted(x),
    "tuple": lambda iterable=(): sequence(iterable),
    "list": lambda iterable=(): sequence(iterable),
    "dict": lambda **entries: bounded(entries),
    "reversed": _reversed,
    "TypeVar": lambda name, bound=None: Var("", INT64),
    "enumerate": lambda iterable: bounded(tuple(enumerate(sequence(iterable)))),
    "zip": lambda *lists, strict=False: bounded(tuple(zip(*map(sequence, lists), strict=False))),
}
