"""A block with experts or latent attention: vLLM's own decoder layer for the target's family."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.utils.import_utils import resolve_obj_by_qualname

from mtp.errors import CheckpointError
from mtp.head.config import HeadConfig

_LAYERS = {  # by `model_type`, in vllm.model_executor.models
    "deepseek_v3": "deepseek_v2.DeepseekV2DecoderLayer",
    "glm4_moe": "glm4_moe.Glm4MoeDecoderLayer",
    "glm4_moe_lite": "glm4_moe_lite.Glm4MoeLiteDecoderLayer",
    "qwen3_5_moe_text": "qwen3_5.Qwen3_5DecoderLayer",
    "qwen3_next": "qwen3_next.Qwen3NextDecoderLayer",
}
# The matrices that vLLM stacks, if a layer has the stack: its name, and each one's place in it.
_STACKS: dict[str, dict[str, str | int]] = {
    "self_attn.qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "self_attn.fused_qkv_a_proj": {"q_a_proj": 0, "kv_a_proj_with_mqa": 1},
    "mlp.shared_expert.gate_up_proj": {"gate_proj": 0, "up_proj": 1},
    "mlp.shared_experts.gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}


class FamilyBlock(nn.Module):
    """Like vLLM's built-in heads, it takes its settings from the target's config."""

    def __init__(self, vllm_config: VllmConfig, prefix: str, config: HeadConfig) -> None:
        super().__init__()
        target, settings = vllm_config.model_config, dict(config.block_config or {})
        theirs, family = target.hf_text_config, settings["model_type"]
        for key, value in settings.items():
            if getattr(theirs, key, value) != value:
                raise CheckpointError(
                    f"the head's block has {key} {value!r}, and {target.model} has "
                    f"{getattr(theirs, key)!r}; serve the model that the head came from"
                )
        if family not in _LAYERS:
            raise CheckpointError(f"the plugin serves no {family!r} block; upgrade fused-mtp")
        if vllm_config.parallel_config.use_sequence_parallel_moe:
            raise ValueError(
                "the head can't split its experts' tokens over ranks; serve without expert "
                'parallelism, or with vLLM\'s built-in head: {"method": "mtp"} and no "model"'
            )
        unquantised = copy.copy(vllm_config)
        unquantised.quant_config = None
        layer = resolve_obj_by_qualname(f"vllm.model_executor.models.{_LAYERS[family]}")
        if family == "glm4_moe":
            self.layer = layer(theirs, vllm_config.cache_config, prefix=prefix)
        else:
            options = {"layer_type": "full_attention"} if family.startswith("qwen") else {}
            self.layer = layer(unquantised, prefix=prefix, **options)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Take this rank's part of a `TransformersLayer.state_dict()`."""
        modules = dict(self.layer.named_modules())
        stacked = {
            f"{stack.rpartition('.')[0]}.{name}.": (f"{stack}.", place)
            for stack, places in _STACKS.items()
            if stack in modules
            for name, place in places.items()
        }
        own = [(k.removeprefix("block."), v) for k, v in state.items() if k.startswith("block.")]
        mapper = WeightsMapper(orig_to_new_stacked=stacked)
        AutoWeightsLoader(self.layer).load_weights(own, mapper=mapper)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        update, residual = self.layer(positions=positions, hidden_states=x, residual=None)
        out: Tensor = update + residual
        return out
