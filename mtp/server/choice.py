"""One of a request's answers, as its tokens become text, reasoning and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from mtp.data.detokenizer import Detokenizer
from mtp.engine.sampler import Logprobs
from mtp.server.dialects import Content, Delta, Reader, ToolCall
from mtp.server.sampling import Settings
from mtp.server.stop_strings import StopStrings


@dataclass
class Update:
    """What a choice has gained: in one step, or in several."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    finish_reason: str | None = None
    token_ids: list[int] = field(default_factory=list)

    def text(self, kind: type) -> str:
        return "".join(d.text for d in self.deltas if type(d) is kind and hasattr(d, "text"))


def merged(updates: Iterable[Update]) -> list[Update]:
    """Return one update for each choice that has any, in the choices' order."""
    sums: dict[int, Update] = {}
    for update in updates:
        total = sums.setdefault(update.index, Update(update.index))
        total.deltas += update.deltas
        total.logprobs += update.logprobs
        total.token_ids += update.token_ids
        total.finish_reason = update.finish_reason
    return [sums[index] for index in sorted(sums)]


class Choice:
    def __init__(
        self,
        index: int,
        tokenizer: PreTrainedTokenizerBase,
        settings: Settings,
        reader: Reader | None = None,
    ) -> None:
        """Without a `reader`, all is content."""
        self._index, self._params, self._reader = index, settings.params, reader
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=reader is None)
        self._stops = StopStrings(settings.stop_strings)
        self._silent_ends, self._has_called = settings.silent_ends, False
        self.count = 0  # of tokens, up to the one that ended it
        self._sent = 0
        self.is_finished = False

    def advance(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs] = (), is_last: bool = False
    ) -> Update | None:
        """Read on in the answer's tokens so far, and return what there is to send."""
        if self.is_finished:
            return None
        update, text, has_stopped = Update(self._index), "", False
        for token in tokens[self.count : self._params.max_tokens]:
            self.count += 1
            if has_stopped := token in self._silent_ends:
                break
            if logprobs:
                update.logprobs.append((token, logprobs[self.count - 1]))
            text += self._stops.feed(self._detokenizer.add(token))
            if has_stopped := self._stops.has_matched or token in self._params.stop_token_ids:
                break
        self.is_finished = has_stopped or is_last or self.count == self._params.max_tokens
        if self.is_finished:
            text += self._stops.feed(self._detokenizer.finish(), is_last=True)
        update.deltas = self._read(text)
        if has_stopped:
            update.finish_reason = "tool_calls" if self._has_called else "stop"
        elif self.is_finished:
            update.finish_reason = "length"
        if not (update.deltas or update.logprobs or self.is_finished):
            return None
        update.token_ids, self._sent = list(tokens[self._sent : self.count]), self.count
        return update

    def _read(self, text: str) -> list[Delta]:
        if self._reader is None:
            return [Content(text)] if text else []
        deltas = self._reader.feed(text) if text else []
        if self.is_finished:
            deltas = deltas + self._reader.finish()
        self._has_called |= any(isinstance(delta, ToolCall) for delta in deltas)
        return deltas
