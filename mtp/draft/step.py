"""The head's steps down a tree, a level at a time. All is device work, and so fits in a graph."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.block.cache import KeyValueCache, bucket
from mtp.block.forward import CacheAttention, decoder_block
from mtp.block.graphs import Graphs, Tensors
from mtp.block.runner import runner_for
from mtp.block.saved import CacheEntries
from mtp.block.weights import BlockWeights
from mtp.draft.layer_stack import LayerStack
from mtp.draft.model import DraftSampling
from mtp.head.draft_weights import DraftWeights
from mtp.head.layer import undo_norm
from mtp.head.layer_reader import drafts_eagerly
from mtp.head.module import Head
from mtp_kernels.backend import ResolvedBackend, resolve_backend
from mtp_kernels.ops import Ops
from mtp_kernels.settings import AttentionMetadata, Norm, Ranking
from mtp_kernels.torch_norm import rms_norm

DESCRIPTIONS = {
    "triton": "fused-mtp's Triton kernels",
    "cpu": "fused-mtp's CPU kernels",
    "torch": "torch's operations",
}
MAX_GRAPHED_ENTRIES = 16
_FEW_ENTRIES = 6  # Up to this many cost no more than one does.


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


@contextmanager
def drafting_mode(device: torch.device) -> Iterator[None]:
    """Draft without autograd, and in the head's own dtype."""
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield


def backend_of(head: Head) -> ResolvedBackend:
    return resolve_backend(head.backend, head.output.detach())


def describe_step(head: Head) -> str:
    """Say which code drafts for this head."""
    block = "transformers' decoder layer and " if drafts_eagerly(head.config) else ""
    return block + DESCRIPTIONS[backend_of(head)]


class FusedStep:
    """On the fused operations. Only a block with latent attention is transformers'."""

    def __init__(self, weights: DraftWeights, backend: ResolvedBackend, batch: int) -> None:
        self._weights, self._config, self._backend = weights, weights.config, backend
        dtype = torch.float32 if backend == "cpu" else weights.dtype
        like, (kv_heads, size) = weights.embeddings.new_empty(0, dtype=dtype), weights.cache_shape
        self._caches = [
            KeyValueCache(1, batch, kv_heads, weights.rope, like, size) for _ in weights.layers
        ]
        self._runners = [runner_for(backend, dtype, one, weights.tensors()) for one in self._caches]
        self._final_norm = Norm(weights.final_gain, self._config.rms_norm_eps)
        self.layers, self.cache = len(weights.layers), self._caches[0]
        block = weights.layers[0].block
        self.fits_a_graph = isinstance(block, BlockWeights) and not (
            block.moe and backend == "torch"
        )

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
        return Picks(*(map(torch.clone, picked) if self._backend == "cpu" else picked))

    def _run(
        self,
        index: int,
        tokens: Tensor,
        hidden: Tensor,
        metadata: AttentionMetadata,
        only_stores: bool,
    ) -> Tensor:
        config, layer, cache = self._config, self._weights.layers[index], self._caches[index]
        rows = slice(None if self._backend == "cpu" else len(tokens))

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
        stack = LayerStack(layer.block, cache, self._backend)
        if only_stores:
            stack.store(x, metadata)
        return x if only_stores else stack.forward(x, metadata)


class Entries(NamedTuple):
    """What the head has yet to read, [batch, seq] with each row's newest last."""

    tokens: Tensor
    hidden: Tensor  # [batch, seq, H]
    positions: Tensor  # -1 at padding

    def to(self, device: torch.device) -> "Entries":
        return Entries(*(t.to(device, non_blocking=True) for t in self))


