"""The reference interpreter: what a program means, stated apart from the compiler.

It shares nothing with the simplifier or the passes, so that it can judge them. Each node is turned
into a Python closure once, and the closures run the loops in the written order.
"""

from tensorir.interpreter.functions import can_interpret, interpret

__all__ = ["can_interpret", "interpret"]
