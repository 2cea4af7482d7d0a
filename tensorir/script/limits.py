"""Limits on a script. They are far above real use, and only stop runaway time or memory use."""

from tensorir.errors import ScriptError
from tensorir.ir import stmt

MAX_SOURCE = 1 << 24  # characters
MAX_NESTING = stmt.MAX_NESTING  # loops, blocks, branches and macro calls
MAX_PARENTHESES = 20_000  # expressions are walked without recursion
MAX_EXPANSION = 1 << 21  # characters of source that macros and comprehensions repeat, in all
MAX_ITEMS = 1 << 16  # in a tuple, list or dictionary, at any depth, or in a computed string
MAX_ITEM_NESTING = 16
MAX_INTEGER_BITS = 2048
MAX_RANK = 64


class LimitError(ScriptError):
    """A script exceeds a limit, so parsing stops at once."""
