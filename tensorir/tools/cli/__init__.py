"""The `tensorir` command. docs/command-line.md describes it.

`options` declares the commands, and `main` runs one and prints the result. A command takes its
options and an `Output` to fill in, and prints nothing itself.
"""

from tensorir.tools.cli.main import main

__all__ = ["main"]
