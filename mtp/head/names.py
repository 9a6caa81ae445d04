"""How a head's parameters map to the tensors of a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from mtp.head.config import HeadConfig

Index = tuple[int | slice, ...]

BASE_NORM = "model.norm.weight"
# In a block, every family follows transformers' names. A parameter may stack several tensors.
_BLOCK = {
    "attention_gain": "input_layernorm.weight",
    "qkv": "self_attn.qkv_proj.weight",
    "qkv_bias": "self_attn.qkv_proj.bias",
    "query_gain": "self_attn.q_norm.weight",
    "key_gain": "self_attn.k_norm.weight",
    "attention_out": "self_attn.o_proj.weight",
    "mlp_gain": "post_attention_layernorm.weight",
    "gate_up": "mlp.gate_up_proj.weight",
    "down": "mlp.down_proj.weight",
}
_STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True, kw_only=True)
class Names:
    """In a name, `{layer}` stands for the number of one of the head's layers."""

    hint: str  # is in every name that `marker` finds, and is quicker to look for
    marker: str  # a pattern that finds tensors that only such a head has
    embed_gain: str
    hidden_gain: str
    projection: str
    block: str  # a prefix
    final_gain: str
    hidden_first: bool = False  # in the projection's input
    follows_base_layers: bool = False  # its layers' numbers continue the base's
    repeated: tuple[str, ...] = ()  # the base's embeddings and output matrix, stored again

    def whole(self, key: str, first: int = 0) -> str:
        """Name a `Head.state_dict` entry stored in one piece. Layer 0 has number `first`."""
        _, layer, kind = key.split(".", 2) if key.startswith("layers.") else ("", "0", key)
        if kind in _BLOCK or kind.startswith("block."):
            name = self.block + _BLOCK.get(kind, kind.removeprefix("block."))
        else:
            name = getattr(self, kind)
        return name.format(layer=first + int(layer))

    def parts(
        self, config: HeadConfig, key: str, shape: tuple[int, ...], first: int = 0
    ) -> Iterator[tuple[str, Index]]:
        """Name its parts as checkpoints usually store them, each with its place in the whole."""
        whole = self.whole(key, first)
        if len(shape) == 3:
            experts, _, module = whole.rpartition(".")
            modules = _STACKS.get(module, (module,))
            for expert in range(shape[0]):
                for part, rows in _rows(modules, [shape[1] // len(modules)] * len(modules)):
                    yield f"{experts}.{expert}.{part}.weight", (expert, rows)
        elif key.endswith((".qkv", ".qkv_bias", ".gate_up")):
            owner, module, kind = whole.rsplit(".", 2)
            sizes = config.qkv_sizes if module == "qkv_proj" else [shape[0] // 2] * 2
            for part, rows in _rows(_STACKS[module], list(sizes)):
                yield f"{owner}.{part}.{kind}", (rows,)
        else:
            yield whole, ()


def _rows(parts: tuple[str, ...], sizes: list[int]) -> Iterator[tuple[str, slice]]:
    start = 0
    for part, size in zip(parts, sizes, strict=True):
        yield part, slice(start, start := start + size)
