"""The parts of scripts/benchmark_loops.py.

`translate` walks a program of plain loops, and `to_c` and `to_numba` spell it for the peers.
`contenders` compiles each contender and runs it in a process of its own, which is `worker`.
"""
