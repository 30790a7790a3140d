"""Turns a value's bare text into JSON of the type that the tool's schema asks for."""

import json
import re

from fourstroke.common.scanning.scanner import Read, Scanner, Sink
from fourstroke.common.schema_types import ANY_TYPE, Types, type_of

_JSON_SPACE = " \t\r\n"
_SCALAR_SO_FAR = re.compile(r"(?:null|true|false|[-+.0-9eE]*)\s*")
_OPENERS = {"{": "object", "[": "array", '"': "string"}
_LOOK_AHEAD = 32  # characters after which a value that cannot be JSON starts to stream as a string
_encode = json.JSONEncoder(ensure_ascii=False).encode


def quote(text: str) -> str:
    return _encode(text)


def escape(text: str) -> str:
    """The inside of a JSON string."""
    return _encode(text)[1:-1]


def json_type(text: str) -> str | None:
    """The type of the value that `text` spells in strict JSON; None if it spells none."""
    try:
        # Only the type matters, and Python refuses to convert very long integers.
        return type_of(json.loads(text, parse_int=lambda _digits: 0, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return None


def _pairs_quotes(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0


def _refuse(constant: str) -> None:
    raise ValueError(constant)


class ValueWriter:
    """Streams a string as it arrives. What may yet prove to be JSON of another type waits for its end."""

    def __init__(self, types: Types, write: Sink) -> None:
        # Where a string is one of the declared types, text is JSON only if it spells one of the others.
        self._json_types = types - {"string"} if "string" in types and types != ANY_TYPE else ANY_TYPE
        self._write = write
        self._held: list[str] | None = []  # None once the value is known to be a string
        self._length = 0
        if not self._json_types:
            self._open_string("")

    def read(self, scanner: Scanner, closer: str, *followers: str) -> Read[None]:
        """Take the value and its `closer`, which does not count inside a string of JSON that proves valid."""
        ending = yield from scanner.pass_enclosed(self._add, closer, *followers)
        start = "".join(self._held or ())
        if _OPENERS.get(start.lstrip(_JSON_SPACE)[:1]) not in self._json_types or _pairs_quotes(start):
            return
        scanner.record()
        rest, is_open = [], True
        while is_open and not scanner.exhausted:
            part = [ending]
            ending = yield from scanner.pass_enclosed(part.append, closer, *followers)
            rest.append("".join(part))
            is_open = _pairs_quotes(rest[-1])
        taken = scanner.stop_recording()
        if json_type(start + "".join(rest)):
            self._add("".join(rest))
        else:
            scanner.put_back(taken)

    def _add(self, text: str) -> None:
        if self._held is None:
            self._write(escape(text))
            return
        self._held.append(text)
        before, self._length = self._length, self._length + len(text)
        if before < _LOOK_AHEAD <= self._length and not self._may_be_json("".join(self._held)[:_LOOK_AHEAD]):
            self._open_string("".join(self._held))

    def close(self) -> None:
        if self._held is None:
            self._write('"')
            return
        text = "".join(self._held)
        is_json = text == "null" if self._json_types == {"null"} else json_type(text) in self._json_types
        # The model's own spelling is passed on, which keeps numbers exact.
        self._write(text.strip(_JSON_SPACE) if is_json else quote(text))

    def _open_string(self, start: str) -> None:
        self._held = None
        self._write('"' + escape(start))

    def _may_be_json(self, start: str) -> bool:
        if self._json_types == {"null"}:
            return False
        start = start.lstrip(_JSON_SPACE)
        if opened := _OPENERS.get(start[:1]):
            return opened in self._json_types
        return len(start) < len("false") or _SCALAR_SO_FAR.fullmatch(start) is not None
