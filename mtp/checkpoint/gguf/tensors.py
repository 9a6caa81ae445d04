"""Reading one tensor, a few rows at a time."""

import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtp.checkpoint.gguf.blocks import Bytes, repack
from mtp.checkpoint.gguf.header import StoredTensor, damaged
from mtp.errors import CheckpointError
from mtp_kernels.compact import HalfTensor
from mtp_kernels.formats import FORMATS, LINE, PANEL
from mtp_kernels.packing import Codes
from mtp_kernels.quantize import round_to_codes
from mtp_kernels.quantized import QuantizedTensor, pieces

Order = NDArray[np.int64]  # for each row of a parameter, the one in the file

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SUBSTITUTE = FORMATS["Q8_0"]  # for the types that have no kernel
_PIECE_WEIGHTS = 1 << 19  # The arrays that repacking them takes stay in the processor's cache.
_MOST_THREADS = 4  # They take turns at Python's lock between NumPy's operations.


def is_float(stored: StoredTensor) -> bool:
    return stored.type in _FLOATS


def read_matrix(
    stored: StoredTensor, dtype: torch.dtype, device: torch.device, order: Order | None = None
) -> Tensor:
    if stored.type in FORMATS:
        return _repacked(stored, order, dtype).to(device)
    if stored.type not in _FLOATS:

        def read(rows: slice) -> Codes:
            floats = _decode(stored, _read_rows(stored, rows, order))
            return round_to_codes(finite(stored, floats), _SUBSTITUTE)

        return QuantizedTensor.from_codes(read, _SUBSTITUTE, stored.shape, dtype, device)
    own = _FLOATS[stored.type]
    stays_half = (own.itemsize, dtype, device.type) == (2, torch.float32, "cpu")
    matrix = torch.empty(stored.shape, dtype=own if stays_half else dtype, device=device)
    for rows in pieces(*stored.shape):
        matrix[rows] = _decode(stored, _read_rows(stored, rows, order))
    return HalfTensor(matrix) if stays_half else matrix


def read_floats(stored: StoredTensor) -> Tensor:
    rows = stored.read(0, prod(stored.shape[:-1]))
    return finite(stored, _decode(stored, rows)).float().view(stored.shape)


def check_types(tensors: Collection[StoredTensor]) -> None:
    """Refuse the types that nothing decodes, and warn of those that will grow."""
    others = [tensor for tensor in tensors if tensor.type not in FORMATS.keys() | _FLOATS.keys()]
    if not others:
        return
    examples = {tensor.type: tensor for tensor in others}
    for example in examples.values():
        _decode(example, example.read())
    blocks = sum(prod(tensor.shape) for tensor in others) // _SUBSTITUTE.block
    before = sum(tensor.nbytes for tensor in tensors)
    after = before - sum(t.nbytes for t in others) + blocks * _SUBSTITUTE.block_bytes // PANEL
    warnings.warn(
        f"{others[0].path}: no kernel takes {', '.join(sorted(examples))}, so {len(others)} of its "
        f"tensors load as {_SUBSTITUTE}, and the weights take {after / 1e6:,.1f} MB instead of "
        f"{before / 1e6:,.1f} MB; a file such as Q4_K_M keeps its size",
        stacklevel=1,
    )


def _read_rows(stored: StoredTensor, rows: slice, order: Order | None) -> Bytes:
    if order is None:
        return stored.read(rows.start, rows.stop)
    wanted = order[rows]
    return stored.read(start := int(wanted.min()), int(wanted.max()) + 1)[wanted - start]


def _repacked(stored: StoredTensor, order: Order | None, dtype: torch.dtype) -> Tensor:
    format, (outputs, inputs) = FORMATS[stored.type], stored.shape
    size = -(-outputs // PANEL), inputs // format.block, format.block_bytes
    # NumPy, unlike torch, asks Linux for huge pages, and so has far fewer faults to wait for.
    memory = np.empty(prod(size) + LINE, np.uint8)
    out = memory[-memory.ctypes.data % LINE :][: prod(size)].reshape(size)
    step = max(_PIECE_WEIGHTS // (PANEL * inputs), 1)

    def fill(first: int) -> None:
        rows = slice(first * PANEL, min((first + step) * PANEL, outputs))
        if not repack(_read_rows(stored, rows, order), stored.type, out[first : first + step]):
            raise _not_finite(stored)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        list(pool.map(fill, range(0, len(out), step)))
    return QuantizedTensor(torch.from_numpy(out), format, outputs, dtype)


def _decode(stored: StoredTensor, rows: Bytes) -> Tensor:
    if stored.type in _FLOATS:
        return torch.from_numpy(rows).view(_FLOATS[stored.type])
    from gguf import GGMLQuantizationType, dequantize

    try:
        return torch.from_numpy(dequantize(rows, GGMLQuantizationType[stored.type]))
    except NotImplementedError as error:
        raise CheckpointError(
            f"{stored.path}: {stored.name} is {stored.type}, which the gguf package can't decode; "
            "upgrade that package, or use another kind of file, such as Q4_K_M"
        ) from error


def finite(stored: StoredTensor, floats: Tensor) -> Tensor:
    if not floats.abs().max().isfinite():
        raise _not_finite(stored)
    return floats


def _not_finite(stored: StoredTensor) -> CheckpointError:
    return damaged(stored.path, f"{stored.name} holds infinite or NaN values")
