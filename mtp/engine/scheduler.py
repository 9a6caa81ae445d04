"""Which requests run, on what, whose turn it is, and how much of the prompts a pass reads."""

from collections import deque
from dataclasses import replace

from transformers import PreTrainedModel

from mtp.block.graphs import capture_for
from mtp.draft.head import draft_model
from mtp.draft.lookup import Lookup
from mtp.draft.model import DraftModel, ModelProposer
from mtp.draft.tree import Drafting
from mtp.engine.batch import Batch
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.request import Request
from mtp.engine.reuse import Reuse
from mtp.engine.runtime import Runtime
from mtp.target.interface import CPU_CHUNK, GPU_CHUNK, Target, even_chunks
from mtp.target.runner import input_device

# Tokens of prompts in a pass: for one call, and for a server, whose next request waits for it.
_CPU_CHUNKS, _GPU_CHUNKS = (CPU_CHUNK, 48), (GPU_CHUNK, 1024)
# For each prompt beside decoding on a CPU. A pass then takes about twice as long as without it.
_SHARE = 8


class Scheduler:
    """Requests start in the order of their coming. Batches take turns, a pass each.

    All that the fused target takes are one batch. On the general target, each request is its own.
    """

    def __init__(
        self,
        base: PreTrainedModel,
        drafting: Drafting,
        runtime: Runtime,
        prefix_cache: PrefixCache | None,
        max_sequences: int | None,
    ) -> None:
        self._base, self._drafting, self._targets = base, drafting, runtime.targets
        self._statistics, self._capture = runtime.statistics(drafting.head), runtime.capture
        self._head = (
            None if drafting.head is None or drafting.size == 0 else draft_model(drafting.head)
        )
        self._head_weights = self._head and self._head.weights()
        self._taps = self._head.taps if self._head else ()
        self._reuse = Reuse(base, runtime, prefix_cache, self._head_weights, self._taps)
        chunks = _CPU_CHUNKS if input_device(base).type == "cpu" else _GPU_CHUNKS
        self.max_sequences, self._chunk = max_sequences, chunks[max_sequences is not None]
        self.waiting: deque[Request] = deque()
        self._batches: deque[Batch] = deque()

    @property
    def running(self) -> int:
        """Another thread may ask, hence the copy."""
        return sum(len(batch.sequences) for batch in self._batches.copy())

    def start_waiting(self) -> list[Request]:
        """Start the requests that there is room for. Return those that fail to."""
        failed = []
        while self.waiting:
            wanted = self.running + len(self.waiting[0].prompt.mask)
            if wanted > (self.max_sequences or wanted):
                break
            request = self.waiting.popleft()
            try:
                self._start(request)
            except Exception as error:
                request.error = error
                self.remove(request)
                failed.append(request)
        return failed

    def next_batch(self) -> Batch | None:
        for _ in range(len(self._batches)):
            self._batches.rotate(-1)
            if self._batches[-1].requests:
                return self._batches[-1]
        return None

    def chunks(self, target: Target, is_decoding: bool) -> dict[int, int]:
        """Return how many tokens of which rows' prompts the next pass reads."""
        unread, most = target.unread(), self._chunk
        if not (unread and target.skips_padding):
            return even_chunks(unread, most)
        left, chunks = min(_SHARE * len(unread), most) if is_decoding else most, {}
        # A short prompt is read whole and first, so that it doesn't wait for a long one.
        for row in sorted(unread, key=lambda row: unread[row] > most):
            if left > 0:
                chunks[row] = unread[row] if unread[row] <= most else left
                left -= chunks[row]
        return {next(iter(unread)): _SHARE} | chunks  # The oldest always gets on.

    def end_closed(self, batch: Batch) -> None:
        """Let go of the requests that need no more passes."""
        for request in [request for request in batch.requests if not request.is_open]:
            self.remove(request)

    def remove(self, request: Request) -> None:
        request.is_finished = True
        if request in self.waiting:
            self.waiting.remove(request)
        if (batch := next((b for b in self._batches if request in b.requests), None)) is None:
            return
        if request.error is None and request.gained:
            self._reuse.store(request, batch)
        rows = batch.requests.pop(request)
        batch.target.free(rows)
        if batch.proposer:
            batch.proposer.free(rows)
        for row in rows:
            del batch.sequences[row]
        if self._head is not None and self._head.acceptance:
            self._statistics.review(self._head.acceptance)
        # A server's stays ready. But many rows hold much memory, and a CPU's are soon made again.
        is_cheap = batch.highest_row > 0 and batch.target.skips_padding
        stays = self.max_sequences and batch.target.name == "fused" and not is_cheap
        if not (batch.requests or stays):
            self._batches.remove(batch)
            self._targets.close(batch.target)
            if batch.proposer and batch.proposer.guesses_at_once:
                self._statistics.proposers.put(batch.proposer.key, batch.proposer)

    def fail(self, batch: Batch, error: Exception) -> list[Request]:
        """End all of a batch whose target is in an unknown state."""
        self._batches.remove(batch)
        for request in batch.requests:
            request.error, request.is_finished = error, True
        return list(batch.requests)

    def _start(self, request: Request) -> None:
        shared = next((batch for batch in self._batches if batch.target.name == "fused"), None)
        target, request.stats.target_reason = self._targets.open(
            self._base, request.prompt, request.room, shared.target if shared else None, self._taps
        )
        request.stats.target = target.name
        is_shared = shared and target is shared.target
        batch = shared if shared and is_shared else Batch(target, self._proposer(request))
        request.start(self._base.config.get_text_config().vocab_size)
        prompt = self._reuse.find(request, batch)
        prompt = prompt if self.max_sequences is None else replace(prompt, chunk=self._chunk)
        batch.requests[request] = rows = target.add(prompt, request.room)
        batch.sequences |= zip(rows, request.sequences, strict=True)
        batch.highest_row = max(batch.highest_row, *rows)
        if not is_shared:
            self._batches.append(batch)
        statistics = self._statistics
        for row, sequence in zip(rows, request.sequences, strict=True):
            is_sampled = sequence.guide.temperature > 0
            sequence.calibration = statistics.sampled if is_sampled else statistics.greedy
            sequence.lookup = Lookup() if self._drafting.lookup else None
            self._reuse.restore(batch, row)

    def _proposer(self, request: Request) -> ModelProposer | None:
        if self._head is None:
            return None
        settings = len(request.prompt.mask), self._trusts(self._head, request), self._capture
        key = self._head_weights, *settings
        proposer = self._statistics.proposers.take(key) or self._head.proposer(*settings)
        proposer.key = key
        return proposer

    def _trusts(self, head: DraftModel, request: Request) -> bool:
        """Say whether drafts may run on our kernels, for as many rows as there may come to be."""
        if self._targets.has_failed:
            return False
        device, rows = input_device(self._base), self.max_sequences or len(request.prompt.mask)
        capture = self._capture or capture_for(device)
        if head.checks_itself or capture is None or not self._targets.is_thorough(device):
            return True
        return self._statistics.check.passes(head, self._base, rows, capture)
