"""The Triton side of each operation. Importing any module here imports Triton.

Each operation's module has its kernels, `launch`, which trusts its arguments and accepts tiles,
and `operation`, the torch custom operation that calls `launch` with the table's tiles.
`accept_quantized` extends that operation to quantised weights. The router, the experts and the
gated delta rule are not public operations, and have only `launch`.
"""
