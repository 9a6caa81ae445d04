"""The draft model that vLLM loads for a head folder."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from mtp.checkpoint.reading import read_config, read_head
from mtp.vllm_plugin import log
from mtp.vllm_plugin.layer import NotYetShared, PagedHeadLayer
from mtp.vllm_plugin.target import (
    check_pipeline,
    check_shape,
    warn_of_another_base,
    with_target_positions,
)
from mtp.vllm_plugin.vocabulary import DraftRows
from mtp_kernels.backend import resolve_backend

BACKEND_KEY = "fused_mtp_backend"


class FusedMTP(nn.Module):
    """vLLM builds it, calls `load_weights`, and then puts in the target's two large layers."""

    has_own_embed_tokens = False
    has_own_lm_head = False

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        speculative = vllm_config.speculative_config
        if speculative is None or speculative.method != "mtp":
            raise ValueError(
                "a fused-mtp head only drafts for another model: serve its base, with "
                'speculative_config={"method": "mtp", "model": HEAD, "num_speculative_tokens": 3}'
            )
        draft = speculative.draft_model_config  # `vllm_config.model_config` is the target's.
        self.config = draft.hf_config
        self._vllm_config = vllm_config
        self._source = draft.model, draft.revision
        head = read_config(*self._source)
        check_pipeline(vllm_config)
        check_shape(head, vllm_config)
        self._head = with_target_positions(head, vllm_config)

        extra = vllm_config.additional_config
        backend: Any = extra.get(BACKEND_KEY, "auto") if isinstance(extra, dict) else "auto"
        if backend == "auto" and torch.empty(0).is_cpu:
            backend = "torch"  # vLLM compiles the head, and can't trace our CPU kernels.
        # The prefix names the layer's cache, so it comes after the target's last.
        index = vllm_config.model_config.get_total_num_hidden_layers()
        self.model = PagedHeadLayer(
            vllm_config=vllm_config,
            prefix=f"fused_mtp.layers.{index}",
            config=self._head,
            backend=resolve_backend(backend, torch.empty(0)),
        )
        self.lm_head: nn.Module = NotYetShared()
        self.logits_processor = LogitsProcessor(head.vocab_size)
        self._is_loaded = False
        self._draft_vocab: Tensor | None = None
        self.draft_rows: DraftRows | None = None

    def load_weights(self, weights: object) -> set[str]:
        """Read the head with our loader. vLLM's `weights` would let a missing tensor pass."""
        stored = read_head(*self._source)
        self.model.load(stored.state)
        self._draft_vocab, self._is_loaded = stored.draft_vocab, True
        return {name for name, _ in self.named_parameters()}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # vLLM has no hook for the end of sharing; this assignment is its last step.
        if name == "lm_head" and not isinstance(value, NotYetShared):
            self._finish_loading()

    @torch.no_grad()
    def _finish_loading(self) -> None:
        head = self._head
        if not self._is_loaded:
            raise ValueError(
                "this load_format leaves the head's weights random; add "
                '"draft_load_config": {"load_format": "auto"} to speculative_config'
            )
        if isinstance(self.model.embed_tokens, NotYetShared):
            raise ValueError(
                "this vLLM gave the head no embeddings, as 0.32 does under pipeline parallelism; "
                "use tensor parallelism, or vLLM 0.35"
            )
        warn_of_another_base(head, self._vllm_config, self.model.embed_tokens)
        if head.num_nextn_predict_layers > 1:
            log.warning(
                f"The head has {head.num_nextn_predict_layers} layers, and in vLLM the first "
                "makes every draft. Fewer of the later drafts may be accepted."
            )
        tokens = head.vocab_size
        if self._draft_vocab is not None:
            self.draft_rows = DraftRows(self._draft_vocab, self._products, self.model.embed_gain)
            tokens = len(self._draft_vocab)
        log.info(
            f"fused-mtp head is active: {self._source[0]}, drafting from {tokens} of "
            f"{head.vocab_size} tokens, {self.model.backend} backend"
            + (", draft_int8 not applied" if head.draft_int8 else "")
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Return the states that give this draft's logits and are the next draft's input."""
        out: Tensor = self.model(input_ids, positions, hidden_states, inputs_embeds)
        return out

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return logits over the whole vocabulary: minus infinity outside the draft vocabulary."""
        if self.draft_rows is None:
            return self._head.scale_logits(self._products(hidden_states))
        some = self._head.scale_logits(self.draft_rows(hidden_states))
        logits = some.new_full((len(some), self._head.vocab_size), -torch.inf)
        return logits.index_copy_(1, self.draft_rows.token_ids, some)

    def get_top_tokens(self, hidden_states: Tensor) -> Tensor:
        """Takes the place of `compute_logits` under `use_local_argmax_reduction`."""
        if self.draft_rows is not None:
            return self.draft_rows.best(hidden_states, self.model.backend)
        tokens: Tensor = self.logits_processor.get_top_tokens(self.lm_head, hidden_states)
        return tokens

    def _products(self, hidden: Tensor) -> Tensor:
        products: Tensor = self.logits_processor(self.lm_head, hidden)
        return products
