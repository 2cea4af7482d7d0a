"""Syntax highlighting for terminals and HTML. Pygments is imported only when it is needed."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pygments.formatters import HtmlFormatter

Language = Literal["python", "diff"]


def show(text: str, language: Language = "python") -> None:
    """Print text: in colour in a terminal or a notebook, and plain in a pipe or under NO_COLOR."""
    stream = sys.stdout
    if os.environ.get("NO_COLOR") or stream is None:
        print(text)
    elif type(stream).__module__.startswith("ipykernel"):  # A notebook, unless it is redirected.
        bundle = {"text/plain": text, "text/html": as_html(text, language)}
        sys.modules["IPython.display"].display(bundle, raw=True)
    elif hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb":
        print(_for_terminal(text, language))
    else:
        print(text)


def _for_terminal(text: str, language: Language) -> str:
    """Highlight with the terminal's own sixteen colours, which suit its background."""
    from pygments import highlight, token
    from pygments.formatters import TerminalFormatter
    from pygments.lexers import get_lexer_by_name

    # Each Pygments scheme suits one background: blue vanishes on black, and grey on white.
    colours = {
        token.Token: "",
        token.Comment: "brightblack",
        token.Keyword: "magenta",
        token.Operator.Word: "magenta",
        token.Name.Builtin: "brightblue",
        token.Name.Class: "brightblue",
        token.Name.Decorator: "brightblue",
        token.Name.Function: "brightblue",
        token.Number: "cyan",
        token.String: "green",
        token.Generic.Deleted: "red",
        token.Generic.Inserted: "green",
        token.Generic.Subheading: "brightblack",
    }
    formatter: TerminalFormatter[str] = TerminalFormatter(
        colorscheme={kind: (colour, colour) for kind, colour in colours.items()}
    )
    return highlight(text, get_lexer_by_name(language), formatter).rstrip("\n")


def as_html(text: str, language: Language = "python") -> str:
    """An HTML element with inline styles."""
    return f'<pre style="line-height: 1.3; overflow-x: auto">{spans(text, language)}</pre>'


def for_notebook(text: str, language: Language = "python") -> str | None:
    """The result for `_repr_html_`. If it is None, a notebook shows the plain text."""
    return None if os.environ.get("NO_COLOR") else as_html(text, language)


def spans(text: str, language: Language = "python") -> str:
    """The text as HTML, escaped and coloured."""
    from pygments import highlight
    from pygments.lexers import get_lexer_by_name

    return highlight(text, get_lexer_by_name(language), _html_formatter()).rstrip("\n")


@functools.cache
def _html_formatter() -> HtmlFormatter[str]:
    from pygments import token
    from pygments.formatters import HtmlFormatter
    from pygments.style import Style

    class MidTones(Style):
        """A notebook does not report its theme, so these colours are legible on light and dark."""

        styles = {  # noqa: RUF012
            token.Comment: "italic #808890",
            token.Keyword: "bold #a055d8",
            token.Operator.Word: "bold #a055d8",
            token.Name.Builtin: "#2a7fd4",
            token.Name.Class: "bold #2a7fd4",
            token.Name.Decorator: "#2a7fd4",
            token.Name.Function: "bold #2a7fd4",
            token.Number: "#b8690f",
            token.String: "#1b9173",
            token.Generic.Deleted: "#dc4446",
            token.Generic.Inserted: "#24963f",
            token.Generic.Subheading: "#808890",
        }

    return HtmlFormatter(style=MidTones, noclasses=True, nowrap=True)
