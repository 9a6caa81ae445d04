"""Reading a head's block with experts, which transformers' decoder layer holds, as our block."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from mtp.block.families import Family, family_of
from mtp.block.reader import LayerReader
from mtp.block.weights import BlockWeights
from mtp.head.config import HeadConfig
from mtp.head.rounding import Rounding
from mtp_kernels.compact import HalfTensor, stored
from mtp_kernels.experts import Experts
from mtp_kernels.weight import Weight


def block_family(config: HeadConfig) -> Family | None:
    """Return the family of a head's `block_config`, if our block computes the same."""
    return None if config.block_config is None else family_of(config.block_config["model_type"])


def drafts_eagerly(config: HeadConfig) -> bool:
    """Say whether drafting runs transformers' layer, as it must for latent attention."""
    return config.block_config is not None and block_family(config) is None


class HeadReader(LayerReader):
    def __init__(self, family: Family, config: HeadConfig, rounding: Rounding) -> None:
        super().__init__(family, config.rms_norm_eps)
        self._config = replace(config, zero_centered_gains=family.zero_centered_gains)
        self._rounding = rounding

    def checked_block(self, layer: Any) -> BlockWeights:
        block, config = self.block(layer), self._config
        if not block.has_sizes(config.hidden_size, config.head_dim):
            raise ValueError(
                f"the head's experts can't be chosen as its config says, {config.block_config}; "
                "correct the numbers of experts and groups there"
            )
        return block

    def weight(self, linear: Any) -> Weight:
        if len(linear.weight) <= 1:  # A shared expert's gate is a router of sorts.
            return Weight(linear.weight.detach(), None, linear.bias)
        return self._rounding.weight(linear.weight, linear.bias)

    def tensor(self, module: Any, name: str) -> Tensor:
        tensor: Tensor = getattr(module, name)
        return tensor.detach()

    def gain(self, norm: Any) -> Tensor:
        return self._config.gain(self.tensor(norm, "weight"))

    def experts(self, module: Any) -> Experts:
        count, hidden, inner = module.down_proj.shape
        gate_up = self._rounding.weight(_as_matrix(module.gate_up_proj), run=inner)
        down = self._rounding.weight(_as_matrix(module.down_proj), run=hidden)
        return Experts.of(count, (gate_up,), down)


def _as_matrix(stack: Tensor) -> Tensor:
    rows = stored(stack).flatten(0, 1)
    return HalfTensor(rows, stack.dtype) if isinstance(stack, HalfTensor) else rows
