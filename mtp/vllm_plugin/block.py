"""A dense block on the fused operations, around vLLM's paged attention."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update
from vllm.model_executor.layers.rotary_embedding import get_rope

from mtp.head.config import HeadConfig
from mtp.vllm_plugin.matrix import Matrix, Storage
from mtp_kernels.torch_norm import rms_norm


class FusedBlock(nn.Module):
    """Each tensor-parallel rank has some of the attention heads, and some of the MLP's units."""

    def __init__(
        self, vllm_config: VllmConfig, prefix: str, config: HeadConfig, storage: Storage
    ) -> None:
        super().__init__()
        self.config, self.storage = config, storage
        self.rank, self.ranks = get_tp_group().rank_in_group, get_tp_group().world_size
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.kv_parts = min(self.ranks, kv_heads)  # With more ranks than that, some share a head.
        if heads % self.ranks or max(self.ranks, kv_heads) % self.kv_parts:
            raise ValueError(
                f"the head's {heads} query heads and {kv_heads} key heads can't be split over "
                f"{self.ranks} ranks; choose another tensor_parallel_size"
            )
        heads, kv_heads = heads // self.ranks, kv_heads // self.kv_parts
        self.sizes = [
            count * config.head_dim
            for count in (heads * (1 + config.attention_gate), kv_heads, kv_heads)
        ]
        self.rope = get_rope(
            config.head_dim,
            max_position=config.max_position_embeddings,
            is_neox_style=not config.rope_interleaved,
            rope_parameters=config.rope_parameters,
        )
        self.attention = Attention(
            heads,
            config.head_dim,
            config.head_dim**-0.5,
            num_kv_heads=kv_heads,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.attn",
        )

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Take this rank's part of a `HeadLayer.state_dict()`."""
        storage, bias = self.storage, state.get("qkv_bias")
        out, down = state["attention_out"], state["down"]
        gains = {k: storage.put(self.config.gain(v)) for k, v in state.items() if "gain" in k}
        self.attention_gain, self.mlp_gain = gains["attention_gain"], gains["mlp_gain"]
        self.query_gain, self.key_gain = gains.get("query_gain"), gains.get("key_gain")
        bias = None if bias is None else self._own_heads(bias)
        self.qkv = storage.matrix(self._own_heads(state["qkv"]), bias)
        self.attention_out = storage.matrix(out, columns=self._own(out.shape[1]))
        halves = [half[self._own(len(half))] for half in state["gate_up"].chunk(2)]
        self.gate_up = storage.matrix(torch.cat(halves))
        self.down = storage.matrix(down, columns=self._own(down.shape[1]))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        eps = self.config.rms_norm_eps
        seen = self.attend(self.qkv(x, self.attention_gain, eps), positions)
        x = self._add(x, self.attention_out, seen)
        return self._add(x, self.down, self.gate_up.swiglu(x, self.mlp_gain, eps))

    def attend(self, qkv: Tensor, positions: Tensor) -> Tensor:
        q, k, v, gates = self._inputs(qkv, positions)
        seen: Tensor = self.attention(q, k, v)
        return seen if gates is None else seen * gates.sigmoid()

    def store(self, x: Tensor, positions: Tensor) -> None:
        """Only write the keys and values. For a CPU, whose attention leaves that to this call."""
        qkv = self.qkv(x, self.attention_gain, self.config.rms_norm_eps)
        _, k, v, _ = self._inputs(qkv, positions)
        unified_kv_cache_update(self._by_head(k), self._by_head(v), self.attention.layer_name)

    def _inputs(
        self, qkv: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the queries, keys, values and gates, each [tokens, heads * head_dim]."""
        config, gates = self.config, None
        q, k, v = qkv.split_with_sizes(self.sizes, dim=-1)
        if config.attention_gate:
            pairs = q.unflatten(1, (-1, 2, config.head_dim))
            q, gates = (half.flatten(1).contiguous() for half in pairs.unbind(2))
        if config.qk_norm:
            q = rms_norm(self._by_head(q), self.query_gain, config.rms_norm_eps).flatten(1)
            k = rms_norm(self._by_head(k), self.key_gain, config.rms_norm_eps).flatten(1)
        # Beside a compiled target, `forward` is many small operations that expect a compiler.
        rotate = self.rope.forward_cpu if self.storage.backend == "cpu" else self.rope
        q, k = rotate(positions, q, k)
        return q, k, v, gates

    def _by_head(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(1, (-1, self.config.head_dim))
        return heads

    def _add(self, residual: Tensor, matrix: Matrix, x: Tensor) -> Tensor:
        part: Tensor = matrix(x) if self.rank else matrix.add_to(residual, x)
        return part if self.ranks == 1 else tensor_model_parallel_all_reduce(part)

    def _own(self, size: int) -> slice:
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def _own_heads(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.split_with_sizes(self.config.qkv_sizes)
        part = self.rank * self.kv_parts // self.ranks
        return torch.cat([q[self._own(len(q))], *(t.chunk(self.kv_parts)[part] for t in (k, v))])
