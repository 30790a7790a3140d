"""Reads --api-keys-file. A message names a line and never quotes it, since any word there may be a key."""

import hashlib
import json
import re
import tomllib
import unicodedata
from collections.abc import Callable
from typing import Any

from fourstroke.gateway.owners import Tenant, owner_of_name

Entry = dict[str, Any]
Rule = tuple[str, Callable[[Any], object]]  # what a field must be, and the test of that

_MOST = 10**12  # Redis's scripts count in doubles
_COUNT = f"a whole number from 1 to {_MOST:,}", lambda value: type(value) is int and 0 < value <= _MOST
_SHARED: dict[str, Rule] = {
    "requests_per_minute": _COUNT,
    "tokens_per_minute": _COUNT,
    "max_concurrent_requests": _COUNT,
    "weight": (
        "a number from 0.001 to 1,000,000",
        lambda value: type(value) in (int, float) and 1e-3 <= value <= 1e6,
    ),
}
_FIELDS: dict[str, Rule] = {
    "name": (
        "a text of 1 to 64 printable characters",
        lambda value: isinstance(value, str) and 0 < len(value) <= 64 and value.isprintable(),
    ),
    "key": (
        "a text of printable ASCII characters, as a header can carry",
        lambda value: isinstance(value, str) and re.fullmatch("[ -~]+", value),
    ),
    "key_sha256": (
        "the 64 hexadecimal digits of a key's SHA-256",
        lambda value: isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value),
    ),
    "admin": ("true or false", lambda value: isinstance(value, bool)),
    **_SHARED,
}
_HEADER = re.compile(r"""\s*\[\[\s*["']?keys["']?\s*]]""")


class BadKeysFile(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read_keys(data: bytes, can_count: bool = True) -> dict[bytes, Tenant]:
    """The tenants, by their keys' digests. Quotas are refused unless there is a Redis that `can_count`."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise BadKeysFile(line, "this is not UTF-8; save the file as UTF-8") from None
    return _KeysFile(text).tenants(can_count)


class _KeysFile:
    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        try:
            document = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
            cause = re.split(r""" ?[('"]""", str(error))[0].lower()
            raise BadKeysFile(int(place[1]) if place else len(self._lines), f"not TOML: {cause}") from None
        if stray := next((name for name in document if name != "keys"), None):
            as_table = self._find(stray, 0, opening=r"\s*\[")
            raise BadKeysFile(
                as_table if as_table > 1 else self._find(stray, 0), "only [[keys]] tables belong here"
            )
        entries = document.get("keys")
        # A file that is being written may be empty for a moment, so having no keys takes a word.
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise BadKeysFile(self._find("keys", 0), "expected [[keys]] tables or, for none, keys = []")
        self._entries = [{name: _tidy(value) for name, value in entry.items()} for entry in entries]

    def tenants(self, can_count: bool) -> dict[bytes, Tenant]:
        by_digest: dict[bytes, Entry] = {}
        shared: dict[str, Entry] = {}
        for index, entry in enumerate(self._entries):
            if (digest := self._check(index, entry)) in by_digest:
                raise self._bad(index, "key" if "key" in entry else "key_sha256", "this key is listed twice")
            by_digest[digest] = entry
            for field in [field for field in entry if field in _SHARED]:
                if shared.setdefault(entry["name"], {}).setdefault(field, entry[field]) != entry[field]:
                    raise self._bad(index, field, f"an earlier key of this name has another {field}")
                if field != "weight" and not can_count:
                    raise self._bad(index, field, "quotas are counted in Redis, so they need --redis-url")
        for index, entry in enumerate(self._entries):
            if key_digest(entry["name"].encode()) in by_digest:
                raise self._bad(index, "name", "this name is also a key, and names appear in metrics")
        return {
            digest: Tenant(name, owner_of_name(name), admin=entry.get("admin", False), **shared.get(name, {}))
            for digest, entry in by_digest.items()
            for name in [entry["name"]]
        }

    def _check(self, index: int, entry: Entry) -> bytes:
        """Returns the key's digest."""
        for field, value in entry.items():
            if field not in _FIELDS:
                raise self._bad(index, field, f"an unknown field; a key has {', '.join(_FIELDS)}")
            wanted, holds = _FIELDS[field]
            if not holds(value):
                raise self._bad(index, field, f"{field} must be {wanted}")
        if "name" not in entry:
            raise self._bad(index, None, "this key has no name")
        if ("key" in entry) == ("key_sha256" in entry):
            raise self._bad(index, None, "give either key or key_sha256")
        digest = key_digest(entry["key"].encode()) if "key" in entry else bytes.fromhex(entry["key_sha256"])
        if digest in (key_digest(b""), key_digest(b"\n")):
            raise self._bad(index, "key_sha256", "this is the SHA-256 of an empty key")
        return digest

    def _bad(self, index: int, field: str | None, problem: str) -> BadKeysFile:
        """tomllib keeps no positions, so the table's header and the field are looked for again."""
        starts = [at for at, line in enumerate(self._lines) if _HEADER.match(line)]
        if len(starts) != len(self._entries):
            return BadKeysFile(self._find("keys", 0), f"in entry {index + 1}, {problem}")
        return BadKeysFile(self._find(field, starts[index]) if field else starts[index] + 1, problem)

    def _find(self, field: str, start: int, opening: str = "") -> int:
        pattern = re.compile(rf"""{opening}[\s\["']*(keys\.)?{re.escape(field)}["']?\s*[=.\]]""")
        return 1 + next(
            (at for at in range(start, len(self._lines)) if pattern.match(self._lines[at])), start
        )


def _tidy(value: Any) -> Any:
    """Headers lose the blanks around a key, and names that look the same must be the same."""
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value
