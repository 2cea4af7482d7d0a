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


class ArgumentError(TensorIRError):
    """A kernel was called with invalid arguments. Nothing has been written."""


class KernelError(TensorIRError):
    """A run-time check failed. The outputs may be partly written."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint that suggests the closest known name, or "" if none is close."""
    import difflib  # Imported here, so that only failing programs pay for it.

    by_lower = {candidate.lower(): candidate for candidate in known if candidate != name}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    return f'Did you mean "{by_lower[nearest[0]]}"?' if nearest else ""


def suggest(name: str, known: Collection[str]) -> str:
    """Like `did_you_mean`, but lists all the known names if none is close."""
    return did_you_mean(name, known) or f"It has {', '.join(known) or 'none'}."
