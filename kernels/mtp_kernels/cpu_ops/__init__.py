"""The CPU side of each operation. Importing any module here imports Numba.

An operation's module has its kernel, and a function that describes one use of it as a step. A
`Recorder` collects steps, and a `Program` runs them in one compiled call. The innermost loops are
compiled apart, each when a weight or a cache first needs it.
"""
