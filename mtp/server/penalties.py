"""OpenAI's logits processors, which transformers lacks. They keep no state, so drafts are safe."""

from collections.abc import Mapping

import torch
from torch import Tensor


class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = torch.tensor(list(biases))
        self._biases = torch.tensor(list(biases.values()))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        biases = self._biases.to(scores).expand(len(scores), -1)
        return scores.index_add(1, self._tokens.to(scores.device), biases)


class Penalties:
    """Lowers a token for each time that the answer has it, and once for its presence there."""

    def __init__(self, frequency: float, presence: float, prompt_length: int) -> None:
        self._frequency, self._presence, self._start = frequency, presence, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self._start :].to(scores.device)
        present = scores.scatter(1, answer, scores.gather(1, answer) - self._presence)
        return present.scatter_add_(1, answer, scores.new_full(answer.shape, -self._frequency))
