"""The operations of a draft step and of a base's pass: for a GPU, for a CPU and in plain torch.

Each operation's module checks the arguments and holds the torch path. Its kernels are in the
modules of the same name under `triton_ops` and `cpu_ops`, which are imported only when needed.
"""

from mtp_kernels.argmax import norm_argmax
from mtp_kernels.attention import cache_attention
from mtp_kernels.concat import norm_concat_linear
from mtp_kernels.gate import norm_gate
from mtp_kernels.linear import norm_linear
from mtp_kernels.qkv import norm_qkv_rope
from mtp_kernels.quantize import quantize_rows
from mtp_kernels.residual import linear_residual
from mtp_kernels.swiglu import norm_swiglu
from mtp_kernels.topk import norm_topk

__all__ = [
    "cache_attention",
    "linear_residual",
    "norm_argmax",
    "norm_concat_linear",
    "norm_gate",
    "norm_linear",
    "norm_qkv_rope",
    "norm_swiglu",
    "norm_topk",
    "quantize_rows",
]
