"""Compiles llguidance grammars, once for each API call.

Copies of an LLMatcher share one lexer, with all that it has built and any error. So no copy crosses calls.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.spellings import read_spellings
from fourstroke.v1.request_pb2 import Request
from fourstroke.worker.runner.logits_processors.masks import Mask
from fourstroke.worker.runner.logits_processors.matcher import CompiledGrammar, Matcher, raise_failure

# Of the grammars that wait for their requests. llguidance allocates up to about 100 MB in a second.
MOST_PREPARED, MOST_PREPARED_SECONDS = 1024, 2.0
_MASK_THREADS = min(8, os.cpu_count() or 1)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# These bound compiling to about half a second, and a mask to a few. `Matcher` bounds the lexer's growth.
_limits = partial(
    LLParserLimits,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=100_000_000,
    step_max_items=5_000_000,
    max_items_in_row=1_000_000,
    max_lexer_states=1 << 31,
    verbose_errors=False,
)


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
        self._silent = special
        # These hold nothing but later bytes of a character.
        self.continuations = [
            token for token, data in enumerate(self.tokens) if data and not data.strip(_CONTINUATION_BYTES)
        ]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))
        self.tokens.clear()

    def __call__(self, text: str) -> list[int]:
        """Only for grammars without `no_forcing`, where text that must come next is given one spelling."""
        return self.tokenizer.greedy_tokenize(text)

    def spell(self, token: int) -> bytes:
        silent = token in self._silent or token >= self.eos_token_id
        return b"" if silent else self.tokenizer.decode_bytes([token])


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Indexing a large vocabulary holds the GIL for a second, so it cannot wait for the first grammar.
        self._tokens = _Tokens(checkpoint, vocab_size)
        self.spell, self.continuations = self._tokens.spell, self._tokens.continuations
        self.mask_bytes = allocate_token_bitmask(1, vocab_size + 1).nbytes
        self._threads = ThreadPoolExecutor(_MASK_THREADS, "masks")
        self._lock = threading.Lock()
        self._prepared: list[tuple[str, CompiledGrammar]] = []  # oldest first
        self._latest: dict[
            tuple[str, str], CompiledGrammar
        ] = {}  # for the other prompts and choices of its call

    def prepare(self, grammar: str) -> None:
        """Compiles for one request to come, on any thread: llguidance frees the GIL, so steps go on."""
        compiled = self._compile(grammar)
        with self._lock:
            seconds = sum(each.seconds for _, each in self._prepared)
            while self._prepared and (
                seconds > MOST_PREPARED_SECONDS or len(self._prepared) >= MOST_PREPARED
            ):
                seconds -= self._prepared.pop(0)[1].seconds
            self._prepared.append((grammar, compiled))

    def start(self, request: Request, end_tokens: Sequence[int]) -> Matcher:
        # The gateway names each prompt and choice of a call by the reply's id, a dash and a number.
        call = reply_id, grammar = request.id.rpartition("-")[0], request.sampling.grammar
        if not (reply_id and call in self._latest):
            self._latest = {call: self._take_prepared(grammar) or self._compile(grammar)}
        # Without looking ahead, a new lexer has unlimited fuel until its first mask, so it can catch up.
        afresh = partial(self._construct, grammar, looks_ahead=False)
        fillers = self._tokens.special_token_ids[:-1]
        return Matcher(self._latest[call], afresh, self._vocab_size, end_tokens, fillers)

    def fill_masks(self, jobs: Sequence[tuple[int, Callable[[Mask], None]]]) -> Mask:
        """Each job is a number of rows, and what fills them. Rows allow everything until then."""
        counts = [count for count, _ in jobs]
        masks = allocate_token_bitmask(sum(counts), self._vocab_size + 1).view(np.uint8)
        waiting = iter(list(zip(jobs, accumulate(counts), strict=True)))

        def take_rows() -> None:
            for (count, fill), end in waiting:
                fill(masks[end - count : end])

        helpers = [self._threads.submit(take_rows) for _ in range(min(len(jobs), _MASK_THREADS) - 1)]
        take_rows()
        for helper in helpers:
            helper.result()
        return masks

    def _take_prepared(self, grammar: str) -> CompiledGrammar | None:
        with self._lock:
            for index, (source, _) in enumerate(self._prepared):
                if source == grammar:
                    return self._prepared.pop(index)[1]
        return None

    def _compile(self, grammar: str) -> CompiledGrammar:
        began = time.thread_time()
        state = self._construct(grammar, looks_ahead=True)
        state.compute_bitmask()  # some limits show only here
        raise_failure(state, "The grammar cannot be used")
        return CompiledGrammar(state, time.thread_time() - began)

    def _construct(self, grammar: str, looks_ahead: bool) -> LLMatcher:
        """Looking ahead runs each large terminal over the vocabulary, which shows one that is too dear."""
        limits = _limits(precompute_large_lexemes=looks_ahead)
        return LLMatcher(self._tokens.tokenizer, grammar, log_level=0, limits=limits)
