"""The Triton side of each operation. Importing any module here imports Triton.

Each operation's module has its kernels, `launch`, which trusts its arguments and accepts tiles,
and `operation`, the torch custom operation that calls `launch` with the table's tiles.
`accept_quantized` extends that operation to quantised weights. The router, the experts and the
gated delta rule are not public operations, and have only `launch`.

One row uses a matrix-vector loop, and more use tensor cores. Up to 32 rows, an operation is one
launch. `norm_topk`, `norm_argmax`, q/k norms, attention over more than 128 slots, and operations
with several quantised matrices take two. Quantised weights are unpacked in registers, so arithmetic
should limit them before memory does. The tiles come from compiler reports, and not from timings.
"""
