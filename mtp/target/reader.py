"""Reading a base's layers, and refusing any module that may compute something else."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from mtp.block.reader import LayerReader
from mtp.block.weights import AttentionWeights, BlockWeights
from mtp.model.delta import SplitProjection, TiledLinear
from mtp.model.experts import QuantizedExperts
from mtp.model.linear import QuantizedLinear
from mtp.target.stock import NotFusableError, StockCode
from mtp_kernels.compact import CompactTensor
from mtp_kernels.experts import Experts
from mtp_kernels.weight import Weight

# Buffers for the gains that a base stores less one. Each reading fills the same ones again, so
# that graphs stay valid.
Gains = dict[Hashable, Tensor]

_EXPERTS_CODE = (None, "auto", "eager", "grouped_mm", "batched_mm")


class CheckingReader(LayerReader):
    def __init__(
        self, code: StockCode, model: Any, multiplier: float, gains: Gains, takes_bf16: bool
    ) -> None:
        """`model` holds the layers, whose stream is to be divided by the `multiplier`."""
        self._code, self._config, self._like = code, model.config, model.embed_tokens.weight
        self._gains, self._gains_read, self._takes_bf16 = gains, 0, takes_bf16
        self._eps_name = "eps" if code.family.zero_centered_gains else "variance_epsilon"
        self._own_eps = getattr(code.expect(model.norm, "RMSNorm"), self._eps_name)
        super().__init__(code.family, self._own_eps / multiplier**2)

    def checked_block(self, layer: Any, index: int, head_dim: int) -> BlockWeights:
        config = self._config
        block = self.block(layer, window := self._family.window(config, index))
        if not block.has_sizes(self._like.shape[-1], head_dim):
            raise self._code.refusal(layer, "has tensors whose shapes don't fit together")
        usual: dict[str, Any] = {"layer_idx": index}
        if isinstance(mixer := block.mixer, AttentionWeights):
            module, group = layer.self_attn, mixer.out.data.shape[1] / mixer.qkv[1].outputs
            usual |= {"head_dim": head_dim, "num_key_value_groups": group, "is_causal": True}
            if module.config is not config or getattr(module, "sliding_window", window) != window:
                raise self._code.refusal(module, "has settings of its own")
        else:
            module, convolution = (
                layer.linear_attn,
                self._code.expect(layer.linear_attn.conv1d, nn.Conv1d),
            )
            usual |= {"activation": "silu"}
            if convolution.bias is not None or getattr(module.norm, "activation", "silu") != "silu":
                raise self._code.refusal(module, "has settings of its own")
        for name, value in usual.items():
            if getattr(module, name) != value:
                raise self._code.refusal(module, f"has an unusual {name}")
        jitter = getattr(getattr(layer, self._family.ffn), "jitter_noise", 0)
        is_random = getattr(module, "attention_dropout", 0) or jitter
        if module.training and (is_random or layer.gradient_checkpointing):
            raise NotFusableError("the model is in training mode; call model.eval()")
        return block

    def expect(self, module: Any, kind: str) -> Any:
        self._code.expect(module, kind)
        if kind in ("MLP", "Experts"):
            is_torchs = isinstance(module.act_fn, nn.SiLU)
            self._code.expect(module.act_fn, nn.SiLU if is_torchs else activations.SiLUActivation)
        return module

    def weight(self, linear: Any, kind: type[nn.Linear] = QuantizedLinear) -> Weight:
        self._code.expect(linear, kind if type(linear) is kind else nn.Linear)
        bias = None if linear.bias is None else self.matrix(linear, "bias")
        return Weight(self.matrix(linear, "weight"), None, bias, self._takes_bf16)

    def projections(
        self, module: Any, runs: tuple[int, ...]
    ) -> tuple[list[Weight], tuple[int, ...]]:
        if type(module) is not SplitProjection:
            return super().projections(module, runs)
        self._code.expect(module, SplitProjection)
        return [self.weight(module.qkv), self.weight(module.z)], (1, 1, 1, 1)

    def delta_out(self, linear: Any) -> tuple[Weight, bool]:
        is_tiled = type(linear) is TiledLinear
        return self.weight(linear, TiledLinear if is_tiled else QuantizedLinear), is_tiled

    def gain(self, norm: Any) -> Tensor:
        if getattr(self._code.expect(norm, "RMSNorm"), self._eps_name) != self._own_eps:
            raise self._code.refusal(norm, "has an epsilon of its own")
        gain = self.tensor(norm, "weight")
        if not self._family.zero_centered_gains:
            return gain
        self._gains_read += 1
        whole = gain.detach().float() + 1
        return self._gains.setdefault((self._gains_read, gain.shape, gain.device), whole).copy_(
            whole
        )

    def experts(self, module: Any) -> Experts:
        if type(module) is QuantizedExperts:
            names = self._code.expect(module, QuantizedExperts).names
            matrices = [self.matrix(module, name) for name in names]
        else:
            if self.expect(module, "Experts").config._experts_implementation not in _EXPERTS_CODE:
                raise self._code.refusal(module, "has an experts_implementation that is unknown")
            matrices = [self.matrix(module, n).flatten(0, 1) for n in ("gate_up_proj", "down_proj")]
        *gate_up, down = (Weight(matrix, takes_bf16=self._takes_bf16) for matrix in matrices)
        return Experts.of(module.num_experts, tuple(gate_up), down)

    def tensor(self, module: Any, name: str) -> Tensor:
        return self.matrix(module, name, torch.float32)

    def matrix(self, module: nn.Module, name: str, wider: torch.dtype | None = None) -> Tensor:
        # A parametrised module computes this attribute, and has no such parameter.
        tensor, like = module._parameters.get(name, module._buffers.get(name)), self._like
        is_known = type(tensor) in (nn.Parameter, Tensor) or isinstance(tensor, CompactTensor)
        if tensor is None or not is_known or tensor.layout != torch.strided:
            raise self._code.refusal(module, f"has a {name} that isn't a plain parameter")
        is_alike = tensor.dtype in (like.dtype, wider) and tensor.device == like.device
        if not is_alike or not tensor.is_contiguous():
            raise self._code.refusal(
                module, "differs from the embeddings in dtype, device or layout"
            )
        return tensor
