"""A draft step made of the fused operations."""

from torch import Tensor

from mtp.decode.draft_weights import layer_matrices, output_matrix
from mtp.head.cache import HeadCache
from mtp.head.module import Head
from mtp_kernels import (
    cache_attention,
    linear_residual,
    norm_argmax,
    norm_concat_linear,
    norm_qkv_rope,
    norm_swiglu,
)


class KernelStep:
    """Entries are [batch, seq], and a position of -1 marks padding. Holds no per-text state."""

    def __init__(self, head: Head) -> None:
        self._config, self._backend = head.config, head.backend
        self._layers = [head.layer_at(index) for index in range(len(head.layers))]
        self._matrices = [layer_matrices(layer, head.config.draft_int8) for layer in self._layers]
        self._final_gain = head.final_gain if head.config.final_norm else None
        self._output, self._token_ids = output_matrix(head), head.draft_vocab

    def enter(
        self, index: int, embeds: Tensor, hidden: Tensor, positions: Tensor, cache: HeadCache
    ) -> tuple[Tensor, Tensor]:
        """Write entries to layer `index`'s cache, and return the block's input and queries."""
        config, layer, matrices = self._config, self._layers[index], self._matrices[index]
        x = norm_concat_linear(
            embeds,
            hidden,
            layer.embed_gain,
            layer.hidden_gain,
            matrices.projection.values,
            config.rms_norm_eps,
            positions if config.zero_first_embedding else None,
            self._backend,
            weight_scale=matrices.projection.scale,
        )
        return x, norm_qkv_rope(
            x,
            layer.attention_gain,
            matrices.qkv.values,
            config.rms_norm_eps,
            positions,
            cache.cos_sin,
            cache.keys[index],
            cache.values[index],
            interleaved=config.rope_interleaved,
            bias=layer.qkv_bias,
            weight_scale=matrices.qkv.scale,
            backend=self._backend,
        )

    def finish(
        self, index: int, x: Tensor, q: Tensor, positions: Tensor, cache: HeadCache
    ) -> Tensor:
        """Run the rest of the block on entries that `enter` returned."""
        matrices, backend = self._matrices[index], self._backend
        out, gate_up, down = matrices.attention_out, matrices.gate_up, matrices.down
        seen = cache_attention(
            q, cache.keys[index], cache.values[index], positions, backend=backend
        )
        x = linear_residual(seen, out.values, x, weight_scale=out.scale, backend=backend)
        gain, eps = self._layers[index].mlp_gain, self._config.rms_norm_eps
        inner = norm_swiglu(
            x, gain, gate_up.values, eps, weight_scale=gate_up.scale, backend=backend
        )
        return linear_residual(inner, down.values, x, weight_scale=down.scale, backend=backend)

    def pick(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the head's output for the block's, its likeliest token, and that probability."""
        return norm_argmax(
            x,
            self._final_gain,
            self._output.values,
            self._config.rms_norm_eps,
            token_ids=self._token_ids,
            weight_scale=self._output.scale,
            logit_scale=self._config.logit_scale,
            logit_cap=self._config.logit_cap,
            backend=self._backend,
        )
