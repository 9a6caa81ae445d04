"""One step of the head, on the fused operations. Only a block with experts is transformers'."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.block.cache import KeyValueCache, Placement
from mtp.block.graphs import Capture, Graphs
from mtp.block.stack import Stack, make_stack
from mtp.block.weights import BlockWeights
from mtp.draft.layer_stack import LayerStack
from mtp.head.draft_weights import DraftWeights, LayerWeights
from mtp.head.layer import undo_norm
from mtp.head.module import Head
from mtp_kernels import norm_concat_linear, norm_topk
from mtp_kernels.backend import Path, resolve_backend
from mtp_kernels.torch_norm import rms_norm

_DESCRIPTIONS = {"triton": "Triton kernels", "cpu": "compiled kernels", "torch": "torch operations"}


class Picks(NamedTuple):
    outputs: Tensor  # [batch, width, H]: the head's states, for the next step
    tokens: Tensor  # [batch, width, k], likeliest first
    probabilities: Tensor


class Step(Protocol):
    """A head with a cache for one batch. An entry pairs a token with the state before it."""

    @property
    def layers(self) -> int: ...

    @property
    def cache(self) -> KeyValueCache:
        """The first layer's. All have its device, dtype and capacity."""

    @property
    def fits_a_graph(self) -> bool:
        """False if the host must wait for the device, as to learn which experts to run."""

    def reserve(self, slots: int) -> None: ...

    def inputs(self, base_hidden: Tensor) -> Tensor:
        """Turn the base's states into those that the first layer takes."""

    def forward(self, layer: int, tokens: Tensor, hidden: Tensor, placement: Placement) -> Tensor:
        """Write entries [batch, seq] to a layer's cache, and return its block's results."""

    def store(self, layer: int, tokens: Tensor, hidden: Tensor, placement: Placement) -> None:
        """Only write them."""

    def outputs(self, x: Tensor) -> Tensor:
        """Turn a block's results into the head's states."""

    def pick(self, x: Tensor, k: int, temperature: float, noise: Tensor | None) -> Picks:
        """Also rank the tokens, by logits over `temperature` plus `noise` [batch, vocabulary]."""


def path_of(head: Head) -> Path:
    return resolve_backend(head.backend, head.output.detach())


def describe_step(head: Head) -> str:
    """Say which code drafts for this head."""
    block = "" if head.config.block_config is None else "transformers' decoder layer and "
    return f"{block}the {_DESCRIPTIONS[path_of(head)]} on {head.output.device}"


def graphs_for(step: Step, capture: Capture | None) -> Graphs | None:
    return Graphs(capture, step.cache) if capture and step.fits_a_graph else None


class FusedStep:
    def __init__(self, weights: DraftWeights, path: Path, batch: int) -> None:
        self._weights, self._config, self._path = weights, weights.config, path
        dtype = torch.float32 if path == "cpu" else weights.dtype
        like, (kv_heads, size) = weights.embeddings.new_empty(0, dtype=dtype), weights.cache_shape
        self._caches = [
            KeyValueCache(1, batch, kv_heads, weights.rope, like, size) for _ in weights.layers
        ]
        pairs = zip(weights.layers, self._caches, strict=True)
        self._stacks = [_stack(layer, cache, path) for layer, cache in pairs]
        self.layers, self.cache = len(weights.layers), self._caches[0]
        self.fits_a_graph = self._config.block_config is None

    def reserve(self, slots: int) -> None:
        for cache in self._caches:
            cache.reserve(slots)

    def inputs(self, base_hidden: Tensor) -> Tensor:
        return undo_norm(base_hidden.to(self.cache.entries.dtype), self._weights.base_gain)

    def forward(self, layer: int, tokens: Tensor, hidden: Tensor, placement: Placement) -> Tensor:
        x = self._join(layer, tokens, hidden, placement.positions)
        return self._stacks[layer].forward(x, placement)

    def store(self, layer: int, tokens: Tensor, hidden: Tensor, placement: Placement) -> None:
        if self._path == "cpu":  # Prompts of unlike lengths are mostly padding.
            live = placement.indices >= 0
            x = hidden.new_empty(hidden.shape, dtype=torch.float32)
            x[live] = self._join(layer, tokens[live], hidden[live], placement.positions[live])
        else:
            x = self._join(layer, tokens, hidden, placement.positions)
        self._stacks[layer].store(x, placement)

    def outputs(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._weights.final_gain, self._config.rms_norm_eps)

    def pick(self, x: Tensor, k: int, temperature: float, noise: Tensor | None) -> Picks:
        weights, config = self._weights, self._config
        (output,) = weights.output.weights
        picked = norm_topk(
            x,
            weights.final_gain,
            output,
            config.rms_norm_eps,
            min(k, output.shape[0]),
            token_ids=weights.token_ids,
            weight_scale=weights.output.scale,
            logit_scale=config.logit_scale,
            logit_cap=config.logit_cap,
            temperature=temperature,
            noise=None if noise is None else noise[:, None].expand(-1, x.shape[1], -1),
            backend=self._path,
        )
        return Picks(*picked)

    def _join(self, index: int, tokens: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        config, layer = self._config, self._weights.layers[index]
        dtype: torch.dtype = self.cache.entries.dtype
        embeds = config.scale_embeddings(F.embedding(tokens, self._weights.embeddings).to(dtype))
        return norm_concat_linear(
            embeds,
            hidden.to(dtype),
            layer.embed_gain,
            layer.hidden_gain,
            layer.projection.weights[0],
            config.rms_norm_eps,
            positions if config.zero_first_embedding else None,
            self._path,
            weight_scale=layer.projection.scale,
        )


def _stack(layer: LayerWeights, cache: KeyValueCache, path: Path) -> Stack:
    if isinstance(layer.block, BlockWeights):
        return make_stack([layer.block], cache, path)
    return LayerStack(layer.block, cache, path)
