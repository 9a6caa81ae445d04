"""Drafting from a copy of the target's output matrix: some of its rows, or all in int8."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from mtp.head.config import HeadConfig
from mtp.vllm_plugin.storage import Storage
from mtp_kernels.settings import Norm, Ranking

_COLUMNS_AT_ONCE = 256
_SAMPLE_ROWS = 2048


class DraftRows(nn.Module):
    """The rows are spread evenly over the tensor-parallel ranks."""

    def __init__(
        self,
        config: HeadConfig,
        token_ids: Tensor,
        products: Callable[[Tensor], Tensor],
        storage: Storage,
    ) -> None:
        """`products` multiplies [n, H] by the whole output matrix.

        The rows are read as products with the identity, which works however vLLM has split,
        packed or quantised that matrix.
        """
        super().__init__()
        group, like = get_tp_group(), storage.like
        self.config, self.ranks = config, group.world_size
        self.token_ids = storage.hold(token_ids.to(like.device, torch.long))
        padded = F.pad(self.token_ids, (0, -len(token_ids) % self.ranks))
        own = padded.chunk(self.ranks)[group.rank_in_group]
        rows = like.new_empty(len(own), config.hidden_size)
        identity = like.new_ones(config.hidden_size).diag()
        for start in range(0, config.hidden_size, _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            columns = products(identity[part])
            # What all rows have in common shifts every logit alike, and would use up int8's range.
            if storage.is_int8 and config.logit_cap is None:
                sample = columns[:, self.token_ids[:_SAMPLE_ROWS]]
                columns = columns - sample.float().mean(1, keepdim=True)
            rows[:, part] = columns[:, own].T
        self.rows, self.ops = storage.weight(rows), storage.ops

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [n, H] to the logits of `token_ids`, give or take a constant for each of the n."""
        _, products = self.ops.linear(hidden, Norm(), self.rows)
        gathered: Tensor = get_tp_group().all_gather(products, dim=-1)
        return self.config.scale_logits(gathered[:, : len(self.token_ids)])

    def best(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Map [n, H] to the [n] likeliest tokens, and their probabilities."""
        if self.ranks > 1:
            probabilities, rows = self(hidden).float().softmax(-1).max(-1)
            return self.token_ids[rows], probabilities
        ranking = Ranking(1, self.config.logit_scale, self.config.logit_cap, 1.0, self.token_ids)
        _, tokens, probabilities = self.ops.topk(hidden, Norm(), self.rows, ranking, None)
        return tokens[..., 0], probabilities[..., 0]
