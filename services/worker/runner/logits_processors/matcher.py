"""One request's place in its grammar.

llguidance's lexer keeps every state that a mask has tried. Inside a counted repeat all of them are new, at
20 kB a token and more. So a matcher that has worked for a while is replaced by one that has only read the
output. That changes no mask.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from fourstroke.worker.config.speculative import MOST_DRAFTS
from fourstroke.worker.runner.logits_processors.masks import Mask, allows, set_bits

# A matcher is replaced after this much processor time, plus a multiple of what it cost to make.
LIFE_SECONDS, LIFE_PER_COST = 0.1, 4
CATCH_UP_SECONDS = 0.002  # of a step, or as long as its mask took
MOST_MASK_SECONDS = 2.0  # llguidance's limits count items, which take longer in wide rows


class CompiledGrammar(NamedTuple):
    state: LLMatcher  # before the first token
    seconds: float


class Matcher:
    def __init__(
        self,
        compiled: CompiledGrammar,
        afresh: Callable[[], LLMatcher],
        end: int,
        end_tokens: Sequence[int],
        fillers: Sequence[int],
    ) -> None:
        self._state = compiled.state.deep_copy()
        self._afresh = afresh
        self._end = end
        self._end_tokens = end_tokens
        self._fillers = fillers
        self._taken: list[int] = []
        self._seconds_left = LIFE_SECONDS + LIFE_PER_COST * compiled.seconds
        self._successor: _Successor | None = None
        self._too_slow = False
        self._rolls_back = True

    def advance(self, tokens: Sequence[int]) -> None:
        # What follows a complete text is an end token or a filler, and no part of the grammar.
        count = self._state.try_consume_tokens(list(tokens))
        # A spoilt lexer refuses tokens without a word, so any other refusal gets a second opinion.
        if count < len(tokens) and tokens[count] not in (*self._end_tokens, *self._fillers):
            self._renew()
            count = self._state.try_consume_tokens(list(tokens))
        raise_failure(self._state, "The grammar failed")
        if count < len(tokens) and not self._state.is_accepting():
            raise ValueError(f"The grammar does not allow token {tokens[count]}.")
        self._taken += tokens[:count]

    def fill(self, masks: Mask, drafts: Sequence[int], owed_tokens: int) -> int:
        """Fill the next token's mask, and one for after each draft. Returns how many drafts got theirs.

        Safe beside other matchers' calls. Trouble after a draft is left for the step in which it stands.
        """
        self._fill_next(masks[0])
        self._settle(masks[0], may_end=owed_tokens <= 0)
        taken = masked = 0
        for draft in drafts if self._rolls_back else ():
            if not allows(masks[taken], draft) or not self._state.try_consume_tokens([draft]):
                break
            taken += 1
            try:
                self._note_cost(_fill(self._state, masks[taken]))
                self._settle(masks[taken], may_end=owed_tokens <= taken)
            except ValueError:
                masks[taken].fill(0xFF)
                break
            masked = taken
        if self._state.is_error():
            self._renew()
        elif taken and not self._state.rollback(taken):  # as with a lexeme that has a `stop`
            self._rolls_back = False
            self._renew()
        return masked

    def _fill_next(self, mask: Mask) -> None:
        seconds = _fill(self._state, mask)
        if "lexer error" in self._state.get_error():
            self._renew()
            seconds = _fill(self._state, mask)
        self._note_cost(seconds)
        if self._seconds_left <= 0 and not self._state.is_stopped():
            self._successor = successor = self._successor or _Successor(self._afresh)
            if successor.catches_up(self._taken, max(seconds, CATCH_UP_SECONDS)):
                cost = successor.seconds + _fill(successor.state, mask)
                self._state, self._successor = successor.state, None
                self._seconds_left = LIFE_SECONDS + LIFE_PER_COST * cost

    def _note_cost(self, seconds: float) -> None:
        self._too_slow = seconds > MOST_MASK_SECONDS
        self._seconds_left -= seconds

    def _settle(self, mask: Mask, may_end: bool) -> None:
        """Put the request's end tokens in the place of llguidance's."""
        raise_failure(self._state, "The grammar failed")
        if self._too_slow:
            raise ValueError(
                f"The grammar failed: one token took it more than {MOST_MASK_SECONDS:g} seconds."
            )
        complete = allows(mask, self._end)
        set_bits(mask, [self._end], False)
        if complete or not may_end:
            set_bits(mask, self._end_tokens, may_end)
        if mask.any():
            return
        if not complete:
            raise ValueError("No token can continue the grammar.")
        # A finished text outranks min_tokens. Under ignore_eos, special tokens fill the rest of the output.
        if not (endings := self._end_tokens or self._fillers):
            raise ValueError("The grammar is complete, but the request has no end token.")
        set_bits(mask, endings, True)

    def _renew(self) -> None:
        """A resumed output can use up the lexer's fuel, and so can another choice that shares it."""
        self._state = self._afresh()
        self._state.consume_tokens(self._taken)


class _Successor:
    """Reads the output a little in each step, so that no step waits for all of it."""

    def __init__(self, afresh: Callable[[], LLMatcher]) -> None:
        began = time.thread_time()
        self.state = afresh()
        self.seconds = time.thread_time() - began
        self._read = 0

    def catches_up(self, tokens: list[int], seconds: float) -> bool:
        began, spent = time.thread_time(), 0.0
        least = self._read + MOST_DRAFTS + 2  # more than a step adds
        while self._read < len(tokens) and (spent < seconds or self._read < least):
            some = tokens[self._read : self._read + 4]
            self.state.consume_tokens(some)
            self._read, spent = self._read + len(some), time.thread_time() - began
        self.seconds += spent
        return self._read == len(tokens)


def _fill(state: LLMatcher, mask: Mask) -> float:
    """Returns the seconds that it took."""
    began = time.thread_time()
    state.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
    return time.thread_time() - began


def raise_failure(state: LLMatcher, lead: str) -> None:
    if state.is_error():
        raise ValueError(f"{lead}: {state.get_error().partition('<non-verbose/>')[0].strip()}")
