"""The head's arithmetic on vLLM's paged attention and parallel layers: what vLLM compiles."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from mtp.head.config import HeadConfig
from mtp_kernels import norm_concat_linear
from mtp_kernels.backend import Backend


class NotYetShared(nn.Module):
    """Holds the place of one of the target's layers, until vLLM puts that in."""

    weight = None  # vLLM 0.32 looks at it first.


@support_torch_compile
class PagedHeadLayer(nn.Module):
    """No layer is given the target's quantisation: a head is stored unquantised."""

    def __init__(
        self, *, vllm_config: VllmConfig, prefix: str, config: HeadConfig, backend: Backend
    ) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        size, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.embed_tokens: nn.Module = NotYetShared()
        # Bare parameters, since vLLM may repack the weights of its own layers.
        self.embed_gain = nn.Parameter(torch.empty(size), requires_grad=False)
        self.hidden_gain = nn.Parameter(torch.empty(size), requires_grad=False)
        self.projection = nn.Parameter(torch.empty(size, 2 * size), requires_grad=False)

        self.attention_norm = RMSNorm(size, eps)
        self.qkv = QKVParallelLinear(
            size,
            config.head_dim,
            config.num_attention_heads,
            config.num_key_value_heads,
            bias=config.qkv_bias,
            prefix=f"{prefix}.qkv",
        )
        heads, kv_heads = self.qkv.num_heads, self.qkv.num_kv_heads  # on this rank
        self.qkv_sizes = [count * config.head_dim for count in (heads, kv_heads, kv_heads)]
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
        self.attention_out = RowParallelLinear(
            config.qkv_sizes[0], size, bias=False, prefix=f"{prefix}.attention_out"
        )
        self.mlp_norm = RMSNorm(size, eps)
        self.gate_up = MergedColumnParallelLinear(
            size, [inner, inner], bias=False, prefix=f"{prefix}.gate_up"
        )
        self.swiglu = SiluAndMul()
        self.down = RowParallelLinear(inner, size, bias=False, prefix=f"{prefix}.down")
        self.final_norm = RMSNorm(size, eps)

        # This registers the kernel's custom operation. A graph out of vLLM's cache refers to it
        # without running the Python that would.
        no_rows = self.projection[:0, :size]
        self._project(no_rows, no_rows, None)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Copy this rank's part of the first layer of a `Head.state_dict()`."""
        layer = {
            "embed_gain": self.embed_gain,
            "hidden_gain": self.hidden_gain,
            "projection": self.projection,
            "attention_gain": self.attention_norm.weight,
            "qkv": self.qkv.weight,
            "qkv_bias": self.qkv.bias,
            "attention_out": self.attention_out.weight,
            "mlp_gain": self.mlp_norm.weight,
            "gate_up": self.gate_up.weight,
            "down": self.down.weight,
        }
        parameters = {f"layers.0.{name}": p for name, p in layer.items() if p is not None}
        for key, parameter in (parameters | {"final_gain": self.final_norm.weight}).items():
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, state[key])

    def embed(self, token_ids: Tensor) -> Tensor:
        embeds: Tensor = self.embed_tokens(token_ids)
        scale = self.config.embedding_scale
        # On vLLM's transformers back end, Gemma's layer applies the scale itself.
        is_scaled = scale == 1 or hasattr(self.embed_tokens, "embed_scale")
        return embeds if is_scaled else embeds * scale

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Map [tokens] ids and positions, and [tokens, H] states, to [tokens, H]."""
        embeds = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        x = self._project(embeds, hidden_states, positions)
        q, k, v = self.qkv(self.attention_norm(x))[0].split(self.qkv_sizes, dim=-1)
        q, k = self.rope(positions, q, k)
        normed, x = self.mlp_norm(self.attention_out(self.attention(q, k, v))[0], x)
        update = self.down(self.swiglu(self.gate_up(normed)[0]))[0]
        out: Tensor = self.final_norm(update, x)[0] if self.config.final_norm else x + update
        return out

    def _project(self, embeds: Tensor, hidden: Tensor, positions: Tensor | None) -> Tensor:
        return norm_concat_linear(
            embeds,
            hidden,
            self.embed_gain,
            self.hidden_gain,
            self.projection,
            self.config.rms_norm_eps,
            positions if self.config.zero_first_embedding else None,
            self.backend,
        )
