"""Between the fused target's caches and a caller's, whose rows are ours from the first on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mtp.block.cache import KeyValueCache
from mtp.block.recurrent import RecurrentCache
from mtp.target.prompts import PromptBatch
from mtp.target.recurrent import load_states
from mtp.target.weights import BaseWeights
from mtp_kernels import delta
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.settings import AttentionMetadata


class Exchange(NamedTuple):
    weights: BaseWeights
    cache: KeyValueCache
    recurrent: RecurrentCache | None
    prompt: PromptBatch

    def take(self) -> None:
        """Even a cache that we filled is read again, as an edit to it may leave no other trace."""
        prompt, device, every = self.prompt, self.cache.entries.device, slice(None)
        visible = prompt.mask[:, : prompt.cached]
        slots: tuple[Tensor | slice, ...] = slice(len(visible)), every, slice(prompt.cached)
        columns = slots
        if not visible.all():
            rows, places = (index.to(device) for index in visible.nonzero(as_tuple=True))
            slots = rows, every, (visible.cumsum(1) - 1).to(device)[rows, places]
            columns = rows, every, places
        for layer, (_, *given) in zip(self.cache.layers, prompt.cached_entries(), strict=True):
            for ours, whole in zip(layer, given, strict=True):
                self._write(ours, slots, whole.to(device)[columns])
        if (recurrent := self.recurrent) is None:
            return
        for row, length in enumerate(visible.sum(1).tolist()):
            recurrent.settled[row], places = length, recurrent.places(length, length)[:, None]
            for index, (number, mixer) in enumerate(self.weights.deltas.items()):
                theirs, channels = prompt.cache_layers[number], torch.cat(mixer.rule.columns()[:3])
                recurrent.states[index, row] = theirs.recurrent_states[0][row]
                inputs = theirs.conv_states[0][row, :, -mixer.rule.taps :].T.to(device)
                self._write(recurrent.log[index, row], (places, channels), inputs)

    def give(self, cache: Cache, count: int, backend: ResolvedBackend) -> None:
        """Append each row's last `count` positions."""
        prompt, device, dtype = (
            self.prompt,
            self.cache.entries.device,
            self.weights.embeddings.dtype,
        )
        mask = F.pad(prompt.mask, (0, count - prompt.inputs.shape[1]), value=True)
        slots = (mask.cumsum(1) - 1).clamp_min(0)[:, -count:].to(device)
        rows = torch.arange(len(slots), device=device)[:, None]
        for number, layer in zip(self.weights.attentions, self.cache.layers, strict=True):
            keys, values = (entries[rows, :, slots].transpose(1, 2).to(dtype) for entries in layer)
            cache.update(keys, values, number)
        if (recurrent := self.recurrent) is None:
            return
        ends = slots[:, -1:] + 1
        self._settle(recurrent, ends, backend)
        for index, (number, mixer) in enumerate(self.weights.deltas.items()):
            rule, own = mixer.rule, recurrent.layer(index, slice(len(slots)))
            recent = ends + torch.arange(-rule.taps, 0, device=device)
            inputs = own.log[rows, recent % own.log.shape[1]].where(recent[..., None] >= 0, 0)
            states = {
                (number, "conv_states", 0): inputs[..., torch.cat(rule.columns()[:3])].mT.to(dtype),
                (number, "recurrent_states", 0): own.states,
            }
            load_states(cache.layers, states, mask.shape[1])

    @torch.inference_mode()
    def _settle(self, recurrent: RecurrentCache, ends: Tensor, backend: ResolvedBackend) -> None:
        """Bring the states up to the texts' `ends` [batch, 1], by a pass over a token of zeros."""
        spans = [recurrent.advance(row, end, end + 1) for row, (end,) in enumerate(ends.tolist())]
        metadata = AttentionMetadata(ends, ends, ends, spans=ends.new_tensor(spans))
        for index, mixer in enumerate(self.weights.deltas.values()):
            own = recurrent.layer(index, slice(len(ends)))
            delta.run(backend, torch.zeros_like(own.log[:, :1]), mixer.rule, own, metadata)

    def _write(self, ours: Tensor, index: tuple[Tensor | slice, ...], theirs: Tensor) -> None:
        if theirs.dtype != ours.dtype and self.prompt.prefixes and all(self.prompt.prefixes):
            exact = ours[index]  # Keep the digits that their dtype has rounded off.
            theirs = exact.where(exact.to(theirs.dtype) == theirs, theirs)
        ours[index] = theirs.to(ours.dtype)
