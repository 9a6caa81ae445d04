"""The routed experts of a quantised model."""

import torch
from torch import Tensor, nn

from mtp_kernels import experts
from mtp_kernels.backend import resolve_backend
from mtp_kernels.experts import Choice, Experts
from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight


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
        path, choice = (
            resolve_backend("auto", x, down.data),
            Choice(top_k_index, top_k_weights.float()),
        )
        return experts.run(path, torch.zeros_like(x), x, Norm(), weights, choice)
