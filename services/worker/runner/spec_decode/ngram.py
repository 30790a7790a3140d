"""Drafts by lookup: if the last few tokens have occurred before, guess what followed them then."""

from array import array
from itertools import cycle, islice

import numpy as np

from fourstroke.worker.config.speculative import SpeculativeConfig


def look_up(log: "array[int]", most: int, config: SpeculativeConfig) -> list[int]:
    """Follows the latest of the longest matches. A wrong draft costs a row, so a short match risks few."""
    tokens = np.frombuffer(log, np.int32)
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return []
    while length < config.longest_match and length < len(tokens):
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < config.longest_match:
        most = min(most, max(length - config.shortest_match + 1, 0))
    start = int(ends[-1]) + 1
    return list(islice(cycle(log[start : start + most]), most))  # a match near the end is a loop
