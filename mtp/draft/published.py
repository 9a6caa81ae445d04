"""A published drafter's weights beside a base, and the runner of its layers."""

from abc import abstractmethod
from collections.abc import Hashable
from copy import copy
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.block.cache import KeyValueCache
from mtp.block.forward import CacheAttention
from mtp.block.graphs import Capture, capture_for
from mtp.block.runner import runner_for
from mtp.block.saved import CacheEntries
from mtp.block.weights import AttentionWeights, BlockWeights, MlpWeights, tensors_of
from mtp.checkpoint.base import draft_format_for, end_tokens, shared_matrices
from mtp.draft.model import DraftModel, output_shape
from mtp.draft.published_config import PublishedDrafter
from mtp.draft.step import DESCRIPTIONS
from mtp.errors import CheckpointError
from mtp.head.rounding import Rounding, draft_format
from mtp.head.vocabulary import by_rank, is_draft_vocab
from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.compact import CompactTensor, HalfTensor
from mtp_kernels.settings import Norm, Ranking, Scoring
from mtp_kernels.weight import Weight


class TensorReader:
    """Copies tensors to where the base's output layer runs, rounded if the base is quantised."""

    def __init__(self, stored: PublishedDrafter, base: PreTrainedModel) -> None:
        self._stored, self._rounding = stored, Rounding(draft_format_for(base), False)
        self.embeddings, self.output = shared_matrices(base)
        self.dtype, self.device = self.output.dtype, self.output.device

    def read(self, name: str) -> Tensor:
        checkpoint = self._stored.checkpoint
        return checkpoint.read(name, checkpoint.listed[name])

    def vector(self, name: str) -> Tensor | None:
        if name not in self._stored.shapes:
            return None
        return self.read(name).to(self.device, self.dtype, copy=True)

    def norm(self, name: str) -> Norm:
        """It does nothing if the drafter has none of that name."""
        return Norm(self.vector(f"{name}.weight"), self._stored.eps)

    def weight(self, name: str, rows: Tensor | None = None) -> Weight:
        matrix = self.read(f"{name}.weight")
        matrix = self._placed(matrix if rows is None else matrix[rows])
        return self._rounding.weight(matrix, self.vector(f"{name}.bias"))

    def table(self, name: str) -> Tensor:
        """A step reads few of its rows, so it is rounded only to save memory."""
        matrix, format = self._placed(self.read(f"{name}.weight")), draft_format(8)
        if not self._rounding.copies or matrix.shape[1] % format.block:
            return matrix
        return Rounding(format, False).weight(matrix).data

    def block(self, prefix: str, index: int) -> BlockWeights:
        attention = AttentionWeights(
            qkv=tuple(self.weight(f"{prefix}.self_attn.{name}_proj") for name in "qkv"),
            out=self.weight(f"{prefix}.self_attn.o_proj"),
            interleaved=False,
            query_gain=self.vector(f"{prefix}.self_attn.q_norm.weight"),
            key_gain=self.vector(f"{prefix}.self_attn.k_norm.weight"),
            scoring=Scoring(self._stored.window if self._stored.sliding[index] else None),
        )
        gate, up, down = (self.weight(f"{prefix}.mlp.{n}_proj") for n in ("gate", "up", "down"))
        first, second = (self.norm(f"{prefix}.{n}_layernorm") for n in ("input", "post_attention"))
        return BlockWeights(first, attention, second, MlpWeights((gate, up), down))

    def _placed(self, matrix: Tensor) -> Tensor:
        if self.device.type == "cpu" and self.dtype == torch.float32 and matrix.itemsize == 2:
            return HalfTensor(matrix.clone(), self.dtype)  # Widened, it would take twice as long.
        return matrix.to(self.device, self.dtype, copy=True)


