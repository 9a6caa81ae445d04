"""One step of the head, on the fused operations. Only a block with experts is transformers'."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache
from mtp.block.forward import CacheAttention, decoder_block
from mtp.block.graphs import Capture, Graphs, Tensors
from mtp.block.runner import runner_for
from mtp.block.saved import CacheEntries
from mtp.block.weights import BlockWeights
from mtp.draft.layer_stack import LayerStack
from mtp.head.draft_weights import DraftWeights
from mtp.head.layer import undo_norm
from mtp.head.module import Head
from mtp_kernels.backend import ResolvedBackend, resolve_backend
from mtp_kernels.ops import Ops
from mtp_kernels.settings import AttentionMetadata, Norm, Ranking
from mtp_kernels.torch_norm import rms_norm

_DESCRIPTIONS = {"triton": "Triton kernels", "cpu": "compiled kernels", "torch": "torch operations"}


class Picks(NamedTuple):
    outputs: Tensor  # [batch, width, H]: the head's states, for the next step
    tokens: Tensor  # [batch, width, k], likeliest first
    probabilities: Tensor


class Step(Protocol):
    """A head with a cache. An entry pairs a token with the state before it.

    A batch stands for the cache's first rows.
    """

    @property
    def layers(self) -> int: ...

    @property
    def cache(self) -> KeyValueCache:
        """The first layer's. All have its device, dtype and capacity."""

    @property
    def fits_a_graph(self) -> bool:
        """False if the host must wait for the device, as to learn which experts to run."""

    def reserve(self, slots: int, rows: int = 0) -> None: ...

    def entries(self, row: int) -> CacheEntries:
        """Return views of what every layer holds for a row."""

    def inputs(self, base_hidden: Tensor) -> Tensor:
        """Turn the base's states into those that the first layer takes."""

    def forward(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Write entries [batch, seq] to a layer's cache. The block's results last for one step."""

    def store(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Only write them."""

    def outputs(self, x: Tensor) -> Tensor:
        """Turn a block's results into the head's states."""

    def pick(self, x: Tensor, k: int, temperature: float, noise: Tensor | None) -> Picks:
        """Also rank the tokens, by logits over `temperature` plus `noise` [batch, vocabulary]."""


def backend_of(head: Head) -> ResolvedBackend:
    return resolve_backend(head.backend, head.output.detach())


def describe_step(head: Head) -> str:
    """Say which code drafts for this head."""
    block = "" if head.config.block_config is None else "transformers' decoder layer and "
    return f"{block}the {_DESCRIPTIONS[backend_of(head)]} on {head.output.device}"


def graphs_for(step: Step, capture: Capture | None) -> Graphs | None:
    return Graphs(capture, step.cache) if capture and step.fits_a_graph else None


class FusedStep:
    def __init__(self, weights: DraftWeights, path: ResolvedBackend, batch: int) -> None:
        self._weights, self._config, self._path = weights, weights.config, path
        dtype = torch.float32 if path == "cpu" else weights.dtype
        like, (kv_heads, size) = weights.embeddings.new_empty(0, dtype=dtype), weights.cache_shape
        self._caches = [
            KeyValueCache(1, batch, kv_heads, weights.rope, like, size) for _ in weights.layers
        ]
        self._runners = [runner_for(path, dtype, one, weights.tensors()) for one in self._caches]
        self._final_norm = Norm(weights.final_gain, self._config.rms_norm_eps)
        self.layers, self.cache = len(weights.layers), self._caches[0]
        self.fits_a_graph = self._config.block_config is None

    def reserve(self, slots: int, rows: int = 0) -> None:
        for cache in self._caches:
            cache.reserve(slots, used=[cache.capacity] * rows if rows > cache.rows else ())

    def entries(self, row: int) -> CacheEntries:
        return {layer: cache.entries[:, :, row] for layer, cache in enumerate(self._caches)}

    def inputs(self, base_hidden: Tensor) -> Tensor:
        return undo_norm(base_hidden.to(self.cache.entries.dtype), self._weights.base_gain)

    def forward(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        return self._run(layer, tokens, hidden, metadata, only_stores=False)

    def store(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> None:
        self._run(layer, tokens, hidden, metadata, only_stores=True)

    def outputs(self, x: Tensor) -> Tensor:
        return rms_norm(x, *self._final_norm)

    def pick(self, x: Tensor, k: int, temperature: float, noise: Tensor | None) -> Picks:
        weights, config = self._weights, self._config

        def rank(ops: Ops, x: Tensor, noise: Tensor | None = None) -> Tensors:
            scaling = config.logit_scale, config.logit_cap, temperature
            ranking = Ranking(min(k, weights.output.outputs), *scaling, weights.token_ids)
            return ops.topk(x, self._final_norm, weights.output, ranking, noise)

        inputs = (x,) if noise is None else (x, noise[:, None].expand(-1, x.shape[1], -1))
        picked = self._runners[0].run(rank, (k, temperature, len(inputs)), inputs)
        return Picks(*(map(torch.clone, picked) if self._path == "cpu" else picked))

    def _run(
        self,
        index: int,
        tokens: Tensor,
        hidden: Tensor,
        metadata: AttentionMetadata,
        only_stores: bool,
    ) -> Tensor:
        config, layer, cache = self._config, self._weights.layers[index], self._caches[index]
        rows = slice(None if self._path == "cpu" else len(tokens))

        def step(ops: Ops, tokens: Tensor, hidden: Tensor) -> Tensors:
            embeds = ops.embed(tokens, self._weights.embeddings, config.embedding_scale)
            x = ops.concat(
                embeds, hidden, layer.norms, layer.projection, config.zero_first_embedding
            )
            if not isinstance(layer.block, BlockWeights):
                return (x,)
            attention = CacheAttention(cache, 0, rows)
            if only_stores:
                return (attention.store(ops, layer.block, x),)
            return (decoder_block(ops, layer.block, attention, x),)

        inputs = tokens, hidden.to(cache.entries.dtype)
        (x,) = self._runners[index].run(step, only_stores, inputs, metadata)
        if isinstance(layer.block, BlockWeights):
            return x
        stack = LayerStack(layer.block, cache, self._path)
        if only_stores:
            stack.store(x, metadata)
        return x if only_stores else stack.forward(x, metadata)
