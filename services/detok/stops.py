"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache


class StopFinder:
    def __init__(self, stops: Iterable[str], include_stop: bool) -> None:
        self._stops = _in_order(tuple(stops))
        self._include_stop = include_stop
        self._held = ""  # the longest end of the text that a stop string starts with

    def feed(self, text: str, armed: bool) -> tuple[str, str]:
        """The text that is safe to send, and the stop string that ended it, if one did and `armed` is set."""
        if not self._stops:
            return text, ""
        seen, text = len(self._held), self._held + text
        for end in range(seen + 1, len(text) + 1) if armed else ():
            if text.endswith(self._stops, 0, end):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._held = ""
                return text[: end if self._include_stop else end - len(stop)], stop
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], ""

    def release(self) -> str:
        """The held text, now that nothing will continue it."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


@lru_cache(4)  # so that a request's choices share one copy
def _in_order(stops: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({stop for stop in stops if stop}))
