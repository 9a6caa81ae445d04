"""The draws of sampling, which can be read ahead from a copy of the random generator."""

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
        self._is_exact: bool | None = None  # whether this torch does draw in that way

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
        if read is None or not is_reusable or not probabilities.sum().isfinite():
            return torch.multinomial(probabilities, 1)[:, 0].tolist()
        tokens: list[int] = (probabilities / read.noise).numpy().argmax(-1).tolist()
        # Another thread may have drawn since. Comparing bytes doesn't let go of the interpreter.
        if self._is_exact and read.before.numpy().tobytes() == self._state().numpy().tobytes():
            torch.set_rng_state(read.after)
            return tokens
        drawn = torch.multinomial(probabilities, 1)[:, 0].tolist()
        if self._is_exact is None:
            self._is_exact = drawn == tokens and torch.equal(read.after, self._state())
        return drawn

    def _state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(self._device).get_rng_state(self._device)
        return state
