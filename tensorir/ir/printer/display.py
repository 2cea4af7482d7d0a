"""Syntax highlighting for terminals and HTML. Pygments is imported only when it is needed."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pygments.formatter import Formatter

Language = Literal["python", "diff"]

# Each token type's colour in a terminal, and its style in HTML. Each Pygments scheme suits one
# background (blue vanishes on black, and grey on white), and a notebook does not report its theme.
# So these are the terminal's own sixteen colours, and mid-tones that are legible on light and dark.
_COLOURS = {
    "": ("", ""),
    "Comment": ("brightblack", "italic #808890"),
    "Keyword": ("magenta", "bold #a055d8"),
    "Operator.Word": ("magenta", "bold #a055d8"),
    "Name.Builtin": ("brightblue", "#2a7fd4"),
    "Name.Class": ("brightblue", "bold #2a7fd4"),
    "Name.Decorator": ("brightblue", "#2a7fd4"),
    "Name.Function": ("brightblue", "bold #2a7fd4"),
    "Number": ("cyan", "#b8690f"),
    "String": ("green", "#1b9173"),
    "Generic.Deleted": ("red", "#dc4446"),
    "Generic.Inserted": ("green", "#24963f"),
    "Generic.Subheading": ("brightblack", "#808890"),
}


def show(text: str, language: Language = "python") -> None:
    """Print text: in colour in a terminal or a notebook, and plain in a pipe or under NO_COLOR."""
    stream = sys.stdout
    if os.environ.get("NO_COLOR") or stream is None:
        print(text)
    elif type(stream).__module__.startswith("ipykernel"):  # A notebook, unless it is redirected.
        bundle = {"text/plain": text, "text/html": as_html(text, language)}
        sys.modules["IPython.display"].display(bundle, raw=True)
    elif hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb":
        print(_highlighted(text, language, "terminal"))
    else:
        print(text)


def as_html(text: str, language: Language = "python") -> str:
    """An HTML element with inline styles."""
    return f'<pre style="line-height: 1.3; overflow-x: auto">{spans(text, language)}</pre>'


def for_notebook(text: str, language: Language = "python") -> str | None:
    """The result for `_repr_html_`. If it is None, a notebook shows the plain text."""
    return None if os.environ.get("NO_COLOR") else as_html(text, language)


def spans(text: str, language: Language = "python") -> str:
    """The text as HTML, escaped and coloured."""
    return _highlighted(text, language, "html")


def _highlighted(text: str, language: Language, medium: Literal["terminal", "html"]) -> str:
    from pygments import highlight
    from pygments.lexers import get_lexer_by_name

    return highlight(text, get_lexer_by_name(language), _formatter(medium)).rstrip("\n")


@functools.cache
def _formatter(medium: Literal["terminal", "html"]) -> Formatter[str]:
    from pygments.formatters import HtmlFormatter, TerminalFormatter
    from pygments.style import Style
    from pygments.token import string_to_tokentype

    colours = {string_to_tokentype(name): pair for name, pair in _COLOURS.items()}
    if medium == "terminal":
        return TerminalFormatter(colorscheme={kind: (x, x) for kind, (x, _) in colours.items()})

    class MidTones(Style):
        styles = {kind: style for kind, (_, style) in colours.items()}  # noqa: RUF012

    return HtmlFormatter(style=MidTones, noclasses=True, nowrap=True)
