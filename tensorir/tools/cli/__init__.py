"""The `tensorir` command. docs/command-line.md describes it.

`options` declares the commands, and `main` runs one and reports how it went. A command takes
its options and an `Outcome` to fill, and prints nothing itself.
"""

from tensorir.tools.cli.main import main

__all__ = ["main"]
