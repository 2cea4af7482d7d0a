"""Calling a compiled model. Nothing here needs LLVM, the parser or isl."""
