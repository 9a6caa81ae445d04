"""A request: prompts that start and end together, and how their tokens are chosen."""

from collections import abc
from typing import Self

import torch
from torch import Tensor

from mtp.draft.proposer import Guide
from mtp.draft.tree import Node
from mtp.engine.sampler import Sampler, best_tokens
from mtp.engine.sequence import Sequence
from mtp.engine.stats import Stats
from mtp.target.prompts import PromptBatch


class Request:
    """Each of its sequences has a sampler of its own. A subclass may choose in another way."""

    fills_cache = False  # whether to leave the prompt's cache as plain decoding would

    def __init__(self, prompt: PromptBatch, samplers: abc.Sequence[Sampler]) -> None:
        self.prompt, self.samplers, self.stats = prompt, samplers, Stats()
        self.error: Exception | None = None  # that ended it
        self.is_finished = False  # whether the engine has let go of it
        self.sequences: list[Sequence] = []  # from when it starts

    @classmethod
    def of_tokens(cls, prompt: list[int], samplers: abc.Sequence[Sampler]) -> Self:
        """Ask for an answer from each sampler. The prompt is read once."""
        if not prompt or not samplers:
            raise ValueError("a request needs a prompt of at least one token, and a sampler")
        return cls(PromptBatch.of_tokens([prompt], len(samplers)), samplers)

    @property
    def room(self) -> int:
        """The most tokens that any sequence may gain."""
        return max(sampler.room for sampler in self.samplers)

    @property
    def gained(self) -> int:
        """The most tokens that any sequence has gained."""
        return max(len(sampler.tokens) for sampler in self.samplers)

    @property
    def is_open(self) -> bool:
        return self.error is None and any(s.finish_reason is None for s in self.samplers)

    def start(self, vocabulary: int) -> None:
        self._make_sequences(self.prompt.inputs, self.samplers, vocabulary)
        for sequence, sampler in zip(self.sequences, self.samplers, strict=True):
            sampler.start(sequence.tokens.copy())

    def max_depths(self, limits: dict[int, int]) -> dict[int, int]:
        """Take the target's limit for each decoding sequence, and leave out those that wait."""
        samplers = self.samplers
        return {
            index: max(min(samplers[index].room - 1, limit), 0)
            for index, limit in limits.items()
            if samplers[index].finish_reason is None
        }

    def predict(self, indices: list[int]) -> Tensor:
        """Give a likely token for each node of those sequences' trees, without waiting for it."""
        sequences = [self.sequences[index] for index in indices]
        logits = [sequence.output.logits for sequence in sequences]
        if len(logits) == 1:
            return best_tokens(logits[0])
        # Joining them first saves a GPU launches, and would take a CPU as long again.
        if logits[0].is_cpu or not all(sequence.guide.needs_logits for sequence in sequences):
            return torch.cat([best_tokens(rows) for rows in logits])
        return best_tokens(torch.cat(logits))

    def accept(self) -> None:
        """Choose each sequence's tokens from the base's logits, for as long as its drafts agree."""
        for sequence, sampler in zip(self.sequences, self.samplers, strict=True):
            self.stats.passes += sequence.node is not None
            while sequence.node is not None and sampler.finish_reason is None:
                token = sampler.sample(sequence.logits, sequence.predicted)
                count_token(self.stats, sequence.node, token)
                sequence.append(token)
            sequence.is_decoding &= sampler.finish_reason is None

    def _make_sequences(self, ids: Tensor, guides: abc.Sequence[Guide], vocabulary: int) -> None:
        # An image's placeholder may have no embedding, so drafting must not meet it.
        texts, width = ids.where((ids >= 0) & (ids < vocabulary), 0), self.prompt.mask.shape[1]
        rows = zip(texts.tolist(), self.prompt.padding, guides, strict=True)
        self.sequences = [Sequence(text[padding - width :], guide) for text, padding, guide in rows]


def count_token(stats: Stats, node: Node, token: int) -> None:
    """Note a token that was chosen at a node, and whether a draft there held it."""
    stats.new_tokens += 1
    if not node.children:
        return
    depth, was_accepted = len(node.branch), token in node.children
    source = (node.children.get(token) or next(iter(node.children.values()))).source
    if depth == len(stats.drafted):
        stats.drafted.append(0)
        stats.accepted.append(0)
    stats.drafted[depth] += 1
    stats.accepted[depth] += was_accepted
    stats.drafted_by_source[source] = stats.drafted_by_source.get(source, 0) + 1
    stats.accepted_by_source[source] = stats.accepted_by_source.get(source, 0) + was_accepted
