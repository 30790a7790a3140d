"""Checked reading of the fields of config.json that every family has in the same form."""

import math
from collections.abc import Mapping
from typing import Any

from fourstroke.common.errors import StartupError

ROPE_TYPES = ("default", "linear", "yarn", "llama3", "longrope")


class UnsupportedCheckpoint(StartupError):
    pass


class Fields(dict[str, Any]):
    """A JSON object in which null counts as absent. Each reader refuses a wrong value by name."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in stated.items() if value is not None})

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is float and value.is_integer():
            value = int(value)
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


def check_plain_layers(fields: Fields, layers: int) -> None:
    """Refuses what transformers honours in every family, and no kernel here does."""
    fields.choice("hidden_act", "silu", "swish")
    fields.choice("mlp_bias", False)
    fields.choice("is_causal", True)
    for name in ("per_layer_config", "kv_sharing_modes"):
        if fields.get(name):
            raise UnsupportedCheckpoint(f"config.json has {name}, which is not supported.")
    positions = fields.count("max_position_embeddings")
    for name in ("sliding_window", "attention_chunk_size"):
        if fields.count(name, positions) < positions:
            raise UnsupportedCheckpoint(f"config.json has {name}; sliding windows are not supported.")
    whole = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention")
    meanings = dict.fromkeys(whole, False) | {"sliding_attention": True}
    if "layer_types" in fields and any(fields.per_layer("layer_types", layers, meanings)):
        raise UnsupportedCheckpoint("layer_types has sliding_attention; sliding windows are not supported.")


def read_rope(fields: Fields, width: int) -> dict[str, Any]:
    """Reads RoPE in the form of `rope_parameters`, for heads of which `width` values rotate."""
    rope = _gather_rope(fields)
    rope.choice("partial_rotary_factor", 1)
    kind = rope.choice("rope_type", *ROPE_TYPES)
    for name in ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
        if rope.get(name) == 0 and name != "attention_factor":
            del rope[name]  # transformers takes zero for absent
        rope.number(name, 1)
    if kind == "linear":
        rope.number("factor")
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
    original = fields.count("original_max_position_embeddings", original)  # transformers prefers this one
    return rope | {
        "rope_type": kind,
        "original_max_position_embeddings": original,
        "factor": rope.number("factor", positions / original),
        "rope_theta": rope.number("rope_theta", 10000),
    }


def _gather_rope(fields: Fields) -> Fields:
    """Each generation of transformers has its own place for these, and an edit often goes to another."""
    stated = [
        (name, name, fields[name]) for name in ("rope_theta", "partial_rotary_factor") if name in fields
    ]
    for section in ("rope_parameters", "rope_scaling"):
        for name, value in fields.section(section).items():
            if isinstance(value, Mapping):
                raise UnsupportedCheckpoint(
                    f"config.json has {section}.{name}; layers must all rotate alike."
                )
            # transformers writes this type when there is no scaling, so one that is added outranks it.
            if (section, name, value) != ("rope_parameters", "rope_type", "default"):
                stated.append((f"{section}.{name}", "rope_type" if name == "type" else name, value))
    first: dict[str, tuple[str, Any]] = {}
    for place, name, value in stated:
        earlier_place, earlier = first.setdefault(name, (place, value))
        if earlier != value:
            raise UnsupportedCheckpoint(
                f"config.json has {earlier_place} {earlier!r} but {place} {value!r}; keep only one of them."
            )
    return Fields({name: value for name, (_, value) in first.items()})
