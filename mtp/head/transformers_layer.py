"""An MTP layer whose block is transformers' own decoder layer, less its attention."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, PreTrainedConfig

from mtp.head.config import MODEL_TYPE, SHARED_FIELDS, SIZE_LIMITS, HeadConfig
from mtp.head.families import FAMILIES
from mtp.head.families.family import TransformersBlock
from mtp.head.layer import HeadLayer

# Takes q, k and v as `attention_inputs` gives them, and returns [batch, seq, heads, v's size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _hand_over(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Move the family's scale into the queries, so that the usual one is right for all."""
    return options["attend"](q * (options["scaling"] * q.shape[-1] ** 0.5), k, v), None


AttentionInterface.register(MODEL_TYPE, _hand_over)


def _block_of(config: HeadConfig) -> TransformersBlock:
    blocks = {family.model_types[0]: family.block for family in FAMILIES if family.block}
    model_type = (config.block_config or {}).get("model_type")
    if model_type not in blocks:
        raise ValueError(
            f"block_config has model_type {model_type!r}, and this release runs "
            f"{', '.join(blocks)}; upgrade fused-mtp"
        )
    return blocks[model_type]


def layer_config(config: HeadConfig, **options: Any) -> PreTrainedConfig:
    """Return the config of a model whose only layer is like the head's block."""
    block, stored = _block_of(config), config.block_config or {}
    own = {key: stored[key] for key in block.keys if key in stored}
    limit = SIZE_LIMITS["intermediate_size"]
    for key, value in own.items():
        if isinstance(value, int | float) and not 0 <= value <= limit:
            raise ValueError(f"{key} must be from 0 to the limit of {limit}, got {value}")
    settings = {name: getattr(config, name) for name in SHARED_FIELDS} | own | dict(block.settings)
    settings |= {"num_hidden_layers": 1, "rope_parameters": dict(config.rope_parameters)}
    built: PreTrainedConfig = AutoConfig.for_model(stored["model_type"], **settings, **options)
    return built


class TransformersLayer(HeadLayer):
    """The block keeps no cache, and never sees a mask: `Attend` stands for both."""

    def _add_block(self, like: Tensor) -> None:
        package, name = _block_of(self.config).layer.split(".")
        modeling = import_module(f"transformers.models.{package}.modeling_{package}")
        # Only the eager experts run on every device and in every dtype, and copy no weights.
        options = {"attn_implementation": MODEL_TYPE, "experts_implementation": "eager"}
        with torch.device("meta"):
            self.block = getattr(modeling, name)(layer_config(self.config, **options), 0)
        # A router's bias decides between close scores, and is kept in fp32 as transformers does.
        state = {
            key: like.new_zeros(buffer.shape, dtype=torch.float32)
            for key, buffer in self.block.named_buffers()
        }
        for key, parameter in self.block.named_parameters():
            is_bias = key.endswith("bias")
            state[key] = (
                like.new_zeros(len(parameter)) if is_bias else self._new(like, *parameter.shape)
            )
        self.block.load_state_dict(state, assign=True)

    def run(self, x: Tensor, cos_sin: Tensor, attend: Attend) -> Tensor:
        """Run the whole block on `x` [batch, seq, H]."""
        out: Tensor = self.block(x, **_arguments(x, cos_sin, attend))
        return out

    def attention_inputs(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = []

        def keep(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            inputs.append((q, k, v))
            return v.new_zeros(*x.shape[:2], q.shape[1], v.shape[3])

        self.block.self_attn(self.block.input_layernorm(x), **_arguments(x, cos_sin, keep))
        return inputs[0]

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        unused_angles = x.new_zeros(*x.shape[:2], self.config.rotary_dim)
        return self.run(x, unused_angles, lambda *_: attended.transpose(1, 2))


def _arguments(x: Tensor, cos_sin: Tensor, attend: Attend) -> dict[str, Any]:
    cos, sin = (torch.cat([half, half], -1) for half in cos_sin.to(x.dtype).chunk(2, -1))
    return {"position_embeddings": (cos, sin), "attention_mask": None, "attend": attend}
