"""The head's steps down a tree, a level at a time. All is device work, and so fits in a graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.block.cache import bucket
from mtp.block.graphs import Graphs, Tensors
from mtp.draft.step import Picks, Step
from mtp_kernels.settings import AttentionMetadata

MAX_GRAPHED_ENTRIES = 16
_FEW_ENTRIES = 6  # Up to this many cost no more than one does.


class Entries(NamedTuple):
    """What the head has yet to read, [batch, seq] with each row's newest last."""

    tokens: Tensor
    hidden: Tensor  # [batch, seq, H]
    positions: Tensor  # -1 at padding


class DraftSampling(NamedTuple):
    k: int
    temperature: float = 1.0
    # Takes a depth, and returns the noise [batch, draft vocabulary] of the draw that will judge it.
    noise: Callable[[int], Tensor] | None = None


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
    count, device = entries.tokens.shape[1], step.cache.entries.device
    if graphs is None or count > MAX_GRAPHED_ENTRIES:
        return Beam(*function(*(t.to(device, non_blocking=True) for t in entries), *noise))
    tokens, hidden, positions = entries
    if padding := bucket(count) - count:
        tokens, positions = F.pad(tokens, (padding, 0)), F.pad(positions, (padding, 0), value=-1)
        hidden = F.pad(hidden, (0, 0, padding, 0))
    key = sampling.k, sampling.temperature, depth, width
    return Beam(*graphs.run(function, (tokens, hidden, positions, *noise), key))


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
