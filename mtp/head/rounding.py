"""The smaller copies of a head's matrices that drafting reads."""

from typing import NamedTuple

from torch import Tensor

from mtp_kernels import quantize_rows
from mtp_kernels.compact import stored
from mtp_kernels.formats import FORMATS, PANEL, Format
from mtp_kernels.quantize import quantize_blocks
from mtp_kernels.weight import Weight


def draft_format(bits: int) -> Format:
    """Return the format for a head whose base has weights of so many bits."""
    # In Q4_0, the shipped head has as many drafts accepted by its base's Q4_K_M file as in int8.
    return FORMATS["Q4_0" if bits < 6 else "Q8_0"]


class Rounding(NamedTuple):
    format: Format | None  # on a quantised base; a matrix that doesn't fit it takes int8
    is_int8: bool

    @property
    def copies(self) -> bool:
        return self.is_int8 or self.format is not None

    def weight(self, matrix: Tensor, bias: Tensor | None = None, run: int = PANEL) -> Weight:
        """Its rows will be taken in runs of that many, as each expert's are."""
        if not self.copies:
            # Detached, it keeps a graph's memory alive even if the parameter is given another.
            return Weight(matrix.detach(), None, bias)
        if self.format is None or matrix.shape[1] % self.format.block or run % PANEL:
            return Weight(*quantize_rows(stored(matrix)), bias)
        return Weight(quantize_blocks(stored(matrix), self.format).to(matrix.dtype), None, bias)
