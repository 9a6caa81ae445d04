"""The MTP head."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp.head.config import HeadConfig
from mtp.head.draft_weights import DraftWeights, HeadParts, prepare_weights, state_of
from mtp.head.folder import write_folder
from mtp.head.layer import HeadLayer, undo_norm
from mtp.head.rope import rope_of
from mtp.head.sharing import push_head
from mtp.head.vocabulary import is_draft_vocab
from mtp_kernels import norm_linear
from mtp_kernels.backend import Backend
from mtp_kernels.compact import CompactTensor
from mtp_kernels.formats import Format
from mtp_kernels.torch_norm import rms_norm


class Head(nn.Module):
    """Pairs token `t[i+1]` with the base's hidden state `h[i]` to predict `t[i+2]`."""

    embeddings: Tensor
    output: Tensor
    draft_vocab: Tensor | None
    base_gain: Tensor | None  # of the base's final norm, for a head that has to undo it
    draft_format: Format | None = None  # of the copies that draft for a quantised base
    # Points the head at its base's present matrices. Only `load_head` sets it.
    follow: "Callable[[Head], None] | None" = None
    _prepared: tuple[object, DraftWeights] | None = None  # with the state that they were made from

    def __init__(
        self,
        config: HeadConfig,
        embeddings: Tensor,
        output: Tensor,
        final_norm: Tensor | None = None,
        *,
        backend: Backend = "auto",
    ) -> None:
        """Build a head with random layers, in the dtype and on the device of `output`.

        `embeddings` and `output` are the base's [vocabulary, H] matrices, and are shared.
        `final_norm` is a gain [H], and is copied; it defaults to ones.
        """
        super().__init__()
        if backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
        if final_norm is None:
            final_norm = output.new_ones(config.hidden_size)
        matrix = (config.vocab_size, config.hidden_size)
        for name, tensor, shape in (
            ("embeddings", embeddings, matrix),
            ("output", output, matrix),
            ("final_norm", final_norm, matrix[1:]),
        ):
            if tensor.shape != shape or not tensor.is_floating_point():
                raise ValueError(
                    f"{name} must be a floating-point tensor of shape {list(shape)} for this "
                    f"config, got {tensor.dtype} {list(tensor.shape)}"
                )
        self.config = config
        self.backend = backend
        self.register_buffer("embeddings", embeddings.detach(), persistent=False)
        self.register_buffer("output", output.detach(), persistent=False)
        self.register_buffer("draft_vocab", None, persistent=False)
        base_gain = output.new_ones(config.hidden_size) if config.hidden_before_norm else None
        self.register_buffer("base_gain", base_gain)
        layer = HeadLayer
        if config.block_config is not None:
            # Imported here because transformers takes seconds, and other heads need none of it.
            from mtp.head.transformers_layer import TransformersLayer

            layer = TransformersLayer
        self.layers = nn.ModuleList(
            layer(config, output) for _ in range(config.num_nextn_predict_layers)
        )
        self.final_gain = nn.Parameter(
            (final_norm.detach() - int(config.zero_centered_gains)).to(output)
        )
        self.requires_grad_(False)

    def forward(
        self,
        next_token_ids: Tensor | None = None,
        base_hidden: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        layer: int = 0,
    ) -> Tensor:
        """Map [batch, seq] token ids and [batch, seq, H] states to [batch, seq, H].

        Entry `i` holds `t[i+1]` and `h[i]`: nothing is shifted, and no state is kept.
        `attention_mask` [batch, seq] is zero at padding. `positions` default to counting the
        entries that aren't padding. A `layer` past the last one reuses the last. `inputs_embeds`
        [batch, seq, H] may replace the token ids.
        """
        if base_hidden is None or (next_token_ids is None) == (inputs_embeds is None):
            raise ValueError("give base_hidden, and one of next_token_ids and inputs_embeds")
        if layer < 0:
            raise ValueError(f"layer must be 0 or more, got {layer}")
        self._follow()
        self.check_entries(
            base_hidden,
            next_token_ids=next_token_ids,
            attention_mask=attention_mask,
            positions=positions,
        )
        if inputs_embeds is None:
            inputs_embeds = self.embed(cast(Tensor, next_token_ids))
        batch, length, _ = base_hidden.shape
        index = torch.arange(length, device=base_hidden.device)
        counted, visible = index.expand(batch, -1), None
        if attention_mask is not None:
            real = attention_mask.bool()
            counted = (real.cumsum(-1) - 1).clamp(min=0)
            # Padding sees itself, so that no row of the softmax is empty.
            earlier = (index < index[:, None]) & real[:, None, None, :]
            visible = earlier | (index == index[:, None])
        positions = counted if positions is None else positions

        block = self.layer_at(layer)
        hidden = self.from_base(base_hidden) if layer == 0 else base_hidden
        x = block.project(inputs_embeds, hidden, positions, self.backend)
        q, k, v = block.attention_inputs(x, rope_of(self.config).cos_sin(positions))
        attended = F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, enable_gqa=True
        )
        return self.apply_final_norm(block.finish(x, attended))

    def logits(self, hidden: Tensor) -> Tensor:
        """Map the head's output [..., H] to logits over the whole vocabulary."""
        self._follow()
        if isinstance(self.output, CompactTensor):
            return self.config.scale_logits(norm_linear(hidden, None, self.output, 0.0)[1])
        return self.config.scale_logits(F.linear(hidden, self.output))

    def set_draft_vocab(self, token_ids: Tensor | Sequence[int] | None) -> None:
        """Draft only these tokens, which reads less of the output matrix; `None` allows all."""
        if token_ids is None:
            self.draft_vocab = None
            return
        ids = torch.as_tensor(token_ids, device=self.output.device)
        limit = self.config.vocab_size
        if not is_draft_vocab(ids, limit):
            raise ValueError(
                f"a draft vocabulary is a non-empty list of token ids from 0 to {limit - 1}"
            )
        self.draft_vocab = ids.long().unique()

    def set_draft_int8(self, enabled: bool) -> None:
        """Draft with int8 copies of the weights. `forward` and the saved weights don't change."""
        self.config = replace(self.config, draft_int8=enabled)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`, without the base's embeddings."""
        write_folder(Path(folder), self.config, self.state_dict(), self.draft_vocab)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
        create_pr: bool = False,
    ) -> str:
        """Upload the head and a card, with no local path in them. Return the commit's address.

        The options are those of transformers' `push_to_hub`.
        """
        return push_head(
            self.config,
            self.state_dict(),
            self.draft_vocab,
            repo_id,
            private=private,
            token=token,
            revision=revision,
            commit_message=commit_message,
            create_pr=create_pr,
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_prepared": None, "follow": None}

    def _follow(self) -> None:
        if self.follow is not None and not torch.compiler.is_compiling():
            self.follow(self)

    # The rest is shared with drafting and training, and is not public.

    @torch.no_grad()
    def draft_weights(self) -> DraftWeights:
        """Return what drafting reads, prepared again only if the head has changed."""
        self._follow()
        layers = [self.layer_at(index) for index in range(len(self.layers))]
        shared = self.base_gain, self.embeddings, self.output, self.draft_vocab
        parts = HeadParts(self.config, layers, self.final_gain, *shared, self.draft_format)
        state, known = state_of(parts), self._prepared
        if known is None or known[0] != state:
            known = self._prepared = (state, prepare_weights(parts))
        return known[1]

    def layer_at(self, index: int) -> HeadLayer:
        return cast(HeadLayer, self.layers[min(index, len(self.layers) - 1)])

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.config.scale_embeddings(F.embedding(token_ids, self.embeddings))

    def from_base(self, states: Tensor) -> Tensor:
        """Turn the base's states from after its final norm into those that the head takes."""
        return undo_norm(states, self.base_gain)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        if not self.config.final_norm:
            return x
        return rms_norm(x, self.config.gain(self.final_gain), self.config.rms_norm_eps)

    def check_entries(self, base_hidden: Tensor, **per_entry: Tensor | None) -> None:
        size, like = self.config.hidden_size, self.output
        if base_hidden.ndim != 3 or base_hidden.shape[-1] != size:
            raise ValueError(
                f"base_hidden must be [batch, seq, {size}], got {list(base_hidden.shape)}"
            )
        if (base_hidden.dtype, base_hidden.device) != (like.dtype, like.device):
            raise ValueError(
                f"the model's states are {base_hidden.dtype} on {base_hidden.device} and the head "
                f"is {like.dtype} on {like.device}; load the head after moving or casting the model"
            )
        for name, tensor in per_entry.items():
            if tensor is None:
                continue
            if tensor.shape != base_hidden.shape[:2] or tensor.device != like.device:
                raise ValueError(
                    f"{name} must be {list(base_hidden.shape[:2])} on {like.device} to match "
                    f"base_hidden, got {list(tensor.shape)} on {tensor.device}"
                )
