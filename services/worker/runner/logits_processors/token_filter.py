"""allowed_token_ids and bad_words: the tokens that a request never draws, and those that would end a word."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fourstroke.common.tokens import pack_ids, unpack_ids
from fourstroke.v1.request_pb2 import Sampling
from fourstroke.worker.runner.logits_processors.masks import Mask, pack_mask, set_bits

_ID_BYTES = 4


class TokenFilter:
    def __init__(self, sampling: Sampling, output: Sequence[int], text_tokens: int, mask_bytes: int) -> None:
        self._endings: dict[bytes, list[int]] = defaultdict(list)  # by the tokens before them
        for word in sampling.bad_words:
            if (last := unpack_ids(word)[-1]) in range(text_tokens):
                self._endings[word[:-_ID_BYTES]].append(last)
        # Ids that only pad the embedding are never drawn, so they must not count as left.
        allowed = np.full(text_tokens, not sampling.allowed_token_ids)
        listed = np.frombuffer(sampling.allowed_token_ids, "<u4")
        allowed[listed[listed < text_tokens]] = True
        allowed[self._endings.pop(b"", [])] = False
        self._allowed = pack_mask(allowed, mask_bytes)
        self._lengths = {len(start) for start in self._endings}
        self._longest = max(self._lengths, default=0)
        self._recent = b""  # the end of the output; as in vLLM, no word begins in the prompt
        self.advance(output)

    def advance(self, tokens: Sequence[int]) -> None:
        if self._longest:
            self._recent = (self._recent + pack_ids(tokens))[-self._longest :]

    def narrow(self, mask: Mask, drafts: Sequence[int]) -> None:
        """`mask` is of the token after `drafts`."""
        mask &= self._allowed
        recent = self._recent + pack_ids(drafts)
        for length in self._lengths:
            if length <= len(recent):
                set_bits(mask, self._endings.get(recent[-length:], ()), False)
