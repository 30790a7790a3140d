"""Tells each matrix's format from its stored tensors, and checks every name, shape and type."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.quantization import Quantization
from fourstroke.worker.config.safetensors_header import HEAD
from fourstroke.worker.config.tensors import Shapes, indexer_tensors
from fourstroke.worker.config.weight_formats.base import FLOATS, Shape, TensorSpec, WeightFormat
from fourstroke.worker.loader.stored import StoredTensor

NAMES_SHOWN = 5
# The cache has a scale of its own for each entry.
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale")

Stored = Mapping[str, StoredTensor]


class CheckpointLayout(NamedTuple):
    formats: dict[str, WeightFormat]  # of the quantised matrices, by the name that they would have if plain
    read: list[str]  # the stored tensors that some rank reads


def verify(stored: Stored, config: ModelConfig, shapes: Shapes) -> CheckpointLayout:
    formats: dict[str, WeightFormat] = {}
    specs: dict[str, TensorSpec] = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if len(shape) == 2 and (found := _find_format(stored, module, shape, config.quantization)):
            formats[name] = found
            specs |= _specs(found, module, shape)
        else:
            specs[name] = TensorSpec(shape, FLOATS)
    present = {name: (stored[name], spec) for name, spec in specs.items() if name in stored}
    _refuse("lacks tensors", [name for name, spec in specs.items() if spec.is_read and name not in stored])
    unexpected = [name for name in stored if name not in specs and not _unused(name, config, stored)]
    _refuse(
        "has activation ordering, which is not supported", [name for name in unexpected if "g_idx" in name]
    )
    _refuse("has unexpected tensors", unexpected)
    _refuse(
        "has tensors of the wrong shape",
        [
            f"{name} is {tensor.get_shape()}, expected {list(spec.shape)}"
            for name, (tensor, spec) in present.items()
            if not spec.has_shape(tensor.get_shape())
        ],
    )
    _refuse(
        "has tensors of an unsupported type",
        [
            f"{name} is {tensor.get_dtype()}"
            for name, (tensor, spec) in present.items()
            if tensor.get_dtype() not in spec.dtypes
        ],
    )
    return CheckpointLayout(formats, [name for name, spec in specs.items() if spec.is_read])


def _find_format(
    stored: Stored, module: str, shape: Shape, quantization: Quantization
) -> WeightFormat | None:
    """Of the formats that the config names, the one that accounts best for what is stored.

    Among equals the one stated for this module wins, so that lost zero points are missed, and not taken to
    mean a symmetric matrix.
    """

    def has_codes(candidate: WeightFormat) -> bool:
        codes = stored.get(f"{module}.{candidate.codes_suffix}")
        return (
            codes is not None and codes.get_dtype() in candidate.tensors(shape)[candidate.codes_suffix].dtypes
        )

    def merit(candidate: WeightFormat) -> tuple[int, ...]:
        specs = _specs(candidate, module, shape)
        fitting = [spec.has_shape(stored[name].get_shape()) for name, spec in specs.items() if name in stored]
        return sum(fitting), candidate == quantization.stated_format(module), len(fitting) == len(specs)

    candidates = list(filter(has_codes, quantization.formats))
    return max(candidates, key=merit) if len(candidates) > 1 else next(iter(candidates), None)


def _specs(weight_format: WeightFormat, module: str, shape: Shape) -> dict[str, TensorSpec]:
    return {f"{module}.{suffix}": spec for suffix, spec in weight_format.tensors(shape).items()}


def _unused(name: str, config: ModelConfig, stored: Collection[str]) -> bool:
    """The draft (MTP) layers follow the main ones. Embedding and head may be stored more than once."""
    if name.endswith(".rotary_emb.inv_freq"):  # older Llama checkpoints store what the config implies
        return True
    if not (layer := re.match(r"model\.layers\.(\d+)\.", name)):
        return name == HEAD and config.tied_embeddings
    if name.endswith(_CACHE_SCALES) and ".self_attn." in name:
        return True
    prefix, number, module = layer[0], int(layer[1]), name.rpartition(".")[0]
    suffixes = {"weight", *(each.codes_suffix for each in config.quantization.formats)}

    def is_stored(part: str) -> bool:
        return any(re.sub("weight$", suffix, prefix + part) in stored for suffix in suffixes)

    if number >= config.main_layers:
        is_draft = number < config.main_layers + config.draft_layers or is_stored("eh_proj.weight")
        is_copy = module.endswith((".embed_tokens", ".shared_head.head"))
        return is_draft and (is_copy or number >= config.layers)
    if config.indexer is None or config.owns_indexer[number]:
        return False
    # Sharing can be switched on for a checkpoint that stores a whole indexer in every layer.
    indexer = [f"self_attn.indexer.{part}" for part in indexer_tensors(config)]
    return module in {prefix + part.rpartition(".")[0] for part in indexer} and all(map(is_stored, indexer))


def _refuse(problem: str, names: Collection[str]) -> None:
    if names:
        more = f"; and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        raise StartupError(f"The checkpoint {problem}: {'; '.join(list(names)[:NAMES_SHOWN])}{more}.")
