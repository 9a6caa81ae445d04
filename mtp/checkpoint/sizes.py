"""A native head's sizes, from its own tensors: pruning a base leaves its head as it was.

A size counts if two tensors agree on it. Otherwise the config's stays, and shows which is wrong.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mtp.head.config import HeadConfig

# Takes a tensor's name within the block, and an axis. Gives 0 if there is no such matrix.
Measure = Callable[[str, int], int]

_COUNT_KEYS = ("num_experts", "n_routed_experts")
_ROUTING_KEYS = ("num_experts_per_tok", "n_group", "topk_group")


def with_own_widths(config: HeadConfig, size: Measure, stated: Mapping[str, Any]) -> HeadConfig:
    """Fit the MLP or the experts. `stated` is the config that the head is stored with."""
    if (block := config.block_config) is None:
        return replace(config, intermediate_size=_width(size, "mlp") or config.intermediate_size)
    rows = size("mlp.gate.weight", 0)
    has_last = size(f"mlp.experts.{rows - 1}.down_proj.weight", 0) > 0
    count = rows if has_last or size("mlp.experts.down_proj", 0) == rows else 0
    inner = _width(size, "mlp.experts.0") or _width(size, "mlp.experts", "")
    found: dict[str, Any] = dict.fromkeys(_COUNT_KEYS, count) | {
        "moe_intermediate_size": inner,
        "shared_expert_intermediate_size": _width(size, "mlp.shared_expert"),
        "n_shared_experts": inner and _width(size, "mlp.shared_experts") // inner,
    }
    if count in map(stated.get, _COUNT_KEYS) and count not in map(block.get, _COUNT_KEYS):
        found |= {key: stated.get(key) for key in _ROUTING_KEYS}
    block = {key: found.get(key) or value for key, value in block.items()}
    if count % (block.get("n_group") or 1):
        raise ValueError(
            f"the head has {count} experts, which don't make {block['n_group']} groups; load it "
            "from the checkpoint that it was made with"
        )
    return replace(config, block_config=block)


def with_own_attention(config: HeadConfig, size: Measure) -> HeadConfig:
    """Fit the numbers of heads, if the tensors hold whole ones of the config's size."""
    queries, keys, values = (size(f"self_attn.{part}_proj.weight", 0) for part in "qkv")
    seen, unit = size("self_attn.o_proj.weight", -1), config.head_dim
    # Queries may come with as many gates.
    if queries in (seen, 2 * seen) and keys == values > 0 == keys % unit == seen % keys < seen:
        return replace(config, num_attention_heads=seen // unit, num_key_value_heads=keys // unit)
    return config


def _width(size: Measure, mlp: str, ending: str = ".weight") -> int:
    up = size(f"{mlp}.up_proj{ending}", -2) or size(f"{mlp}.gate_up_proj{ending}", -2) // 2
    return up if up == size(f"{mlp}.down_proj{ending}", -1) else 0
