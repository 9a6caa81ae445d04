"""EAGLE-3: a layer over a token's embedding and a state, which at first is three of the base's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.block.forward import CacheAttention, decoder_block
from mtp.block.graphs import Capture, Tensors
from mtp.block.weights import BlockWeights
from mtp.draft.published import PublishedDraft, TensorReader, Workspace
from mtp.draft.published_config import PublishedDrafter, Shapes
from mtp.draft.step import Picks
from mtp.draft.stepwise import StepProposer
from mtp_kernels.backend import Backend, ResolvedBackend
from mtp_kernels.ops import Ops
from mtp_kernels.settings import AttentionMetadata, Norm
from mtp_kernels.torch_norm import rms_norm

_VLLM_DRAFTS = 3  # as its authors' examples have


class StoredEagle3(PublishedDrafter):
    kind, methods = "EAGLE-3", ("eagle3",)

    def read_settings(self) -> None:
        ids = self.layer_ids("eagle_aux_hidden_state_layer_ids") or self.layer_ids(
            "target_layer_ids"
        )
        # SpecForge's lists that begin with 1 number the layers' outputs, as SGLang takes them.
        counts_outputs = not self.is_nested and ids[:1] == (1,)
        self._taps = tuple(n + counts_outputs for n in ids)
        self.states = len(ids) or 3
        self.norms_residual = self.setting("norm_before_residual", bool, self.is_nested)
        self.norms_output = self.setting("norm_output", bool, False)
        self._norms_joined = self.setting("norm_before_fc", bool, False)
        self._norms_each = self.setting("fc_norm", bool, False)
        if self._norms_joined and self._norms_each:
            raise self.unknown("both norm_before_fc and fc_norm")
        self.prefixes = [f"layers.{index}" for index in range(self.layers)]
        if any(name.startswith("midlayer.") for name in self.checkpoint.listed):
            self.prefixes[0] = "midlayer"

    def own_shapes(self) -> Shapes:
        hidden, first, joined = self.hidden, self.prefixes[0], self.states * self.base_hidden
        shapes: Shapes = {"fc.weight": (hidden, joined), f"{first}.hidden_norm.weight": (hidden,)}
        if self._norms_joined:
            shapes["input_norm.weight"] = (joined,)
        if self._norms_each:
            shapes |= {f"fc_norm.{n}.weight": (self.base_hidden,) for n in range(self.states)}
        # A flat config's model_type may be its base's.
        has_norms = f"{first}.self_attn.q_norm.weight" in self.checkpoint.listed
        if self.is_nested:
            has_norms = self.setting("model_type", str, "llama") == "qwen3"
        for prefix in self.prefixes:
            shapes |= self.layer_shapes(prefix, hidden * (1 + (prefix == first)), has_norms)
        return shapes

    def taps(self, base_layers: int) -> tuple[int, ...]:
        return self._taps or (2, base_layers // 2, base_layers - 3)

    def load(self, base: PreTrainedModel, backend: Backend, draft_vocab: int | None) -> "Eagle3":
        return Eagle3(self, base, backend, draft_vocab)

    def facts(self) -> dict[str, Any]:
        return self.common_facts(self._taps)

    def vllm_method(self) -> dict[str, Any]:
        try:
            (proposal, *_) = self.checkpoint.config["speculators_config"]["proposal_methods"]
            drafts = int(proposal["speculative_tokens"])
        except (KeyError, TypeError, ValueError):
            drafts = _VLLM_DRAFTS
        return {"method": self.method, "num_speculative_tokens": drafts}


class Eagle3(PublishedDraft):
    kind = "EAGLE-3"
    stored: StoredEagle3

    def read_layers(self, reader: TensorReader, rows: Tensor | None) -> None:
        prefixes = self.stored.prefixes
        first, *rest = (reader.block(prefix, index) for index, prefix in enumerate(prefixes))
        self.blocks = [first._replace(mixer_norm=Norm()), *rest]
        self.norms = first.mixer_norm, reader.norm(f"{prefixes[0]}.hidden_norm")
        self.joined_norm = reader.norm("input_norm")
        self.state_norms = [reader.norm(f"fc_norm.{n}") for n in range(self.stored.states)]

    def proposer(self, batch: int, trusts_kernels: bool, capture: Capture | None) -> StepProposer:
        step = Eagle3Step(self.twin(), self.backend(trusts_kernels), batch)
        return StepProposer(step, self.capture(trusts_kernels, capture), self.token_ids)


class _AttentionOver(NamedTuple):
    """Attends from another input than the stream that it adds to."""

    attention: CacheAttention
    x: Tensor

    def mix(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        return self.attention.mix(ops, block, self.x)


class Eagle3Step(Workspace):
    """A `Step`. All of its decoder layers run at every depth, so they count as one."""

    layers, fits_a_graph = 1, True

    def __init__(self, draft: Eagle3, backend: ResolvedBackend, batch: int) -> None:
        super().__init__(draft, backend, batch, (draft.norms, draft.joined_norm, draft.state_norms))
        self._draft = draft

    def inputs(self, base_hidden: Tensor) -> Tensor:
        draft = self._draft
        is_apart = draft.state_norms[0].gain is not None

        def reduce(ops: Ops, *states: Tensor) -> Tensors:
            x = ops.join(states, draft.state_norms) if is_apart else states[0]
            return ops.linear(x, draft.joined_norm, draft.fc)[1:]

        states = self.tapped(base_hidden).chunk(len(draft.taps) if is_apart else 1, -1)
        return self.run(reduce, "inputs", states)[0]

    def forward(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        return self._layers(tokens, hidden, metadata, only_stores=False)[0]

    def store(
        self, layer: int, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> None:
        self._layers(tokens, hidden, metadata, only_stores=True)

    def outputs(self, x: Tensor) -> Tensor:
        draft = self._draft
        return rms_norm(x, *draft.final_norm) if draft.stored.norms_output else x.clone()

    def pick(self, x: Tensor, k: int, temperature: float, noise: Tensor | None) -> Picks:
        draft = self._draft

        def rank(ops: Ops, x: Tensor, noise: Tensor | None = None) -> Tensors:
            ranking = draft.ranking(k, temperature)
            return ops.topk(x, draft.final_norm, draft.output, ranking, noise)[1:]

        inputs = (x,) if noise is None else (x, noise[:, None].expand(-1, x.shape[1], -1))
        picked = self.run(rank, (k, temperature, len(inputs)), inputs)
        return Picks(
            self.outputs(x), *(map(torch.clone, picked) if self.backend == "cpu" else picked)
        )

    def _layers(
        self, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata, only_stores: bool
    ) -> Tensors:
        draft, batch = self._draft, len(tokens)

        def step(ops: Ops, tokens: Tensor, x: Tensor) -> Tensors:
            seen = ops.join((ops.embed(tokens, draft.embeddings), x), draft.norms)
            x = ops.norm(x, draft.norms[1]) if draft.stored.norms_residual else x
            for index, block in enumerate(draft.blocks):
                attention = self.attention(index, batch)
                if only_stores and index == len(draft.blocks) - 1:
                    attention.store(ops, block, seen)
                    return ()
                x = seen = decoder_block(ops, block, _AttentionOver(attention, seen), x)
            return (x,)

        return self.run(step, only_stores, (tokens, hidden), metadata)
