"""A draft step of a few rows as ready CPU programs, as a GPU would have graphs.

Each step follows a pass of the target, which leaves the processor's caches cold. Describing the
operations anew then takes longer than running them.
"""

from functools import partial

import torch
from torch import Tensor

from mtp.vllm_plugin.block import FusedBlock
from mtp.vllm_plugin.layer import PagedHeadLayer
from mtp.vllm_plugin.matrix import Matrix
from mtp.vllm_plugin.vocabulary import DraftRows
from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.operands import Tokens
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.swiglu import swiglu_step

MOST_ROWS = 16


class CpuStep:
    """`PagedHeadLayer.forward` on one rank, in a program before attention and one after it."""

    def __init__(self, layer: PagedHeadLayer, block: FusedBlock, rows: int) -> None:
        config, tokens = layer.config, Tokens(rows)
        eps, empty = config.rms_norm_eps, partial(torch.empty, rows, dtype=torch.float32)
        self._embeds, self._hidden, x, self._out = (empty(config.hidden_size) for _ in range(4))
        self._qkv, self._seen = empty(len(block.qkv.weight)), empty(config.attention_size)
        units = empty(config.intermediate_size)
        self._embed, self._attend = layer.embed_at, block.attend

        parts = list(zip((self._embeds, self._hidden), layer.gains, strict=True))
        before = [
            linear_step(tokens, parts, eps, _operand(layer.projection), x),
            linear_step(tokens, [(x, block.attention_gain)], eps, _operand(block.qkv), self._qkv),
        ]
        weight, scale, _ = _operand(block.gate_up)
        scales = (None, None) if scale is None else scale.chunk(2)
        gate, up = zip(weight.chunk(2), scales, (None, None), strict=True)
        one_row = weight.new_zeros(1, config.hidden_size, dtype=torch.float32), None, None
        after = [
            linear_step(
                tokens, [(self._seen, None)], eps, _operand(block.attention_out), x, residual=x
            ),
            swiglu_step(tokens, x, block.mlp_gain, eps, gate, up, units),
            linear_step(tokens, [(units, None)], eps, _operand(block.down), x, residual=x),
            # A norm comes only with a product, so this one has a single row.
            linear_step(tokens, [(x, layer.final_gain)], eps, one_row, empty(1), normed=self._out),
        ]
        self._before, self._after = Program(before), Program(after)

    def __call__(
        self, token_ids: Tensor, positions: Tensor, hidden: Tensor, embeds: Tensor | None
    ) -> Tensor:
        self._embeds.copy_(self._embed(token_ids, positions, embeds))
        self._hidden.copy_(hidden)
        self._before.run()
        self._seen.copy_(self._attend(self._qkv.to(hidden.dtype), positions))
        self._after.run()
        return self._out.to(hidden.dtype, copy=True)


class CpuArgmax:
    """`DraftRows.best` on one rank, without the probabilities."""

    def __init__(self, output: DraftRows, rows: int) -> None:
        self._hidden = torch.empty(rows, output.config.hidden_size, dtype=torch.float32)
        products = torch.empty(rows, len(output.token_ids), dtype=torch.float32)
        step = linear_step(Tokens(rows), [(self._hidden, None)], 0, _operand(output.rows), products)
        self._program, self._products = Program([step]), products.numpy()
        self._token_ids = output.token_ids.numpy()

    def __call__(self, hidden: Tensor) -> Tensor:
        self._hidden.copy_(hidden)
        self._program.run()
        return torch.from_numpy(self._token_ids[self._products.argmax(1)])


def _operand(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return matrix.weight, matrix.scale, matrix.bias
