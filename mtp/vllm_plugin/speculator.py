"""vLLM's loop for an MTP head, with lookup beside the head in each of its steps."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.states import RequestState

from mtp.vllm_plugin.options import lookup_obstacle, reads_draft_logits


class LookupSpeculator(MTPSpeculator):  # type: ignore[misc]
    """The head goes on from whichever token is chosen, so the two can take turns in one chain."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState):
        super().__init__(vllm_config, device)
        self._requests = req_states
        self._reads_logits = reads_draft_logits(vllm_config)
        self._looks_up = lookup_obstacle(vllm_config) is None

    def sample_draft(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """This is captured in CUDA graphs, so all that varies is read from tensors that stay."""
        tokens: Tensor
        if self._reads_logits:
            tokens = super().sample_draft(hidden_states, *arguments, **options)
        elif self._looks_up:
            from mtp.vllm_plugin.lookup import choose_drafts  # Needs Triton.

            guesses, probabilities = self.model.best(hidden_states)
            tokens = choose_drafts(
                guesses,
                probabilities,
                self._requests.all_token_ids.gpu,
                self._requests.total_len.gpu,
                self.idx_mapping,
                self.draft_tokens,
                self.current_draft_step,
                self.vocab_size,
            )
        else:
            tokens = self.model.get_top_tokens(hidden_states)
        return tokens
