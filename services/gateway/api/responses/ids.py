"""An item's id holds its response's, so a reference needs no index and is as private as that response."""

import re
from typing import Literal

_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([io])\d+")


def item_id(item_type: str, response_id: str, side: Literal["input", "output"], place: int) -> str:
    return f"{_PREFIXES.get(item_type, 'item')}_{response_id.removeprefix('resp_')}{side[0]}{place}"


def response_of(item: str) -> str | None:
    found = _ITEM_ID.fullmatch(item)
    return f"resp_{found[1]}" if found else None


def is_output(item: str) -> bool:
    found = _ITEM_ID.fullmatch(item)
    return found is not None and found[2] == "o"
