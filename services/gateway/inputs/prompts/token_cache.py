"""Remembers the tokens of texts. An agent resends its history on every turn, so only its end is new."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

MOST_BYTES = 64 << 20
_ENTRY_BYTES = 256  # that an entry takes besides its ids
_LEAST_CHARACTERS = 64


class TokenCache:
    """Least recently used. Keys hold the cache salt, so that timing tells no tenant of another's text."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode_afresh = encode
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str) -> Sequence[int]:
        if len(text) < _LEAST_CHARACTERS:
            return self.encode_afresh(text)
        key = hashlib.sha256(f"{len(salt)}:{salt}{text}".encode()).digest()
        with self._lock:
            if (ids := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return ids
        ids = array("i", self.encode_afresh(text))
        with self._lock:
            if self._entries.setdefault(key, ids) is ids:
                self._bytes += _size(ids)
            while self._bytes > MOST_BYTES:
                self._bytes -= _size(self._entries.popitem(last=False)[1])
        return ids


def _size(ids: "array[int]") -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)
