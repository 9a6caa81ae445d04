"""Ending a text at a stop string, of which no part may be sent."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_matched = False

    def feed(self, text: str, is_last: bool = False) -> str:
        """Return the text that is now known to come before any stop string."""
        if not self._stops or self.has_matched:
            return "" if self.has_matched else text
        text = self._held + text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_matched = True
            return text[: min(found)]
        starts = (start for start in range(len(text)) if self._may_stop(text[start:]))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
