"""Which formats a checkpoint's config names, and which matrices it says have them. Needs no torch."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fourstroke.worker.config.fields import Fields, UnsupportedCheckpoint
from fourstroke.worker.config.weight_formats.base import WeightFormat
from fourstroke.worker.config.weight_formats.fp8 import BlockFp8, CompressedBlockFp8
from fourstroke.worker.config.weight_formats.nvfp4 import GROUP, CompressedNvfp4, Nvfp4
from fourstroke.worker.config.weight_formats.packed_integers import PackedIntegers

LINEAR, PATTERN = "Linear", "re:"
_NOT_LINEAR = ("embed_tokens", "mlp.gate")
_LAYER = re.compile(r"(?<=^model\.layers\.)\d+")
# By the type and bits of a compressed-tensors scheme: what the library calls the format, and its reader.
_SCHEMES: dict[tuple[str, int], tuple[str, Callable[[Fields], WeightFormat]]] = {
    ("int", 4): ("pack-quantized", PackedIntegers.from_scheme),
    ("int", 8): ("pack-quantized", PackedIntegers.from_scheme),
    ("float", 4): ("nvfp4-pack-quantized", CompressedNvfp4.from_scheme),
    ("float", 8): ("float-quantized", CompressedBlockFp8.from_scheme),
}


@dataclass(frozen=True)
class Quantization:
    """A target is a module's name, `re:` and a pattern for its start, or `Linear`.

    Lists of targets are often wrong, so they serve only until there are stored tensors to decide by.
    """

    targets: tuple[tuple[str, WeightFormat], ...] = ()
    ignored: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()  # in a model that is cut down, each layer's number in the whole

    @cached_property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(dict.fromkeys(each for _, each in self.targets))

    @property
    def fp8(self) -> BlockFp8 | None:
        return next((each for each in self.formats if isinstance(each, BlockFp8)), None)

    def stated_format(self, module: str) -> WeightFormat | None:
        if not self.targets:
            return None
        if module not in self._found:
            whole = _LAYER.sub(lambda at: str(self.layers[int(at[0])]), module) if self.layers else module
            self._found[module] = self._find(whole)
        return self._found[module]

    def _find(self, module: str) -> WeightFormat | None:
        """As in compressed-tensors, a name outranks a pattern, and a pattern the class."""
        by_target, ignored = self._by_target, self._ignored
        if module in ignored.names or ignored.find_pattern(module):
            return None
        target = module if module in by_target else self._targeted.find_pattern(module)
        return by_target.get(target or ("" if module.endswith(_NOT_LINEAR) else LINEAR))

    @cached_property
    def _found(self) -> dict[str, WeightFormat | None]:
        return {}

    @cached_property
    def _by_target(self) -> dict[str, WeightFormat]:
        return dict(self.targets)

    @cached_property
    def _targeted(self) -> "_Targets":
        return _Targets(tuple(self._by_target))

    @cached_property
    def _ignored(self) -> "_Targets":
        return _Targets(self.ignored)


class _Targets:
    def __init__(self, targets: tuple[str, ...]) -> None:
        self.names = set(targets)
        patterns = sorted(target for target in targets if target.startswith(PATTERN))
        self._patterns = {target: re.compile(target.removeprefix(PATTERN)) for target in patterns}

    def find_pattern(self, module: str) -> str | None:
        return next((target for target, pattern in self._patterns.items() if pattern.match(module)), None)


def stated_config(config: dict[str, Any], modelopt_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """config.json, together with what ModelOpt may have written only in a file of its own."""
    beside = Fields(modelopt_config)
    apart = beside.section("quantization") or beside
    if (algorithm := apart.get("quant_algo")) is None:
        return config
    own = Fields(config).section("quantization_config")
    method = own.get("quant_method", "modelopt")
    if _method(method) is not _read_modelopt:
        raise UnsupportedCheckpoint(
            f"config.json has quant_method {method!r} but hf_quant_config.json describes ModelOpt's "
            f"{algorithm!r}; keep only the one that describes the weights."
        )
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise UnsupportedCheckpoint(
            f"hf_quant_config.json has quant_algo {algorithm!r}; only NVFP4 is supported."
        )
    return config | {"quantization_config": apart | own | {"quant_method": method}}


def read_quantization(fields: Fields) -> Quantization:
    if "quantization_config" not in fields:
        return Quantization()
    stated = fields.section("quantization_config")
    return _method(stated.get("quant_method"))(stated)


def _method(name: object) -> Callable[[Fields], Quantization]:
    if not isinstance(name, str) or name not in _METHODS:
        raise UnsupportedCheckpoint(
            f"Quantisation {name!r} is not supported; use BF16, block-scaled FP8, ModelOpt's NVFP4 or "
            "compressed-tensors."
        )
    return _METHODS[name]


def _read_fp8(stated: Fields) -> Quantization:
    stated.choice("fmt", "e4m3")
    stated.choice("activation_scheme", "dynamic")
    stated.choice("scale_fmt", "float", "ue8m0")  # powers of two, stored and applied like any other scale
    published = "lm_head", rf"{PATTERN}.*\.(weights_proj|eh_proj)$"  # the config's own list is unreliable
    return Quantization(((LINEAR, BlockFp8.of(stated, "weight_block_size")),), published)


def _read_modelopt(stated: Fields) -> Quantization:
    stated = Fields(stated.section("quantization") | stated)
    if (algorithm := stated.get("quant_algo")) not in _MODELOPT_ALGORITHMS:
        raise UnsupportedCheckpoint(f"config.json has quant_algo {algorithm!r}; only NVFP4 is supported.")
    groups = stated.section("config_groups")
    for scheme in (stated, *(groups.section(name).section("weights") for name in groups)):
        scheme.choice("group_size", GROUP)
    shell_patterns = _names(stated, "ignore" if "ignore" in stated else "exclude_modules")
    ignored = (PATTERN + "|".join(map(fnmatch.translate, shell_patterns)),) if shell_patterns else ()
    return Quantization(((LINEAR, Nvfp4()),), ignored)


def _read_compressed_tensors(stated: Fields) -> Quantization:
    if stated.get("transform_config"):
        raise UnsupportedCheckpoint("config.json has transform_config; rotated weights are not supported.")
    if (sparse := stated.section("sparsity_config").get("format", "dense")) != "dense":
        raise UnsupportedCheckpoint(
            f"config.json has a sparsity_config in {sparse!r}, which is not supported."
        )
    groups = stated.section("config_groups")
    targets: list[tuple[str, WeightFormat]] = []
    for group in map(groups.section, groups):
        if "weights" in group:  # the others round only activations or the cache
            weight_format = _read_scheme(group.section("weights"), group.get("format", stated.get("format")))
            targets += [(target, weight_format) for target in _names(group, "targets")]
    return Quantization(tuple(targets), _names(stated, "ignore"))


def _read_scheme(weights: Fields, stored_as: object) -> WeightFormat:
    kind, bits = weights.choice("type", "int", "float"), weights.count("num_bits")
    if (kind, bits) not in _SCHEMES:
        raise UnsupportedCheckpoint(f"config.json has weights of num_bits {bits}; only 4 or 8 is supported.")
    # The other orders change only how the codes were chosen.
    if (order := weights.get("actorder", False)) not in (False, "weight", "static"):
        raise UnsupportedCheckpoint(
            f"config.json has actorder {order!r}; activation ordering is not supported."
        )
    supported, read = _SCHEMES[kind, bits]
    if stored_as not in (None, "mixed-precision", supported):
        raise UnsupportedCheckpoint(
            f"config.json has format {stored_as!r} for {kind}{bits} weights; only {supported!r} is supported."
        )
    return read(weights)


def _names(stated: Fields, field: str) -> tuple[str, ...]:
    names = stated.get(field, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise stated.needs(field, "a list of names")
    try:
        _Targets(tuple(names))
    except re.error as error:
        raise UnsupportedCheckpoint(f"config.json has {error.pattern!r} in {field}: {error}.") from None
    return tuple(names)


_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_METHODS = {
    "fp8": _read_fp8,
    "modelopt": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
    "compressed-tensors": _read_compressed_tensors,
}
