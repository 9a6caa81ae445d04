"""`x @ weight.T` for few rows on a CPU, in whichever equivalent form this processor runs fastest.

BLAS libraries treat the forms very differently. On an AMD EPYC, MKL runs `F.linear` on one thread
for one row, and takes 2.5 times as long for four rows as it does for `weight @ x.T`. No form
copies or repacks the weight.
"""

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Form = Callable[[Tensor, Tensor], Tensor]

_SAMPLES = 3
_LARGE_WEIGHT = 1 << 24
_MAX_TUNED_ROWS = 256
_MAX_EXACT_ROWS = 16


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(weight, x.T).T.contiguous()


def one_slab_per_thread(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    slabs = math.gcd(outputs, torch.get_num_threads())
    out = torch.bmm(x.expand(slabs, -1, -1), weight.view(slabs, -1, inputs).mT)
    return out.transpose(0, 1).reshape(-1, outputs)


def _cache_sized_slabs(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    slabs = outputs // math.gcd(outputs, 32)
    out = torch.bmm(weight.view(slabs, -1, inputs), x.T.expand(slabs, -1, -1))
    return out.view(outputs, -1).T.contiguous()


FORMS: tuple[Form, ...] = (F.linear, _weight_first, one_slab_per_thread, _cache_sized_slabs)


class LinearTuner:
    """Multiplies, and learns the fastest form for each shape from its first real calls.

    Timing real calls costs no extra work and sees the caches as cold as they really are.
    Threads may share a tuner: a lost sample only delays a choice.
    """

    def __init__(self) -> None:
        self._best: dict[tuple[int, ...], Form] = {}
        self._seconds: dict[tuple[int, ...], list[list[float]]] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear(x, weight, bias)` for a contiguous `weight`, up to rounding."""
        flat = x.reshape(-1, x.shape[-1])
        rows = flat.shape[0]
        if rows > _MAX_EXACT_ROWS:  # Every prompt's length would else be tuned anew.
            rows = 1 << (rows - 1).bit_length()
        key = (rows, *weight.shape)
        if form := self._best.get(key):
            out = form(flat, weight)
        elif 0 < rows <= _MAX_TUNED_ROWS:
            out = self._sample(key, flat, weight)
        else:
            return F.linear(x, weight, bias)
        if bias is not None:
            out += bias
        return out.view(*x.shape[:-1], -1)

    def _sample(self, key: tuple[int, ...], x: Tensor, weight: Tensor) -> Tensor:
        seconds = self._seconds.setdefault(key, [[] for _ in FORMS])
        index = min(range(len(FORMS)), key=lambda i: len(seconds[i]))
        start = time.perf_counter()
        out = FORMS[index](x, weight)
        seconds[index].append((time.perf_counter() - start) / len(x))
        # A long product is timed well at once, and the output layer has only one call per pass.
        enough = 1 if weight.numel() >= _LARGE_WEIGHT else _SAMPLES
        if all(len(samples) >= enough for samples in seconds):
            medians = [statistics.median(samples) for samples in seconds]
            self._best[key] = FORMS[medians.index(min(medians))]
        return out
