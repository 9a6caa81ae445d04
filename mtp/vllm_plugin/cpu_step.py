"""A draft step of a few rows as ready CPU programs, as a GPU would have graphs.

Each step follows a pass of the target, which leaves the processor's caches cold. Describing the
operations anew then takes longer than running them.
"""

import torch
from torch import Tensor

from mtp.block.forward import decoder_block
from mtp.vllm_plugin.block import FusedBlock, PagedAttention
from mtp.vllm_plugin.layer import PagedHeadLayer
from mtp.vllm_plugin.vocabulary import DraftRows
from mtp_kernels.cpu_ops.recorder import Recorder
from mtp_kernels.settings import Norm

MOST_ROWS = 16


class CpuStep:
    """`PagedHeadLayer.forward` on one rank, in a program before attention and one after it."""

    def __init__(self, layer: PagedHeadLayer, block: FusedBlock, rows: int) -> None:
        self._embeds, self._hidden = torch.empty(2, rows, layer.config.hidden_size).float()
        self._embed, self._ops, dtype = layer.embed_at, Recorder(rows), layer.storage.like.dtype
        attention = PagedAttention(lambda qkv: block.attend(qkv.to(dtype), self._positions))
        x = self._ops.concat(self._embeds, self._hidden, layer.norms, layer.projection, False)
        x = decoder_block(self._ops, block.weights, attention, x)
        self._out = self._ops.norm(x, layer.final_norm)

    def __call__(
        self, token_ids: Tensor, positions: Tensor, hidden: Tensor, embeds: Tensor | None
    ) -> Tensor:
        self._embeds.copy_(self._embed(token_ids, positions, embeds))
        self._hidden.copy_(hidden)
        self._positions: Tensor = positions
        self._ops.run()
        return self._out.to(hidden.dtype, copy=True)


class CpuArgmax:
    """`DraftRows.best` on one rank, without the probabilities."""

    def __init__(self, output: DraftRows, rows: int) -> None:
        self._hidden = torch.empty(rows, output.config.hidden_size, dtype=torch.float32)
        self._ops, self._token_ids = Recorder(rows), output.token_ids.numpy()
        self._products = self._ops.linear(self._hidden, Norm(), output.rows)[1].numpy()

    def __call__(self, hidden: Tensor) -> Tensor:
        self._hidden.copy_(hidden)
        self._ops.run()
        return torch.from_numpy(self._token_ids[self._products.argmax(1)])
