"""Finds an output that has fallen into a loop, as vLLM's `repetition_detection` defines one."""

import numpy as np

from fourstroke.v1.detok_pb2 import RepetitionDetection


class RepetitionFinder:
    """A token costs one comparison for each size of pattern, however often the pattern must occur."""

    def __init__(self, rule: RepetitionDetection) -> None:
        sizes = np.arange(rule.min_pattern_size, rule.max_pattern_size + 1)
        self._needed = sizes * (rule.min_count - 1)
        self._runs = np.zeros_like(sizes)  # of tokens that each equal the one a pattern's size before
        self._recent = np.full(rule.max_pattern_size, -1)  # the latest first

    def feed(self, token: int) -> bool:
        """True if the output now ends in a loop."""
        self._runs += 1
        self._runs *= self._recent[-len(self._runs) :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._needed).any())