class PublishedDraft(DraftModel):
    """A subclass adds its layers."""

    blocks: list[BlockWeights]

    def __init__(
        self,
        stored: PublishedDrafter,
        base: PreTrainedModel,
        backend: Backend,
        draft_vocab: int | None,
    ) -> None:
        self.stored, self.source = stored, stored.checkpoint.source
        self._is_auto = backend == "auto"
        self.taps = stored.taps(base.config.get_text_config().num_hidden_layers)
        reader = TensorReader(stored, base)
        if cause := self._mismatch(base, reader.output.shape):
            raise CheckpointError(cause)
        self.dtype, self.device = reader.dtype, reader.device
        self._backend = resolve_backend(backend, reader.output.detach())
        rows, ids = self._tokens(reader, base, draft_vocab)
        self.token_ids = None if ids is None else ids.to(self.device)
        self.embeddings, self.final_norm = reader.embeddings, reader.norm("norm")
        if "embed_tokens.weight" in stored.shapes:
            self.embeddings = reader.table("embed_tokens")
        if "lm_head.weight" in stored.shapes:
            self.output = reader.weight("lm_head", rows)
        else:
            self.output = Weight(_rows_of(reader.output, self.token_ids))
        self.fc, self._identity = reader.weight("fc"), object()
        self.read_layers(reader, rows)

    @abstractmethod
    def read_layers(self, reader: TensorReader, rows: Tensor | None) -> None:
        """`rows` are those of its own vocabulary that it drafts from, unless they are all."""

    def weights(self) -> Hashable:
        return self._identity

    def twin(self) -> Self:
        """For a proposer to hold. One that is kept for its graphs must not keep this alive."""
        return copy(self)

    def check_base(self, base: PreTrainedModel) -> None:
        if (shape := output_shape(base)) and (cause := self._mismatch(base, shape)):
            raise ValueError(cause)
        output = getattr(base.get_output_embeddings(), "weight", None)
        if not isinstance(output, Tensor) or output.is_meta:
            return
        if (now := (output.dtype, output.device)) != (self.dtype, self.device):
            raise ValueError(
                f"the drafter was loaded for a model in {self.dtype} on {self.device}, and this "
                f"one is in {now[0]} on {now[1]}; load it again with mtp.load_head"
            )

    def describe(self) -> str:
        return DESCRIPTIONS[self._backend]

    def backend(self, trusts_kernels: bool) -> ResolvedBackend:
        return self._backend if trusts_kernels or not self._is_auto else "torch"

    def capture(self, trusts_kernels: bool, given: Capture | None) -> Capture | None:
        return (given or capture_for(self.device)) if trusts_kernels else None

    def ranking(self, k: int, temperature: float, cap: float | None = None) -> Ranking:
        k = min(k, self.output.outputs)
        return Ranking(k, self.stored.logit_scale, cap, temperature, self.token_ids)

    def _mismatch(self, base: PreTrainedModel, output: torch.Size) -> str | None:
        return self.stored.mismatch(base.config.get_text_config().num_hidden_layers, *output)

    def _tokens(
        self, reader: TensorReader, base: PreTrainedModel, size: int | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return which of its own rows to draft from, and their ids. None stands for all."""
        stored, rows = self.stored, None
        ids = torch.arange(stored.draft_vocabulary)
        if "d2t" in stored.shapes:
            ids = ids + reader.read("d2t")
        if not is_draft_vocab(ids, stored.vocabulary) or len(ids.unique()) < len(ids):
            raise CheckpointError(
                f"{self.source}: d2t must hold offsets to different ids below {stored.vocabulary}; "
                "download or export the drafter again"
            )
        if size is not None and (wanted := by_rank(size, stored.vocabulary, end_tokens(base))):
            rows = torch.isin(ids, torch.tensor(wanted)).nonzero()[:, 0]
            if not len(ids := ids[rows]):
                raise ValueError(f"the drafter has no id below draft_vocab={size}; raise that")
        return rows, None if torch.equal(ids, torch.arange(stored.vocabulary)) else ids


class Workspace:
    """One proposer's cache of all the layers, and what runs them."""

    def __init__(
        self, draft: PublishedDraft, backend: ResolvedBackend, batch: int, weights: object
    ) -> None:
        """`weights` are nested tuples of what its kind adds to those of all kinds."""
        self.backend, stored = backend, draft.stored
        self.dtype = torch.float32 if backend == "cpu" else draft.dtype
        like = torch.empty(0, dtype=self.dtype, device=draft.device)
        self.cache = KeyValueCache(stored.layers, batch, stored.kv_heads, stored.rope, like)
        shared = draft.embeddings, draft.fc, draft.blocks, draft.final_norm, draft.output
        self.run = runner_for(backend, self.dtype, self.cache, tensors_of((shared, weights))).run
        self._tapped = len(draft.taps) * stored.base_hidden

    def reserve(self, slots: int, rows: int = 0) -> None:
        cache = self.cache
        cache.reserve(slots, used=[cache.capacity] * rows if rows > cache.rows else ())

    def entries(self, row: int) -> CacheEntries:
        return {0: self.cache.entries[:, :, row]}

    def attention(self, layer: int, batch: int) -> CacheAttention:
        return CacheAttention(self.cache, layer, slice(None if self.backend == "cpu" else batch))

    def tapped(self, states: Tensor) -> Tensor:
        """Leave out the final state, which follows those."""
        return states[..., : self._tapped].to(self.dtype)


def _rows_of(matrix: Tensor, ids: Tensor | None) -> Tensor:
    if ids is None:
        return matrix
    return matrix.select_rows(ids) if isinstance(matrix, CompactTensor) else matrix.detach()[ids]
