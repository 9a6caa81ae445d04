"""The engine: sequences join and leave, and each step drafts, verifies, accepts and commits.

The server has one for all clients, while `generate` and training make one for each call or batch.
Prompts are read in chunks, so that a long one doesn't stall the others. An error in a processor or
a grammar ends only its request, and an error in a pass ends all that shared it.
"""

import math
import time
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.draft.budget import Budget
from mtp.draft.lookup import LookupProposer
from mtp.draft.proposer import Proposer
from mtp.draft.step import drafting_mode
from mtp.draft.tree import Drafting, Node, TreeBuilder
from mtp.engine.batch import Batch
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.request import Request
from mtp.engine.runtime import Runtime, runtime_for
from mtp.engine.scheduler import Scheduler
from mtp.engine.sequence import Sequence
from mtp.target.interface import Target, Tree, UndraftableError
from mtp.target.prompts import PromptBatch
from mtp.target.runner import context_length, input_device, rope_switches

Trees = dict[int, list[Node]]  # by row


class Engine:
    """Belongs to one thread. The base and the head must stay as they are while it has them."""

    def __init__(
        self,
        base: PreTrainedModel,
        drafting: Drafting,
        prefix_cache: PrefixCache | None = None,
        max_sequences: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        """With `max_sequences` it is a server's: it keeps its passes short, and stays ready."""
        self._base, self._runtime = base, runtime or runtime_for(base)
        self._statistics, self._device = self._runtime.statistics(drafting.head), input_device(base)
        self._is_cpu = self._runtime.capture is None and self._device.type == "cpu"
        self._drafting, self.prefix_cache = drafting, prefix_cache
        self._scheduler = Scheduler(base, drafting, self._runtime, prefix_cache, max_sequences)
        self.max_length = min([context_length(base), *rope_switches(base).values()])

    @property
    def running(self) -> int:
        return self._scheduler.running

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def obstacle(self) -> str | None:
        """Say why no request could be served, or return None."""
        try:
            target, _ = self._runtime.targets.open(self._base, PromptBatch.of_tokens([[0, 0]]), 1)
        except UndraftableError as error:
            return str(error)
        self._runtime.targets.close(target)
        return None

    def add(self, request: Request) -> None:
        (count, length), most = request.prompt.mask.shape, self._scheduler.max_sequences
        if most is not None and count > most:
            raise ValueError(f"{count} sequences can't run at once, as the limit is {most}")
        if most is not None and length + request.room > self.max_length:
            raise ValueError(f"a prompt and its answer may have {self.max_length} tokens at most")
        self._scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """End a request between steps, as one must whose samplers have all been stopped."""
        self._scheduler.remove(request)

    def step(self) -> list[Request]:
        """Make one pass. Return the requests that gained tokens by it, or have ended."""
        ended = self._scheduler.start_waiting()
        if (batch := self._scheduler.next_batch()) is None:
            return ended
        started, depths = time.perf_counter(), self._max_depths(batch)
        chunks = self._scheduler.chunks(batch.target, bool(depths))
        budget = self._budget(batch.target, max(len(depths), 1))
        try:
            trees = self._draft(batch, depths, budget, sum(chunks.values()))
            drafted = time.perf_counter()
            served = self._verify(batch, trees, chunks)
            verified = time.perf_counter()
            for request in served:
                self._accept(request)
            tokens = self._commit(batch)
        except Exception as error:
            return ended + self._scheduler.fail(batch, error)

        for request, rows in batch.requests.items():
            is_decoding = not trees.keys().isdisjoint(rows)
            request.stats.seconds["draft"] += (drafted - started) * is_decoding
            request.stats.seconds["verify" if is_decoding else "prompt"] += verified - drafted
        if not chunks and self._drafting.size != 0:
            drafts = [len(tree) - 1 for tree in trees.values()]
            budget.record_round(drafts, verified - drafted, time.perf_counter() - started, tokens)
        self._scheduler.end_closed(batch)
        return ended + served

    def _max_depths(self, batch: Batch) -> dict[int, int]:
        """Return the rows that take part in the next pass, with how deep their trees may be."""
        depths: dict[int, int] = {}
        for request, rows in batch.requests.items():
            decoding = (n for n, sequence in enumerate(request.sequences) if sequence.is_decoding)
            limits = request.max_depths({n: batch.target.max_depth(rows[n]) for n in decoding})
            depths |= {rows[index]: depth for index, depth in limits.items()}
        return depths

    def _budget(self, target: Target, rows: int) -> Budget:
        budgets = self._statistics.budgets
        return budgets.get(target.name, target.sizes, target.skips_padding, self._is_cpu, rows)

    def _draft(self, batch: Batch, depths: dict[int, int], budget: Budget, beside: int) -> Trees:
        if not depths or self._drafting.size == 0:
            return {row: [Node(row, (), 1.0)] for row in depths}
        budget.start_round(len(depths), beside)
        drafting, rows = self._drafting, {row: batch.sequences[row] for row in depths}
        drafting = drafting if batch.target.takes_trees else drafting._replace(branches=False)
        proposers: list[Proposer] = [batch.proposer] if batch.proposer else []
        proposers += [LookupProposer()] * drafting.lookup
        with drafting_mode(self._device):
            return TreeBuilder(rows, drafting, proposers, budget).build(depths)

    def _verify(self, batch: Batch, trees: Trees, chunks: dict[int, int]) -> list[Request]:
        """Give the sequences their logits, and return the requests that have any."""
        sequences = batch.sequences
        flat = {row: _flattened(sequences[row], tree) for row, tree in trees.items()}
        outputs = batch.target.forward(flat, chunks)
        for row, output in outputs.items():
            if row in trees:
                sequences[row].take_pass(trees[row], output)
            else:
                sequences[row].take_prompt(output)
        total: Tensor | float = 0.0
        if any(len(tree) > 1 for tree in trees.values()):
            states = torch.cat([outputs[row].states for row in trees])
            # On one device it arrives before the predictions do. Another base may lie on several.
            is_waited_for = batch.target.name == "fused"
            total = states.sum(dtype=torch.float32).to("cpu", non_blocking=is_waited_for)
        served = self._predict(batch)
        if math.isfinite(total):
            return served
        # Attention multiplies what it hides by zero, so a draft that overflows spoils them all.
        batch.target.commit({}, {})
        return self._verify(batch, {row: [Node(row, (), 0.0)] for row in trees}, {})

    def _predict(self, batch: Batch) -> list[Request]:
        """Wait for the device once, for a likely token at every node. That also times the pass."""
        served = {
            request: indices
            for request in batch.requests
            if (indices := [n for n, sequence in enumerate(request.sequences) if sequence.tree])
        }
        if parts := [request.predict(indices) for request, indices in served.items()]:
            tokens = iter((torch.cat(parts) if len(parts) > 1 else parts[0]).tolist())
            for sequence in (request.sequences[n] for request in served for n in served[request]):
                sequence.take_predictions(list(islice(tokens, len(sequence.tree))))
        return list(served)

    def _accept(self, request: Request) -> None:
        try:
            request.accept()
        except Exception as error:  # A processor or a grammar may fail only its own request.
            request.error = error

    def _commit(self, batch: Batch) -> int:
        """Keep the accepted paths in the cache, learn from them, and count their tokens."""
        paths, stale, statistics = {}, {}, self._statistics
        for row, sequence in batch.sequences.items():
            path, stale[row] = sequence.close_pass()
            paths[row], tokens = [node.index for node in path], sequence.tokens[-len(path) :]
            for node, token in zip(path, tokens, strict=False):
                if node.candidates:
                    sequence.calibration.learn(node.candidates, token)
            is_scored = path and not (sequence.guide.temperature or sequence.guide.constraint)
            if guesses := is_scored and batch.proposer and batch.proposer.guesses(row, ()):
                statistics.guesses += 1
                statistics.right_guesses += guesses[0][0] == tokens[0]
        batch.target.commit(paths, stale)
        ended = [row for row, s in batch.sequences.items() if s.states and not s.is_decoding]
        if ended and len(ended) < len(batch.sequences) and not batch.target.unread():
            batch.target.retire(ended)
        return sum(map(len, paths.values()))


def _flattened(sequence: Sequence, nodes: list[Node]) -> Tree:
    tokens = [node.branch[-1] if node.branch else sequence.tokens[-1] for node in nodes]
    parents = [-1 if node.parent is None else node.parent.index for node in nodes]
    guide = sequence.guide
    return Tree(tokens, parents, guide.needs_logits or len(nodes) > 1, guide.revocable)
