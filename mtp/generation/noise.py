"""The draws of sampling, which can be read ahead from a copy of the random generator."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class _Draw(NamedTuple):
    noise: Tensor
    before: Tensor  # the generator's states
    after: Tensor


class Noise:
    """`torch.multinomial` returns the argmax of the probabilities over exponential noise."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._shape = device, torch.Size()
        self._coming: list[_Draw] = []

    def at(self, offset: int) -> Tensor:
        """Return the noise [batch, vocabulary] for the token `offset` after the next."""
        while len(self._coming) <= offset:
            before = self._coming[-1].after if self._coming else self._state()
            generator = torch.Generator(self._device)
            generator.set_state(before)
            noise = torch.empty(self._shape, dtype=torch.float32, device=self._device)
            noise.exponential_(generator=generator)
            self._coming.append(_Draw(noise, before, generator.get_state()))
        return self._coming[offset].noise

    def expect(self, rows: int, vocabulary: int) -> None:
        self._shape = torch.Size((rows, vocabulary))

    def draw(self, probabilities: Tensor) -> list[int]:
        """Do what `torch.multinomial(probabilities, 1)` does, to the generator too."""
        if self._coming and not torch.equal(self._coming[0].before, self._state()):
            self._coming.clear()  # Something else drew too.
        read = self._coming.pop(0) if self._coming else None
        # On a CPU, making the noise a second time would cost a tenth of a small base's pass.
        is_reusable = probabilities.is_cpu and probabilities.shape == self._shape
        if read and is_reusable and _is_foreseeable() and probabilities.sum().isfinite():
            # Setting the state would undo whatever another thread has drawn since the look at it.
            _skip(self._shape)
            if torch.equal(read.after, self._state()):
                tokens: list[int] = (probabilities / read.noise).numpy().argmax(-1).tolist()
                return tokens
        return torch.multinomial(probabilities, 1)[:, 0].tolist()

    def _state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(self._device).get_rng_state(self._device)
        return state


def _skip(shape: torch.Size, generator: torch.Generator | None = None) -> None:
    """Take the random bits that noise of this shape would, in a third of the time."""
    torch.empty(shape, dtype=torch.int64, device="cpu").random_(generator=generator)


@cache
def _is_foreseeable() -> bool:
    """Try whether this torch draws on a CPU as we assume."""
    plain, ahead, skipping = (torch.Generator().manual_seed(0) for _ in range(3))
    probabilities = torch.ones(3, 1001, dtype=torch.float32, device="cpu")
    drawn = torch.multinomial(probabilities, 1, generator=plain)[:, 0]
    noise = torch.empty_like(probabilities).exponential_(generator=ahead)
    _skip(probabilities.shape, skipping)
    is_in_step = all(torch.equal(plain.get_state(), g.get_state()) for g in (ahead, skipping))
    return is_in_step and torch.equal(drawn, (probabilities / noise).argmax(-1))
