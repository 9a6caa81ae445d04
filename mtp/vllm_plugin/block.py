"""One rank's part of a dense block, around vLLM's paged attention."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update
from vllm.model_executor.layers.rotary_embedding import get_rope

from mtp.block.forward import decoder_block
from mtp.block.weights import AttentionWeights, BlockWeights, MlpWeights
from mtp.head.config import HeadConfig
from mtp.vllm_plugin.storage import Storage
from mtp_kernels.ops import EagerOps, Ops
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.weight import Weight


class ShardedOps(EagerOps):
    """Each rank has some columns of the matrices that add to the stream."""

    def add(self, stream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        is_first = get_tp_group().rank_in_group == 0
        part = super().add(stream, x, weight) if is_first else self.linear(x, Norm(), weight)[1]
        whole: Tensor = tensor_model_parallel_all_reduce(part)
        return whole


class PagedAttention(NamedTuple):
    """The block's q, k, v and any gates are one matrix, and `function` takes it from there."""

    function: Callable[[Tensor], Tensor]

    def mix(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        assert isinstance(block.mixer, AttentionWeights)
        _, qkv = ops.linear(x, block.mixer_norm, block.mixer.qkv[0])
        return ops.call(self.function, qkv, block.mixer.out.data.shape[1])


class FusedBlock(nn.Module):
    """Each tensor-parallel rank has some of the attention heads, and some of the MLP's units."""

    def __init__(
        self, vllm_config: VllmConfig, prefix: str, config: HeadConfig, storage: Storage
    ) -> None:
        super().__init__()
        self.config, self.storage = config, storage
        self.rank, self.ranks = get_tp_group().rank_in_group, get_tp_group().world_size
        self.ops = (
            storage.ops if self.ranks == 1 else ShardedOps(storage.backend, storage.like.dtype)
        )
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
        bias, eps = None if bias is None else self._own_heads(bias), self.config.rms_norm_eps
        halves = state["gate_up"].chunk(2)
        self._mixer = AttentionWeights(
            qkv=(storage.weight(self._own_heads(state["qkv"]), bias),),
            out=storage.weight(out, columns=self._own(out.shape[1])),
            interleaved=self.config.rope_interleaved,
            query_gain=gains.get("query_gain"),
            key_gain=gains.get("key_gain"),
        )
        mlp = MlpWeights(
            gate_up=tuple(storage.weight(half[self._own(len(half))]) for half in halves),
            down=storage.weight(down, columns=self._own(down.shape[1])),
        )
        norms = Norm(gains["attention_gain"], eps), Norm(gains["mlp_gain"], eps)
        self.weights = BlockWeights(norms[0], self._mixer, norms[1], mlp)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        attention = PagedAttention(lambda qkv: self.attend(qkv, positions))
        return decoder_block(self.ops, self.weights, attention, x)

    def attend(self, qkv: Tensor, positions: Tensor) -> Tensor:
        q, k, v, gates = self._inputs(qkv, positions)
        seen: Tensor = self.attention(q, k, v)
        return seen if gates is None else seen * gates.sigmoid()

    def store(self, x: Tensor, positions: Tensor) -> None:
        """Only write the keys and values. For a CPU, whose attention leaves that to this call."""
        _, qkv = self.ops.linear(x, self.weights.mixer_norm, self._mixer.qkv[0])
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
            q = rms_norm(self._by_head(q), self._mixer.query_gain, config.rms_norm_eps).flatten(1)
            k = rms_norm(self._by_head(k), self._mixer.key_gain, config.rms_norm_eps).flatten(1)
        # Beside a compiled target, `forward` is many small operations that expect a compiler.
        rotate = self.rope.forward_cpu if self.storage.backend == "cpu" else self.rope
        q, k = rotate(positions, q, k)
        return q, k, v, gates

    def _by_head(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(1, (-1, self.config.head_dim))
        return heads

    def _own(self, size: int) -> slice:
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def _own_heads(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.split_with_sizes(self.config.qkv_sizes)
        part = self.rank * self.kv_parts // self.ranks
        return torch.cat([q[self._own(len(q))], *(t.chunk(self.kv_parts)[part] for t in (k, v))])
