"""The draws that sampling will make, read from a copy of the random generator."""

import torch
from torch import Tensor


class Noise:
    """`torch.multinomial` returns the argmax of the probabilities over exponential noise."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        self._shape, self._device = (rows, vocabulary), device
        self._coming: list[tuple[Tensor, Tensor]] = []  # noise, and the generator's state after it

    def at(self, offset: int) -> Tensor:
        """Return the noise [batch, vocabulary] for the token `offset` after the next."""
        while len(self._coming) <= offset:
            generator = torch.Generator(self._device)
            generator.set_state(self._coming[-1][1] if self._coming else self._real_state())
            noise = torch.empty(self._shape, dtype=torch.float32, device=self._device)
            self._coming.append((noise.exponential_(generator=generator), generator.get_state()))
        return self._coming[offset][0]

    def advance(self) -> None:
        if self._coming and not torch.equal(self._coming.pop(0)[1], self._real_state()):
            self._coming.clear()  # Something else drew too.

    def _real_state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(self._device).get_rng_state(self._device)
        return state
