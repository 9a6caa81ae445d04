"""The draft model that vLLM loads for a head folder.

Its products and norms run on our kernels, and its RoPE and attention on vLLM's.
"""

from collections.abc import Callable
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from mtp.checkpoint.reading import read_config, read_head
from mtp.vllm_plugin import log
from mtp.vllm_plugin.block import FusedBlock
from mtp.vllm_plugin.layer import NotYetShared, PagedHeadLayer
from mtp.vllm_plugin.options import BACKEND_KEY, check_keys, lookup_obstacle, spares_numba
from mtp.vllm_plugin.storage import Storage
from mtp.vllm_plugin.target import (
    check_pipeline,
    check_shape,
    state_factors,
    warn_of_another_base,
    with_target_positions,
)
from mtp.vllm_plugin.versions import has_speculators, sampling_fault
from mtp.vllm_plugin.vocabulary import DraftRows


class FusedMTP(nn.Module):
    """vLLM builds it, calls `load_weights`, and then puts in the target's two large layers."""

    has_own_embed_tokens = False
    has_own_lm_head = False
    if has_speculators(vllm.__version__):
        from mtp.vllm_plugin.speculator_config import LookupSpeculatorConfig

        speculator_config_class = LookupSpeculatorConfig

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        speculative = vllm_config.speculative_config
        if speculative is None or speculative.method != "mtp":
            raise ValueError(
                "a fused-mtp head only drafts for another model: serve that one, with "
                'speculative_config={"method": "mtp", "model": HEAD, "num_speculative_tokens": 3}'
            )
        draft = speculative.draft_model_config  # `vllm_config.model_config` is the target's.
        self.config = draft.hf_config
        self._vllm_config = vllm_config
        self._source = draft.model, draft.revision
        head = read_config(*self._source)
        check_keys(vllm_config)
        check_pipeline(vllm_config)
        check_shape(head, vllm_config)
        self._head = with_target_positions(head, vllm_config)

        self._storage = Storage(vllm_config, head.draft_int8)
        self._pauses = _pauses(vllm_config)
        factors = state_factors(head, vllm_config)
        self._factors = None if factors is None else self._storage.put(factors)
        # The prefix names the layer's cache, so it comes after the target's last.
        index = vllm_config.model_config.get_total_num_hidden_layers()
        self.model = PagedHeadLayer(
            vllm_config=vllm_config,
            prefix=f"fused_mtp.layers.{index}",
            config=self._head,
            storage=self._storage,
        )
        self.lm_head: nn.Module = NotYetShared()
        self.logits_processor = LogitsProcessor(head.vocab_size)
        self._is_loaded = False
        self._draft_vocab: Tensor | None = None
        self.draft_rows: DraftRows | None = None
        self._steps: dict[int, Callable[..., Tensor]] = {}  # by their rows
        self._argmaxes: dict[int, Callable[..., Tensor]] = {}

    def load_weights(self, weights: object) -> set[str]:
        """Read the head with our loader. vLLM's `weights` would let a missing tensor pass."""
        if self._is_loaded:  # Graphs and programs hold the addresses of the first.
            raise ValueError("a fused-mtp head is read once, from its folder; restart to change it")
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
        if fault := sampling_fault(vllm.__version__, self._storage.like.is_cpu):
            log.warning(f"{fault}.")
        if spares_numba(self._vllm_config):
            log.warning(
                "The engine runs in your own process, where the CPU kernels would keep vLLM from "
                "starting another. fused-mtp's platform plugin mends that, but isn't active: "
                "docs/vllm.md has the causes. If you start only one engine, draft faster with "
                f'additional_config={{"{BACKEND_KEY}": "cpu"}}.'
            )
        tokens = torch.arange(head.vocab_size) if self._draft_vocab is None else self._draft_vocab
        if self._draft_vocab is not None or self._storage.is_int8:
            self.draft_rows = DraftRows(head, tokens, self._products, self._storage)
        if self._storage.backend == "cpu" and get_tp_group().world_size == 1:
            self._prepare_programs()
        obstacle = lookup_obstacle(self._vllm_config)
        log.info(
            f"fused-mtp head is active: {self._source[0]}, drafting from {len(tokens)} of "
            f"{head.vocab_size} tokens{' in int8' if self._storage.is_int8 else ''}, "
            f"{self._storage.backend} backend, "
            + (f"the head alone ({obstacle})" if obstacle else "with lookup")
            + (
                ", without the head's int8, which this back end lacks"
                if head.draft_int8 > self._storage.is_int8
                else ""
            )
        )

    def _prepare_programs(self) -> None:
        from mtp.vllm_plugin.cpu_step import MOST_ROWS, CpuArgmax, CpuStep  # Needs Numba.

        for rows in range(1, MOST_ROWS + 1):
            if isinstance(self.model.block, FusedBlock):
                self._steps[rows] = CpuStep(self.model, self.model.block, rows)
            if self.draft_rows is not None:
                self._argmaxes[rows] = CpuArgmax(self.draft_rows, rows)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Return the states that give this draft's logits and are the next draft's input.

        They are like the target's, as nothing tells the first step's input from a later one's.
        """
        inputs = input_ids, positions, self._own(hidden_states), inputs_embeds
        block = self.model.block
        if isinstance(block, FusedBlock) and self._is_paused(block):
            block.store(self.model.join(*inputs), positions)
            return hidden_states
        out: Tensor = self._steps.get(hidden_states.shape[0], self.model)(*inputs)
        return out if self._factors is None else out / self._factors

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return logits over the whole vocabulary: minus infinity outside the draft vocabulary."""
        hidden = self._own(hidden_states)
        if self.draft_rows is None:
            return self._head.scale_logits(self._products(hidden))
        some: Tensor = self.draft_rows(hidden)
        logits = some.new_full((len(some), self._head.vocab_size), -torch.inf)
        return logits.index_copy_(1, self.draft_rows.token_ids, some)

    def get_top_tokens(self, hidden_states: Tensor) -> Tensor:
        """Takes the place of `compute_logits` under `use_local_argmax_reduction`."""
        hidden = self._own(hidden_states)
        if argmax := self._argmaxes.get(hidden.shape[0]):
            return argmax(hidden)
        if self.draft_rows is not None:
            return self.draft_rows.best(hidden)[0]
        tokens: Tensor = self.logits_processor.get_top_tokens(self.lm_head, hidden)
        return tokens

    def best(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Map [n, H] to the [n] likeliest tokens, and their probabilities."""
        if self.draft_rows is not None:
            return self.draft_rows.best(self._own(hidden_states))
        probabilities, tokens = self.compute_logits(hidden_states).float().softmax(-1).max(-1)
        return tokens, probabilities

    def _own(self, states: Tensor) -> Tensor:
        return states if self._factors is None else states * self._factors

    def _is_paused(self, block: FusedBlock) -> bool:
        """Say whether vLLM wants no drafts for this batch, and calls only to keep the cache."""
        metadata = get_forward_context().attn_metadata if self._pauses else None
        if not metadata:
            return False
        return metadata[block.attention.layer_name].seq_lens.shape[0] in self._pauses

    def _products(self, hidden: Tensor) -> Tensor:
        products: Tensor = self.logits_processor(self.lm_head, hidden)
        return products


def _pauses(vllm_config: VllmConfig) -> frozenset[int]:
    """Return the batch sizes that get no drafts, on a CPU. A GPU's graphs can't tell them apart."""
    speculative = vllm_config.speculative_config
    schedule = speculative.num_speculative_tokens_per_batch_size
    if not schedule or vllm_config.device_config.device_type != "cpu":
        return frozenset()
    limits = vllm_config.scheduler_config.max_num_seqs, speculative.num_speculative_tokens
    drafts = build_dynamic_sd_schedule_lookup(schedule, *limits)
    return frozenset(size for size in range(1, len(drafts)) if not drafts[size])
