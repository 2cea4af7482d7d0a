"""Limits on a script. They are far above real use, and only stop runaway time or memory use."""

from tensorir.ir import stmt

MAX_SOURCE = 1 << 24  # characters
MAX_NESTING = stmt.MAX_NESTING  # loops, blocks, branches and macro calls
MAX_PARENTHESES = 20_000  # expressions are walked without recursion
MAX_WORK = 3 << 20  # in the units of `budget`
WORK_PER_CHARACTER = 8  # in addition, so that a script is not refused merely for being long
MAX_ITEM_NESTING = 16  # lists are walked recursively
MAX_RANK = 64
