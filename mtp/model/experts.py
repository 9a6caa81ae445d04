"""The routed experts of a quantised model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from mtp_kernels import experts
from mtp_kernels.backend import resolve_backend
from mtp_kernels.experts import Choice, Experts
from mtp_kernels.formats import CHUNK
from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight

# How transformers describes a family's experts to its own kernels, if they are plain SwiGLU MLPs.
_PLAIN = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}


def can_be_quantized(module: Any) -> bool:
    """Say whether a module is routed experts that `QuantizedExperts` computes, in whole blocks."""
    return (
        all(getattr(module, name, None) is value for name, value in _PLAIN.items())
        and isinstance(getattr(module, "act_fn", None), nn.SiLU | SiLUActivation)
        and module._apply_gate.__module__ == moe.__name__
        and module.state_dict().keys() == {"gate_up_proj", "down_proj"}
        and not getattr(module, "has_post_expert_norm", False)
        and not any(size % CHUNK for size in module.down_proj.shape[1:])
    )


class QuantizedExperts(nn.Module):
    """Stands in for a family's own, and runs the products that the fused target does."""

    def __init__(self, count: int, gate_up: tuple[Tensor, ...], down: Tensor) -> None:
        """The matrices have one expert's rows after another's, as `Experts.of` takes them."""
        super().__init__()
        self.num_experts = count
        names = ("gate_up_proj",) if len(gate_up) == 1 else ("gate_proj", "up_proj")
        self.names = (*names, "down_proj")
        for name, matrix in zip(self.names, (*gate_up, down), strict=True):
            self.register_parameter(name, nn.Parameter(matrix, requires_grad=False))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        *gate_up, down = (Weight(getattr(self, name)) for name in self.names)
        x, weights = (
            hidden_states.to(down.data.dtype),
            Experts.of(self.num_experts, (*gate_up,), down),
        )
        backend, choice = (
            resolve_backend("auto", x, down.data),
            Choice(top_k_index, top_k_weights.float()),
        )
        return experts.run(backend, torch.zeros_like(x), x, Norm(), weights, choice)
