"""--hf-overrides: fields that are laid over a checkpoint's config.json, as vLLM lays them."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # two names for one section
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # in that section, or beside it


def apply_overrides(config: Json, overrides: Json) -> dict[str, Any]:
    """An object replaces the whole of the config's, unless that is a nested model's config."""
    result = _make_way_for_rope(config, overrides)
    for name, value in overrides.items():
        is_nested_model = isinstance(own := result.get(name), dict) and "model_type" in own
        result[name] = _merge(own, value) if is_nested_model else value
    return result


def _merge(own: Any, value: Any) -> Any:
    if not (isinstance(own, dict) and isinstance(value, dict)):
        return value
    return own | {name: _merge(own.get(name), each) for name, each in value.items()}


def _make_way_for_rope(config: Json, overrides: Json) -> dict[str, Any]:
    """An override wins wherever the config has its field. A new scaling keeps the trained base frequency."""
    if overrides.keys().isdisjoint(_ROPE_SECTIONS + _ROPE_BASICS):
        return dict(config)
    sections = _rope_sections(config)
    restated = set(overrides).union(*_rope_sections(overrides).values())
    result = _without(config, _ROPE_SECTIONS + _ROPE_BASICS)
    for place in (config, *sections.values()):
        result |= {name: place[name] for name in _ROPE_BASICS if place.get(name) and name not in restated}
    if overrides.keys().isdisjoint(_ROPE_SECTIONS):
        result |= {name: _without(section, _ROPE_BASICS) for name, section in sections.items()}
    return result


def _rope_sections(config: Json) -> dict[str, Json]:
    return {name: config[name] for name in _ROPE_SECTIONS if isinstance(config.get(name), dict)}


def _without(fields: Json, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
