"""Text to token ids and back. The caller says which special tokens are meant; no other text becomes one."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence

import orjson

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.spellings import speller

Segment = str | int  # plain text, or the id of a special token

_CACHED_CHARACTERS = 32 << 20
_LEAST_CACHED_CHARACTERS = 64
_SLICE_CHARACTERS = 1 << 16


class TooManyTokens(Exception):
    def __init__(self, count: int) -> None:
        self.count = count  # an estimate, if the text is far past the limit


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = checkpoint.load_tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # despite the name: spell them out, as any other text
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._spell = speller(tokenizer.decoder and orjson.loads(tokenizer.decoder.__getstate__()))
        self._cache = _SegmentCache()
        self.size: int = checkpoint.config.get("vocab_size") or tokenizer.get_vocab_size()
        self.specials = {added.content: token for token, added in self._added.items() if added.special}
        longest_first = sorted(self.specials, key=len, reverse=True)
        self.special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        framed = tokenizer.encode("a")
        self._opening = framed.ids[: framed.special_tokens_mask.index(0)] if framed.ids else []
        self._closing = framed.ids[len(self._opening) + framed.special_tokens_mask.count(0) :]

    def find_specials(self, text: str) -> list[Segment]:
        """A raw prompt, in which every spelling of a special token means that token."""
        segments: list[Segment] = []
        done = 0
        for match in self.special_pattern.finditer(text):
            segments += [text[done : match.start()], self.specials[match[0]]]
            done = match.end()
        return [*segments, text[done:]]

    def encode(
        self, segments: Sequence[Segment], limit: int, *, framed: bool = False, salt: str = ""
    ) -> "array[int]":
        """`framed` adds what the tokenizer puts around a text, such as BOS. Raises TooManyTokens."""
        self._refuse_hopeless(segments, limit)
        ids = array("i", self._opening if framed else ())
        for index, segment in enumerate(segments):
            if isinstance(segment, int):
                ids.append(segment)
                continue
            before, after = segments[max(index - 1, 0)], segments[min(index + 1, len(segments) - 1)]
            if isinstance(before, int) and self._added[before].rstrip:
                segment = segment.lstrip()
            if isinstance(after, int) and self._added[after].lstrip:
                segment = segment.rstrip()
            ids.extend(self._encode_cached(segment, salt))
        ids.extend(self._closing if framed else ())
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(ids)], skip_special_tokens=False)[0])

    def name(self, token: int) -> str:
        """As tokenizer.json writes it. Ids that only pad the embedding have no name."""
        return self._tokenizer.id_to_token(token) or ""

    def find(self, name: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(name)
        return token

    def token_bytes(self, token: int) -> bytes:
        return self._spell(self.name(token))

    def _encode_plain(self, text: str) -> list[int]:
        # The batch form lets other threads run meanwhile, and tracks no offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _encode_cached(self, text: str, salt: str) -> Sequence[int]:
        """An agent resends its history on every turn, so only its last few segments are new."""
        if len(text) < _LEAST_CACHED_CHARACTERS:
            return self._encode_plain(text) if text else ()
        ids = self._cache.get(salt, text)
        if ids is None:
            ids = array("i", self._encode_plain(text))
            self._cache.put(salt, text, ids)
        return ids

    def _refuse_hopeless(self, segments: Sequence[Segment], limit: int) -> None:
        """Give up on a text once its beginning is well past the limit, before it costs minutes."""
        length = sum(len(segment) if isinstance(segment, str) else 1 for segment in segments)
        if length <= 6 * limit + 4 * _SLICE_CHARACTERS:
            return
        read = count = 0
        for segment in segments:
            if isinstance(segment, int):
                read, count = read + 1, count + 1
                continue
            for start in range(0, len(segment), _SLICE_CHARACTERS):
                piece = segment[start : start + _SLICE_CHARACTERS]
                read, count = read + len(piece), count + len(self._encode_plain(piece))
                if count > 1.1 * limit + 100:  # a cut between slices can add a few tokens
                    raise TooManyTokens(count * length // read)


class _SegmentCache:
    """Least recently used. Keys hold the cache salt, so that timing tells no tenant of another's text."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], array[int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, salt: str, text: str) -> "array[int] | None":
        with self._lock:
            if (ids := self._entries.get((salt, text))) is not None:
                self._entries.move_to_end((salt, text))
            return ids

    def put(self, salt: str, text: str, ids: "array[int]") -> None:
        with self._lock:
            if self._entries.setdefault((salt, text), ids) is ids:
                self._characters += self._weight(salt, text)
            while self._characters > _CACHED_CHARACTERS:
                self._characters -= self._weight(*self._entries.popitem(last=False)[0])

    @staticmethod
    def _weight(salt: str, text: str) -> int:
        return len(salt) + len(text) + 256  # an entry's own objects take room too
