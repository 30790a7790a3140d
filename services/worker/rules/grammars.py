"""Compiles llguidance grammars, and finds the tokens that each allows next."""

import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.spellings import read_spellings

CACHED_GRAMMARS = 256
_MASK_THREADS = 8

Mask = NDArray[np.uint8]  # token t is allowed if bit t % 8 of byte t // 8 is set


class _Tokens:
    """The vocabulary, as llguidance's TokenizerWrapper reads it.

    llguidance's own loader keeps a whole tokenizer in memory, and takes GLM's tags for special tokens, which
    no text in a grammar matches. Here they are text, as they are to detok.
    """

    bos_token_id = None

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        spellings, _first, special = read_spellings(checkpoint)
        # Each request has its own end tokens. This id, past the model's, stands for all of them.
        self.eos_token_id = vocab_size
        self.tokens = [*spellings[:vocab_size], *[b""] * (vocab_size - len(spellings)), b"<end>"]
        self.special_token_ids = [*sorted(token for token in special if token < vocab_size), vocab_size]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))
        self.tokens.clear()

    def __call__(self, text: str) -> list[int]:
        """Only for grammars without `no_forcing`, where text that must come next is given one spelling."""
        return self.tokenizer.greedy_tokenize(text)


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Indexing a large vocabulary holds the GIL for a second, so it cannot wait for the first grammar.
        self._tokens = _Tokens(checkpoint, vocab_size)
        self._executor = LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: str, end_tokens: Sequence[int]) -> "Matcher":
        fillers = self._tokens.special_token_ids[:-1]
        return Matcher(self.compile(grammar).deep_copy(), self._vocab_size, end_tokens, fillers)

    def fill_masks(self, matchers: Sequence["Matcher"]) -> Mask:
        """One row for each matcher, to be completed by its `settle`."""
        masks = allocate_token_bitmask(len(matchers), self._vocab_size + 1)
        rows = [(matcher.state, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, rows, masks)
        return masks.view(np.uint8)

    def _compile(self, grammar: str) -> LLMatcher:
        """Safe on any thread. llguidance works without the GIL, so steps go on meanwhile."""
        limits = LLParserLimits(verbose_errors=False)
        state = LLMatcher(self._tokens.tokenizer, grammar, log_level=0, limits=limits)
        state.compute_bitmask()  # some limits show only here
        _raise_failure(state, "The grammar cannot be used")
        return state


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, state: LLMatcher, end: int, end_tokens: Sequence[int], fillers: Sequence[int]) -> None:
        self.state = state
        self._end = end
        self._end_tokens = end_tokens
        self._fillers = fillers

    def advance(self, tokens: Sequence[int]) -> None:
        # What follows a complete text is an end token or a filler, and no part of the grammar.
        taken = self.state.try_consume_tokens(list(tokens))
        _raise_failure(self.state, "The grammar failed")
        if taken < len(tokens) and not self.state.is_accepting():
            raise ValueError(f"The grammar does not allow token {tokens[taken]}.")

    def settle(self, mask: Mask, may_end: bool) -> None:
        """Put the request's end tokens in the place of llguidance's."""
        _raise_failure(self.state, "The grammar failed")
        complete = bool(mask[self._end // 8] >> self._end % 8 & 1)
        _set_bits(mask, [self._end], False)
        if complete or not may_end:
            _set_bits(mask, self._end_tokens, may_end)
        if mask.any():
            return
        if not complete:
            raise ValueError("No token can continue the grammar.")
        # A finished text outranks min_tokens. Under ignore_eos, special tokens fill the rest of the output.
        if not (endings := self._end_tokens or self._fillers):
            raise ValueError("The grammar is complete, but the request has no end token.")
        _set_bits(mask, endings, True)


def _set_bits(mask: Mask, tokens: Sequence[int], allowed: bool) -> None:
    for token in tokens:
        bit = 1 << token % 8
        mask[token // 8] = mask[token // 8] | bit if allowed else mask[token // 8] & (0xFF ^ bit)


def _raise_failure(state: LLMatcher, lead: str) -> None:
    if state.is_error():
        raise ValueError(f"{lead}: {state.get_error().partition('<state>')[0].strip()}")
