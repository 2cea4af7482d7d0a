"""`build`, `lower`, `interpret`, `load_module` and `explain`.

This file imports nothing, so that loading a library does not load LLVM.
"""
