"""The CPU side of each operation. Importing any module here imports Numba.

An operation's module has its kernel, a function that describes one use of it as a step, and
`run`, which takes tensors. A `Program` runs any list of steps in one compiled call.
"""
