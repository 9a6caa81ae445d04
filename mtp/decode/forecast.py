"""Forecasts of the tokens that `Text` will choose. A wrong one costs only time."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from mtp.decode.row import Row
from mtp.decode.text import Text

# These keep no state, so calling them early changes nothing.
_READ_THE_TEXT = (
    stock.MinLengthLogitsProcessor,
    stock.MinNewTokensLengthLogitsProcessor,
    stock.NoRepeatNGramLogitsProcessor,
    stock.RepetitionPenaltyLogitsProcessor,
    stock.SuppressTokensLogitsProcessor,
)
_READ_ONLY_SCORES = (
    stock.MinPLogitsWarper,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
)
_SHORTLIST = 128
# A head's logits are flatter than the base's, as they also hold its doubt about those.
_HEAD_SHARPENING = 1.5
_MEMORY = 0.97


def _for_row(processor: Any, number: int) -> Any:
    """A repetition penalty may hold the padding of each row of its batch."""
    padding: Any = getattr(processor, "prompt_ignore_length", None)
    if torch.is_tensor(padding):
        return stock.RepetitionPenaltyLogitsProcessor(processor.penalty, int(padding[number]))
    return processor


class _Noise:
    """The draws that sampling will make, read from a copy of the random generator.

    `torch.multinomial` returns the argmax of the probabilities over exponential noise.
    """

    def __init__(self, like: Tensor, vocabulary: int) -> None:
        self._shape, self._device = (len(like), vocabulary), like.device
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


class Forecaster:
    """Lets a row run on while the text waits for slower rows, and drafts share the text's luck."""

    def __init__(self, text: Text, rows: list[Row], vocabulary: int) -> None:
        self._text, self._rows = text, rows
        penalties = [p for p in text.processors if type(p) in _READ_THE_TEXT]
        self._penalties = [[_for_row(p, number) for p in penalties] for number in range(len(rows))]
        self._warpers = [p for p in text.processors if type(p) in _READ_ONLY_SCORES]
        self._noise = _Noise(text.ids, vocabulary)
        self.accuracy = 1.0

    def observe(self, tokens: list[int]) -> None:
        """Take the text's new tokens, before the rows do."""
        self._noise.advance()
        for row, token in zip(self._rows, tokens, strict=True):
            if row.pending and row.pending[0].is_forecast and row.filler is None:
                self.accuracy += (1 - _MEMORY) * ((row.pending[0].token == token) - self.accuracy)

    def settle_rows(self) -> None:
        """Give every pending entry a forecast, which discards the drafts that it contradicts."""
        while places := [
            (number, index)
            for number, row in enumerate(self._rows)
            if (index := sum(entry.is_forecast for entry in row.pending)) < len(row.pending)
        ]:
            for (number, index), token in zip(places, self._forecast(places), strict=True):
                row = self._rows[number]
                entry = row.pending[index]
                # A view would keep the logits of its whole pass alive.
                entry.logits, entry.is_forecast = entry.logits.clone(), True
                row.assume(index, token if row.filler is None else row.filler)

    def sample_drafts(
        self, logits: Tensor, token_ids: Tensor | None, depth: int
    ) -> tuple[Tensor, Tensor]:
        """Draw each row's draft from the head's logits, with the noise that will judge it."""
        places = [(number, len(row.pending) + depth) for number, row in enumerate(self._rows)]
        scores = logits * _HEAD_SHARPENING
        return self._draw(scores, token_ids, places)

    def _forecast(self, places: list[tuple[int, int]]) -> list[int]:
        ids, each = self._text.ids, []
        for number, index in places:
            row = self._rows[number]
            scores = row.pending[index].logits[None].to(ids.device, torch.float32)
            if self._penalties[number]:
                so_far = torch.cat([ids[number], ids.new_tensor(row.ahead[:index])])[None]
                for penalty in self._penalties[number]:
                    scores = penalty(so_far, scores)
            each.append(scores)
        scores = torch.cat(each)
        tokens = self._draw(scores, None, places)[0] if self._text.samples else scores.argmax(-1)
        return tokens.flatten().tolist()

    def _draw(
        self, scores: Tensor, token_ids: Tensor | None, places: list[tuple[int, int]]
    ) -> tuple[Tensor, Tensor]:
        """Return the winning tokens and how clearly each won, both [places, 1]."""
        # Top-p would sort the whole vocabulary.
        scores, tokens = scores.topk(min(_SHORTLIST, scores.shape[-1]))
        if token_ids is not None:
            tokens = token_ids.take(tokens)
        for warper in self._warpers:
            scores = warper(None, scores)
        noise = [
            self._noise.at(offset)[number].take(shortlist)
            for (number, offset), shortlist in zip(places, tokens, strict=True)
        ]
        margin, winner = (scores - torch.stack(noise).log()).softmax(-1).max(-1, keepdim=True)
        return tokens.gather(1, winner), margin
