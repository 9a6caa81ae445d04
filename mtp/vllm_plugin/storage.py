"""Where one rank's part of a head's tensors goes, and in what form."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from mtp.vllm_plugin.options import backend_of
from mtp_kernels import quantize_rows
from mtp_kernels.ops import EagerOps
from mtp_kernels.weight import Weight


class Storage(nn.Module):
    """Holds them as parameters, since those are what vLLM can keep while an engine sleeps.

    They are in none of vLLM's own layers, whose weights it may repack.
    """

    def __init__(self, vllm_config: VllmConfig, wants_int8: bool) -> None:
        super().__init__()
        self.backend = backend_of(vllm_config)
        device, dtype = vllm_config.device_config.device, vllm_config.model_config.dtype
        self.like = torch.empty(0, device=device, dtype=dtype)
        # Our torch path converts an int8 matrix at every call, which is slower than none.
        self.is_int8 = wants_int8 and self.backend != "torch"
        self.ops = EagerOps(self.backend, dtype)
        self.held = nn.ParameterList()

    def hold(self, tensor: Tensor) -> Tensor:
        self.held.append(parameter := nn.Parameter(tensor, requires_grad=False))
        return parameter

    def put(self, tensor: Tensor) -> Tensor:
        return self.hold(tensor.to(self.like, copy=True, memory_format=torch.contiguous_format))

    def weight(
        self, matrix: Tensor, bias: Tensor | None = None, columns: slice = slice(None)
    ) -> Weight:
        bias = None if bias is None else self.put(bias)
        if not self.is_int8:
            return Weight(self.put(matrix[:, columns]), None, bias)
        values, scale = quantize_rows(matrix.to(self.like.device))
        return Weight(self.hold(values[:, columns].contiguous()), self.hold(scale), bias)
