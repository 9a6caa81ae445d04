"""A chain of drafts: device work only, so that all of it fits in one CUDA graph."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mtp.decode.cpu_step import CpuStep
from mtp.decode.kernel_step import KernelStep
from mtp.head.cache import HeadCache
from mtp.head.module import Head
from mtp_kernels.backend import resolve_backend

Step = CpuStep | KernelStep
# Takes the head's logits, their token ids and the draft's position; returns what `pick` would.
Sampler = Callable[[Tensor, Tensor | None, int], tuple[Tensor, Tensor]]


def prepared_step(head: Head) -> Step:
    """Return the head's draft step, prepared again only if the head has changed."""
    tensors = [*head.parameters(), *head.buffers()]
    versions = [(t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in tensors]
    # Writes under inference mode, or through `.data`, count no version.
    samples = [t.diagonal()[:16] if t.ndim == 2 else t[:16] for t in tensors]
    state = (head.config, head.backend, versions, [sample.tolist() for sample in samples])
    known: tuple[object, Step] | None = head.memo.get("step")
    if known is None or known[0] != state:
        tuned = head.backend == "auto" and head.output.is_cpu and head.output.dtype == torch.float32
        with torch.no_grad():
            known = head.memo["step"] = (state, CpuStep(head) if tuned else KernelStep(head))
    return known[1]


def describe_step(head: Head) -> str:
    """Say which code drafts for this head."""
    if isinstance(prepared_step(head), CpuStep):
        return "the tuned torch path on the CPU"
    uses_triton = resolve_backend(head.backend, head.output) == "triton"
    return f"the {'Triton kernels' if uses_triton else 'torch operations'} on {head.output.device}"


class Chain:
    """Appends entries to the cache, and then yields up to `k` drafts, each computed on demand.

    Entries are [batch, seq] with each row's newest in the last column. A draft is its tokens
    and their probabilities, each [batch, 1].
    """

    def __init__(
        self,
        head: Head,
        step: Step,
        cache: HeadCache,
        entries: tuple[Tensor, Tensor, Tensor],
        k: int,
        sampler: Sampler | None = None,
    ) -> None:
        """`sampler` replaces the argmax, except in the fused step, which keeps no logits."""
        self._sampler = sampler
        self._head, self._step, self._cache, self._k = head, step, cache, k
        self._last_layer = len(head.layers) - 1
        self._early: list[tuple[Tensor, Tensor]] = []
        tokens, hidden, positions = entries
        # Each further layer reads the layer before it, and tokens that are one further on.
        for index in range(self._last_layer):
            x, q = step.enter(index, head.embed(tokens), hidden, positions, cache)
            x = step.finish(index, x, q, positions, cache)
            _, token, confidence = self._pick(x[:, -1:], index)
            self._early.append((token, confidence))
            tokens, hidden = torch.cat([tokens[:, 1:], token], dim=1), head.apply_final_norm(x)
        x, q = step.enter(self._last_layer, head.embed(tokens), hidden, positions, cache)
        # In the last layer, older entries are needed only for their keys and values.
        self._newest = x[:, -1:], q[:, -1:], positions[:, -1:]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._early[: self._k]
        step, cache, index = self._step, self._cache, self._last_layer
        x, q, newest = self._newest
        count = self._k - len(self._early)
        if count < 1:
            return
        ahead = newest + torch.arange(count, device=newest.device) if count > 1 else newest
        positions = ahead.split(1, dim=1)
        for depth in range(count):
            x = step.finish(index, x, q, positions[depth], cache)
            output, token, confidence = self._pick(x, index + depth)
            yield token, confidence
            if depth + 1 < count:
                embeds = self._head.embed(token)
                x, q = step.enter(index, embeds, output, positions[depth + 1], cache)

    def _pick(self, x: Tensor, position: int) -> tuple[Tensor, Tensor, Tensor]:
        if self._sampler is None or not isinstance(self._step, CpuStep):
            return self._step.pick(x)
        output, logits = self._step.logits(x)
        return output, *self._sampler(logits, self._head.draft_vocab, position)

    def run(self) -> tuple[Tensor, Tensor]:
        """Return all `k` drafts' tokens and probabilities, each [batch, k]."""
        drafts = list(self)
        if not drafts:
            nothing = self._newest[2][:, :0]
            return nothing, nothing.float()
        tokens, confidence = zip(*drafts, strict=True)
        return torch.cat(tokens, dim=1), torch.cat(confidence, dim=1)
