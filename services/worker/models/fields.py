"""Checked reading of the fields of config.json that every family has in the same form."""

import math
from collections.abc import Mapping
from typing import Any

from fourstroke.common.errors import StartupError

ROPE_TYPES = ("default", "yarn", "llama3", "longrope")


class UnsupportedCheckpoint(StartupError):
    pass


class Fields(dict[str, Any]):
    """A JSON object in which null counts as absent. Each reader refuses a wrong value by name."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in stated.items() if value is not None})

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.needs(name, f"a whole number of at least {least}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if value is None or type(value) not in (int, float) or value <= 0:
            raise self.needs(name, "a number above 0")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.needs(name, "true or false")
        return bool(value)

    def choice(self, name: str, *supported: Any) -> Any:
        """The first that is supported is also the default."""
        if (value := self.get(name, supported[0])) not in supported:
            listed = " or ".join(map(repr, supported))
            raise UnsupportedCheckpoint(f"config.json has {name} {value!r}; only {listed} is supported.")
        return value

    def section(self, name: str) -> "Fields":
        section = self.get(name, {})
        if not isinstance(section, Mapping):
            raise self.needs(name, "an object")
        return Fields(section)

    def per_layer(self, name: str, layers: int, meanings: Mapping[str, bool]) -> tuple[bool, ...]:
        entries = self[name] if isinstance(self[name], list | str) else ()
        if len(entries) != layers or any(str(entry) not in meanings for entry in entries):
            raise UnsupportedCheckpoint(
                f"{name} must hold one of {', '.join(meanings)} for each of {layers} layers."
            )
        return tuple(meanings[entry] for entry in entries)

    def needs(self, name: str, kind: str) -> UnsupportedCheckpoint:
        found = f"found {self[name]!r}" if name in self else "it is missing"
        return UnsupportedCheckpoint(f"config.json needs {name}, {kind}; {found}.")


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_rope(fields: Fields, width: int) -> dict[str, Any]:
    """In the form of `rope_parameters`, for heads of which `width` values rotate."""
    stated = fields.section("rope_scaling") or fields.section("rope_parameters")
    older = {"rope_theta": fields.get("rope_theta"), "rope_type": stated.get("type", "default")}
    rope = Fields(older | {"partial_rotary_factor": fields.get("partial_rotary_factor")} | stated)
    rope.choice("partial_rotary_factor", 1)
    kind = rope.choice("rope_type", *ROPE_TYPES)
    if kind == "llama3" and rope.number("low_freq_factor") >= rope.number("high_freq_factor"):
        raise rope.needs("high_freq_factor", "a number above low_freq_factor")
    if kind == "longrope":
        factors = rope.get("short_factor")
        if not isinstance(factors, list) or len(factors) != width // 2:
            raise rope.needs("short_factor", f"a list of {width // 2} numbers")
        if factors != rope.get("long_factor"):
            # Switching frequencies as a request grows would outdate its cached keys.
            raise UnsupportedCheckpoint("longrope is supported only when short_factor equals long_factor.")
    positions = fields.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", positions)
    return rope | {
        "original_max_position_embeddings": original,
        "factor": rope.number("factor", positions / original),
        "rope_theta": rope.number("rope_theta", 10000),
    }


def read_fp8_block(fields: Fields) -> tuple[int, int] | None:
    if "quantization_config" not in fields:
        return None
    stated = fields.section("quantization_config")
    if (method := stated.get("quant_method")) != "fp8":
        raise UnsupportedCheckpoint(
            f"Quantisation {method!r} is not supported; use BF16 or block-scaled FP8."
        )
    stated.choice("fmt", "e4m3")
    stated.choice("activation_scheme", "dynamic")
    stated.choice("scale_fmt", "float", "ue8m0")  # powers of two, stored and applied like any other scale
    match stated.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise stated.needs("weight_block_size", "the rows and columns under one FP8 scale")
