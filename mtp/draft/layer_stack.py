"""A head with latent attention: transformers' layer, with our cache and attention inside it."""

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from mtp.block.cache import KeyValueCache
from mtp.block.forward import CacheAttention
from mtp_kernels import cache_attention
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.settings import AttentionMetadata

if TYPE_CHECKING:
    from mtp.head.transformers_layer import TransformersLayer


class LayerStack:
    """Where keys and values differ in size, the narrower are padded."""

    def __init__(
        self, layer: "TransformersLayer", cache: KeyValueCache, backend: ResolvedBackend
    ) -> None:
        self._layer, self._cache, self._backend = layer, cache, backend

    def forward(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._write(k, v, metadata.slots)
            queries = self._as_entries(q)
            seen = cache_attention(
                queries * (queries.shape[3] / q.shape[3]) ** 0.5,  # It scales by the padded size.
                *CacheAttention(self._cache, 0, slice(len(x))).caches,
                metadata.indices,
                verified=metadata.verified,
                mask=metadata.mask,
                backend=self._backend,
            )
            return seen.view(queries.shape)[..., : v.shape[3]].to(v.dtype)

        return self._layer.run(*self._inputs(x, metadata), attend).to(x.dtype)

    def store(self, x: Tensor, metadata: AttentionMetadata) -> None:
        _, keys, values = self._layer.attention_inputs(*self._inputs(x, metadata))
        self._write(keys, values, metadata.slots)

    def _inputs(self, x: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
        return x.to(self._layer.projection.dtype), self._cache.cos_sin[metadata.positions]

    def _as_entries(self, heads_first: Tensor) -> Tensor:
        entries = self._cache.entries
        padding = 0, entries.shape[5] - heads_first.shape[3]
        return F.pad(heads_first.transpose(1, 2).to(entries.dtype), padding)

    def _write(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        row, token = (slots >= 0).nonzero(as_tuple=True)
        for cache, new in zip(self._cache.layers[0], (keys, values), strict=True):
            cache[row, :, slots[row, token]] = self._as_entries(new)[row, token]
