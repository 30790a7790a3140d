"""Writes the demo checkpoint, with one layer in memory at a time."""

import json
import shutil
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from fourstroke.common.checkpoint import WEIGHT_INDEX, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import ModelConfig, read_glm_config
from fourstroke.worker.tools.demo import rewrite, smol

CARRIED_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
CARRIED_FIELDS = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")


def write_demo(source: Checkpoint, folder: Path) -> None:
    for name, expected in smol.CONFIG.items():
        if source.config.get(name) != expected:
            raise StartupError(f"Cannot build the demo model: {name} of {source.name} is not {expected}.")
    config = rewrite.CONFIG | {name: source.config[name] for name in CARRIED_FIELDS}
    prose = resources.files(__package__).joinpath("calibration.txt").read_text()
    tokens = source.load_tokenizer().encode(prose).ids

    weight_map: dict[str, str] = {}
    try:
        with safe_open(source.weight_files()[0], "pt", backend="pread") as weights:
            shards = _shards(weights, read_glm_config(config), tokens)
            for number, shard in enumerate(tqdm(shards, "Building the demo model", smol.LAYERS + 1), 1):
                name = f"model-{number:05}-of-{smol.LAYERS + 1:05}.safetensors"
                save_file(_as_stored(shard), folder / name, metadata={"format": "pt"})
                weight_map |= dict.fromkeys(shard, name)
    except SafetensorError as error:
        raise StartupError(
            f"Cannot build the demo model from {source.folder} in {folder}: {error}."
        ) from None

    (folder / WEIGHT_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in CARRIED_FILES:
        shutil.copyfile(source.require(name), folder / name)


def _shards(weights: Any, config: ModelConfig, tokens: list[int]) -> Iterator[rewrite.Tensors]:
    ends = {name: weights.get_tensor(name) for name in ("model.embed_tokens.weight", "model.norm.weight")}
    residual = ends["model.embed_tokens.weight"][tokens].float()
    yield ends

    names, generator = weights.keys(), torch.Generator().manual_seed(0)
    for number in range(config.layers):
        prefix = f"model.layers.{number}."
        layer = {
            name.removeprefix(prefix).removesuffix(".weight"): weights.get_tensor(name).float()
            for name in names
            if name.startswith(prefix)
        }
        tensors = rewrite.norms(layer) | rewrite.attention(layer)
        if config.owns_indexer[number]:
            tensors |= rewrite.indexer(layer, smol.attention_input(layer, residual))
        tensors |= (
            rewrite.experts(layer, generator) if config.has_experts[number] else rewrite.dense_mlp(layer)
        )
        yield {prefix + name: tensor for name, tensor in tensors.items()}
        residual = smol.run_layer(layer, residual)


def _as_stored(tensors: rewrite.Tensors) -> rewrite.Tensors:
    return {
        name: tensor.to(torch.float32 if name.endswith("correction_bias") else torch.bfloat16).contiguous()
        for name, tensor in tensors.items()
    }
