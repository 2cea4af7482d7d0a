"""Calling a kernel, on any target: argument checks, output allocation and timing."""
