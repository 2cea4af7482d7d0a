"""The reference interpreter, which defines what a program means independently of the compiler.

It shares no code with the simplifier or the passes, so that it can test them. Each node is
translated to a Python closure once, and the closures run the loops in program order.
"""

from tensorir.interpreter.functions import can_interpret, interpret

__all__ = ["can_interpret", "interpret"]
