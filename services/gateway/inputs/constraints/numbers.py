"""Refuses the numbers in a schema on which llguidance would end its process."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from fourstroke.gateway.inputs.constraints.budget import spend
from fourstroke.gateway.inputs.constraints.errors import Unenforceable

MOST_REMAINDERS = 1 << 20
LARGEST_BOUND = 2**63 - 1024  # the last double that fits llguidance's integers
NUMBER_KEYWORDS = {"enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_NEGATIVE = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_ASCII_ESCAPE = re.compile(r"\\u00([0-7][0-9a-fA-F])")
_STATED = re.compile(r'"multipleOf"\s*:\s*([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)')


def check_divisors(divisors: Iterable[Any]) -> None:
    """Those that one number may have to satisfy together. What is malformed is left for llguidance.

    It may keep a state for each remainder, and counts none of them as fuel.
    """
    remainders = 1
    for divisor in divisors:
        if isinstance(divisor, int | float) and 0 < divisor < 2**64:
            exact = Decimal(str(divisor + 0)).normalize()
            remainders = math.lcm(remainders, int(exact.scaleb(max(-int(exact.as_tuple().exponent), 0))))
            if remainders > MOST_REMAINDERS and str(remainders).rstrip("0") != "1":
                raise Unenforceable(f"without its decimal point, a multipleOf is over {MOST_REMAINDERS}")
    spend(0 if str(remainders).rstrip("0") == "1" else remainders // 4)


def check_negatives(value: Any) -> None:
    """llguidance negates the least 64-bit integer again and again, until its stack overflows."""
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            check_negatives(inner)
    elif isinstance(value, int | float) and value < -LARGEST_BOUND:
        raise Unenforceable(f"it demands a number below {-LARGEST_BOUND}")


def check_inline_schemas(grammar: str) -> None:
    """Those inside a client's grammar, which is not parsed here."""
    if "%json" in grammar:
        plain = _ASCII_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), grammar)
        check_divisors(map(float, _STATED.findall(plain)))
        check_negatives(list(map(float, _NEGATIVE.findall(grammar))))
