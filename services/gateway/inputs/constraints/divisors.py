"""llguidance may keep a state for each remainder of a `multipleOf`, and counts none of them as fuel."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from fourstroke.gateway.inputs.constraints.budget import spend
from fourstroke.gateway.inputs.constraints.errors import Unenforceable

MOST_REMAINDERS = 1 << 20
_ASCII_ESCAPE = re.compile(r"\\u00([0-7][0-9a-fA-F])")
_STATED = re.compile(r'"multipleOf"\s*:\s*([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)')


def check_divisors(divisors: Iterable[Any]) -> None:
    """Those that one number may have to satisfy together. What is malformed is left for llguidance."""
    remainders = 1
    for divisor in divisors:
        if isinstance(divisor, int | float) and 0 < divisor < 2**64:
            exact = Decimal(str(divisor + 0)).normalize()
            remainders = math.lcm(remainders, int(exact.scaleb(max(-int(exact.as_tuple().exponent), 0))))
            if remainders > MOST_REMAINDERS and str(remainders).rstrip("0") != "1":
                raise Unenforceable(f"without its decimal point, a multipleOf is over {MOST_REMAINDERS}")
    spend(0 if str(remainders).rstrip("0") == "1" else remainders // 4)


def divisors_in(grammar: str) -> list[float]:
    """Of the schemas inside a client's grammar."""
    plain = _ASCII_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), grammar)
    return [float(number) for number in _STATED.findall(plain)]