class Levels:
    """Reads the entries. `picks` then has the likeliest tokens after each of the deepest nodes.

    A head with several layers has used all but its last on a chain. `early` holds their picks.
    """

    def __init__(self, step: Step, entries: Entries, sampling: DraftSampling) -> None:
        self._step, self._sampling, self._layer = step, sampling, step.layers - 1
        tokens, hidden, positions = entries.tokens, step.inputs(entries.hidden), entries.positions
        self.early: list[Picks] = []
        # Each further layer reads the layer before it, and tokens that are one further on.
        for layer in range(self._layer):
            x = step.forward(layer, tokens, hidden, AttentionMetadata.of_text(positions))
            self.early.append(self._pick(x[:, -1:], layer))
            tokens = torch.cat([tokens[:, 1:], self.early[-1].tokens[..., 0]], dim=1)
            hidden = step.outputs(x)
        if tokens.shape[1] > 1 and tokens.numel() > _FEW_ENTRIES:
            # In the last layer, older entries are needed only for their keys and values.
            older = AttentionMetadata.of_text(positions[:, :-1])
            step.store(self._layer, tokens[:, :-1], hidden[:, :-1], older)
            tokens, hidden, positions = tokens[:, -1:], hidden[:, -1:], positions[:, -1:]
        x = step.forward(self._layer, tokens, hidden, AttentionMetadata.of_text(positions))
        self.picks = self._pick(x[:, -1:], self._layer)
        self._newest, self._levels = positions[:, -1:], 0
        self._is_live = self._newest >= 0  # The other rows stay padding, and so write nothing.
        self._ancestors: Tensor | None = None  # of the deepest nodes, once there are branches

    def descend(self, tokens: Tensor, parents: Tensor | None) -> None:
        """Add a level of `tokens` [batch, width]. `parents` index the level before, if wide."""
        self._levels += 1
        batch, width = tokens.shape
        hidden, positions = self.picks.outputs, self._newest.add(self._is_live, alpha=self._levels)
        if self._ancestors is None and width == 1:
            metadata = AttentionMetadata.of_text(positions)
        else:
            if self._ancestors is None or parents is None:
                above = tokens.new_ones(batch, width, self._levels - 1, dtype=torch.bool)
                hidden = hidden.expand(-1, width, -1)
            else:
                above, hidden = _take(self._ancestors, parents), _take(hidden, parents)
            own = torch.arange(width, device=tokens.device)
            self._ancestors = torch.cat([above, (own[:, None] == own).expand(batch, -1, -1)], 2)
            verified, positions = self._newest + 1, positions.expand(-1, width)
            slots = (verified + (own + above.shape[2])).where(self._is_live, -1)
            metadata = AttentionMetadata(
                slots, positions, positions, verified[:, 0], self._ancestors
            )
        x = self._step.forward(self._layer, tokens, hidden, metadata)
        self.picks = self._pick(x, self._layer + self._levels)

    def _pick(self, x: Tensor, depth: int) -> Picks:
        k, temperature, noise = self._sampling
        return self._step.pick(x, k, temperature, None if noise is None else noise(depth))


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))


class Beam(NamedTuple):
    """The head's picks at a fixed number of nodes, level after level."""

    tokens: Tensor  # [batch, nodes, k]
    probabilities: Tensor
    # [batch, nodes]: which earlier pick a node is, as `k * its node + its rank`; 0 for the root.
    origins: Tensor


def search(
    step: Step,
    graphs: Graphs | None,
    entries: Entries,
    sampling: DraftSampling,
    depth: int,
    width: int,
) -> Beam:
    """Follow the `width` likeliest paths, for picks at `depth` depths. The host never waits."""
    noise = (
        []
        if sampling.noise is None
        else [torch.stack([*map(sampling.noise, range(max(depth, step.layers)))])]
    )
    function = partial(_search, step, sampling, depth, width)
    key = sampling.k, sampling.temperature, depth, width
    return Beam(*run_on_entries(function, key, step.cache, graphs, entries, *noise))


def run_on_entries(
    function: Callable[..., Tensors],
    key: Hashable,
    cache: KeyValueCache,
    graphs: Graphs | None,
    entries: Entries,
    *more: Tensor,
) -> Tensors:
    """Give it the entries' tensors and `more`: as a graph, unless the entries are many."""
    count, device = entries.tokens.shape[1], cache.entries.device
    if graphs is None or count > MAX_GRAPHED_ENTRIES:
        return function(*entries.to(device), *more)
    tokens, hidden, positions = entries
    if padding := bucket(count) - count:
        tokens, positions = F.pad(tokens, (padding, 0)), F.pad(positions, (padding, 0), value=-1)
        hidden = F.pad(hidden, (0, 0, padding, 0))
    return graphs.run(function, (tokens, hidden, positions, *more), key)


def _search(
    step: Step, sampling: DraftSampling, depth: int, width: int, *inputs: Tensor
) -> Tensors:
    if sampling.noise is not None:
        sampling = sampling._replace(noise=inputs[3].__getitem__)
    levels = Levels(step, Entries(*inputs[:3]), sampling)
    picks = [*levels.early, levels.picks]
    batch, _, k = levels.picks.tokens.shape
    if width == 1:
        while len(picks) < depth:
            levels.descend(levels.picks.tokens[..., 0], None)
            picks.append(levels.picks)
    # So far each node is the best pick of the one before.
    chain = torch.arange(-k, k * (len(picks) - 1), k, device=levels.picks.tokens.device)
    origins, nodes = [chain.clamp_min(0).expand(batch, -1)], len(picks)
    reach = levels.picks.probabilities
    while len(picks) < depth:
        _, tokens, _ = levels.picks
        reach, best = reach.flatten(1).nan_to_num(0).topk(min(width, k * tokens.shape[1]))
        origins.append(best + k * (nodes - tokens.shape[1]))
        levels.descend(tokens.flatten(1).gather(1, best), best // k)
        picks.append(levels.picks)
        reach, nodes = reach[..., None] * levels.picks.probabilities, nodes + best.shape[1]
    _, all_tokens, probabilities = zip(*picks, strict=True)
    return torch.cat(all_tokens, 1), torch.cat(probabilities, 1), torch.cat(origins, 1)
