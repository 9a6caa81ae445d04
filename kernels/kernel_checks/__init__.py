"""Checks of the Triton kernels that need no GPU, for tests and benchmarks. Not in the wheel.

Numbers: an error against fp64 of at most 1.25 times unfused torch's, plus rounding. Experts and
gated delta layers are compared with torch in fp32.

Memory: no access out of bounds under a shuffled grid, no false promise of alignment, at most 1.05
times a weight's bytes read, and right results past 2^31 elements.

Code: no spills, shared memory within the limit, and 128-bit loads, at real models' shapes.

To try other tiles, give `examples.make_example(...).launch` a `Tiles` inside
`strict_interpreter()`, and check the result with `accuracy.assert_accurate`. Triton's own
interpreter computes bf16 wrongly, and on Triton 3.6 with NumPy 2.4 it can't run `cache_attention`.
"""
