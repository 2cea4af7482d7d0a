"""Prints the IR as TVMScript, in the classic dialect or in TVM 0.27's ("s_tir")."""

from tensorir.ir.printer import display
from tensorir.ir.printer.excerpts import Excerpt, excerpt, summary, underlined
from tensorir.ir.printer.functions import to_script

__all__ = ["Excerpt", "display", "excerpt", "summary", "to_script", "underlined"]
