"""The linear layer of a quantised model. Its embeddings are torch's own, with such a weight."""

from collections import Counter

from torch import Tensor, nn

from mtp_kernels import norm_linear
from mtp_kernels.compact import CompactTensor
from mtp_kernels.quantized import QuantizedTensor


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


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters())


def format_shares(model: nn.Module) -> dict[str, float]:
    """Return the share of the compact matrices' weights that each format holds, largest first."""
    counts: Counter[str] = Counter()
    for matrix in model.parameters():
        if isinstance(matrix, CompactTensor):
            form = getattr(matrix, "format", matrix.contents.dtype)
            counts[str(form).removeprefix("torch.")] += matrix.numel()
    return {name: count / counts.total() for name, count in counts.most_common()}


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
