"""The linear layer of a quantised model. Its embeddings are torch's own, with such a weight."""

from torch import Tensor, nn

from mtp_kernels import norm_linear
from mtp_kernels.compact import CompactTensor


class QuantizedLinear(nn.Linear):
    """Runs the products that the fused target does."""

    def __init__(self, weight: CompactTensor, bias: Tensor | None = None) -> None:
        """`weight` may be a parameter already, as when it is the embeddings' too."""
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = _frozen(weight)
        if bias is not None:
            self.bias = _frozen(bias)

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(self.weight.dtype)  # Under autocast it may have another.
        return norm_linear(x, None, self.weight, 0.0, bias=self.bias)[1]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.weight!r}"


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
