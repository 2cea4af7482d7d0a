"""The errors that users see. Any other exception that escapes the package is a compiler bug."""

from collections.abc import Callable, Collection, Iterable


class TensorIRError(Exception):
    """An error with a cause, a place in the program, and a hint that says what to do.

    The place may be a function, which is called only when the error is shown. Searches discard most
    errors unread, and printing a program costs more than refusing a step.
    """

    def __init__(self, cause: str, *, place: str | Callable[[], str] = "", hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place
        self.hint = hint

    def __str__(self) -> str:
        if callable(self.place):
            self.place = self.place()
        lines = [self.cause, self.place, self.hint and f"  {self.hint}"]
        return "\n".join(line for line in lines if line)

    def __reduce__(self) -> tuple[object, ...]:
        str(self)  # Render the place: a function cannot be pickled, but its text can.
        return type(self), (self.cause,), self.__dict__


class ScriptError(TensorIRError):
    """Text that is not a valid program. `line` and `column` count from 1; 0 is unknown."""

    def __init__(
        self,
        cause: str,
        *,
        place: str = "",
        hint: str = "",
        filename: str = "",
        line: int = 0,
        column: int = 0,
    ) -> None:
        super().__init__(cause, place=place, hint=hint)
        self.filename = filename
        self.line = line
        self.column = column

    def __str__(self) -> str:
        where = f"{self.filename}:{self.line}:{self.column}: " if self.line else ""
        return where + super().__str__()


class LimitError(ScriptError):
    """A program exceeds a limit on its size, or on the work of evaluating it."""


class ScheduleError(TensorIRError):
    """A schedule step was refused. The schedule is unchanged."""


class BuildError(TensorIRError):
    """A program that cannot be compiled for the target."""


class ModelError(TensorIRError):
    """A model is invalid, or uses something that cannot be compiled."""


class ArgumentError(TensorIRError):
    """A kernel was called with invalid arguments. Nothing has been written."""


class KernelError(TensorIRError):
    """A run-time check failed. The outputs may be partly written."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint with the known name that `name` misspells or abbreviates, or "" if there is none."""
    typed = _folded(name)
    scored = [(_mistakes(typed, _folded(other)), other) for other in known if other != name]
    plausible = [(count, other) for count, other in scored if count is not None]
    nearest = min(plausible, default=None)
    return f'Did you mean "{nearest[1]}"?' if nearest else ""


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _mistakes(typed: str, meant: str) -> float | None:
    """How far `typed` is from `meant`, or None if it is more likely to be a different word."""
    shorter, longer = sorted((len(typed), len(meant)))
    if typed == meant:
        return 0
    if shorter < 2 or longer > 100:
        return None
    if longer - shorter <= 3:
        count, starts_alike = _edit_distance(typed, meant), typed[0] == meant[0]
        allowed = 3 if shorter >= 12 else 2 if shorter >= 7 else 1
        if longer >= 5 and starts_alike and typed[-1] == meant[-1]:
            allowed = max(allowed, 2)
        # Short words that differ only in their first letter, as cpu and gpu do, are not typos.
        is_other_word = longer <= 4 and not starts_alike and typed[1:] == meant[1:]
        if count <= allowed and not is_other_word:
            return count
    is_abbreviated = shorter >= 3 and meant.startswith(typed)
    is_spelt_out = shorter >= max(3, longer / 2) and typed.startswith(meant)
    return 3 + (longer - shorter) / 100 if is_abbreviated or is_spelt_out else None


def _edit_distance(a: str, b: str) -> int:
    """The fewest insertions, deletions, replacements and swaps of neighbours that turn a into b."""
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b, 1):
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (x != y)))
            if i > 1 and j > 1 and x == b[j - 2] and y == a[i - 2]:
                row[-1] = min(row[-1], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]


def suggest(name: str, known: Collection[str]) -> str:
    """Like `did_you_mean`, but lists all the known names if none is close."""
    return did_you_mean(name, known) or f"It has {', '.join(known) or 'none'}."
