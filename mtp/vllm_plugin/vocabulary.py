"""Drafting from some rows of the target's output matrix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from mtp_kernels import norm_argmax
from mtp_kernels.backend import Backend

_COLUMNS_AT_ONCE = 256


class DraftRows(nn.Module):
    """A copy of the draft vocabulary's rows, spread evenly over the tensor-parallel ranks."""

    token_ids: Tensor
    rows: Tensor

    def __init__(self, token_ids: Tensor, products: Callable[[Tensor], Tensor], like: Tensor):
        """`products` multiplies [n, H] by the whole output matrix. `like` is any [H] of the head's.

        The rows are read as products with the identity, which works however vLLM has split,
        packed or quantised that matrix.
        """
        super().__init__()
        group = get_tp_group()
        token_ids = token_ids.to(like.device, torch.long)
        padded = F.pad(token_ids, (0, -len(token_ids) % group.world_size))
        own = padded.chunk(group.world_size)[group.rank_in_group]
        identity = torch.ones_like(like).diag()
        columns = torch.cat([products(part)[:, own] for part in identity.split(_COLUMNS_AT_ONCE)])
        self.register_buffer("token_ids", token_ids, persistent=False)
        self.register_buffer("rows", columns.T.to(like.dtype).contiguous(), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [n, H] to its products with every row, in the order of `token_ids`."""
        gathered: Tensor = get_tp_group().all_gather(F.linear(hidden, self.rows), dim=-1)
        return gathered[:, : len(self.token_ids)]

    def best(self, hidden: Tensor, backend: Backend) -> Tensor:
        """Map [n, H] to the [n] tokens with the largest products."""
        if get_tp_group().world_size > 1:
            return self.token_ids[self(hidden).argmax(-1)]
        _, tokens, _ = norm_argmax(
            hidden, None, self.rows, eps=0.0, token_ids=self.token_ids, backend=backend
        )
        return tokens
