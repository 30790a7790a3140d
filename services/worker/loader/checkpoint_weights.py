"""Reads safetensors, after checking every name and shape against what the config implies."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.safetensors_header import EMBEDDING, HEAD
from fourstroke.worker.config.shard_spec import ShardSpec, TensorSlice, scale_block
from fourstroke.worker.config.tensors import Shapes, indexer_tensors
from fourstroke.worker.kernels.weights import Weight
from fourstroke.worker.loader.damage import check_file_ends, check_scales, check_values
from fourstroke.worker.loader.read_ahead import ReadAhead
from fourstroke.worker.loader.safetensors_file import DTYPES, SafetensorsFile
from fourstroke.worker.loader.stored import SCALE_SUFFIX, StoredTensor, list_tensors

PLAIN_DTYPES = ("BF16", "F16", "F32")
NAMES_SHOWN = 5


class CheckpointWeights:
    def __init__(self, stored: dict[str, StoredTensor], shard: ShardSpec, expected: Shapes) -> None:
        self._stored = stored
        self._shard = shard
        self._shapes = expected
        cuts = {name: shard.cut(name, expected[name]) for name in sorted(expected, key=_is_read_last)}
        self._unread = {name: math.prod(map(len, cut)) for name, cut in cuts.items() if cut}  # values
        sizes = {
            name: count * DTYPES[stored[name].get_dtype()].itemsize for name, count in self._unread.items()
        }
        self._ahead = ReadAhead(self._load, sizes)
        quiet: dict[str, Any] = {"disable": True} if shard.rank else {}
        total = sum(self._unread.values())
        self._progress = tqdm(
            desc="Loading weights", total=total, unit=" parameters", unit_scale=True, **quiet
        )

    def vector(self, name: str) -> Tensor:
        return self._take(name).values

    def matrix(self, module: str) -> Weight:
        return self._take(f"{module}.weight")

    def close(self) -> None:
        self._ahead.close()
        self._progress.close()

    def _take(self, name: str) -> Weight:
        weight = self._ahead.take(name)
        self._progress.update(self._unread.pop(name, 0))
        return weight

    def _load(self, name: str) -> Weight:
        """Reads and checks one tensor, with its scales. It runs on any thread."""
        cut, stored_block = self._cut(name), self._shard.config.fp8_block
        values = self._stored[name].read(cut)
        check_values(name, self._stored[name], values)
        if stored_block is None or name + SCALE_SUFFIX not in self._stored:
            return Weight(values)
        block = scale_block(cut, self._shapes[name], stored_block)
        rows, columns = (
            np.arange(run.start, run.stop, step) // stored
            for run, step, stored in zip(cut, block, stored_block, strict=True)
        )
        stored_scales = self._stored[name + SCALE_SUFFIX]
        scales = stored_scales.read().float()
        check_values(name + SCALE_SUFFIX, stored_scales, scales)
        weight = Weight(values, torch.from_numpy(scales.numpy()[np.ix_(rows, columns)]), block)
        check_scales(name + SCALE_SUFFIX, stored_scales, weight)
        return weight

    def _cut(self, name: str) -> TensorSlice:
        cut = self._shard.cut(name, self._shapes[name])
        assert cut is not None, f"{name} belongs to other ranks."
        return cut


def _is_read_last(name: str) -> bool:
    return name != EMBEDDING and not name.startswith("model.layers.")


@contextmanager
def open_weights(
    paths: Sequence[Path], shard: ShardSpec, expected: Shapes, plain_tokens: int = 1
) -> Iterator[CheckpointWeights]:
    """Every rank checks the whole checkpoint's layout, and reads and checks the values of only its shard.

    Rows of the embedding and the head from `plain_tokens` on may be padding.
    """
    stored = list_tensors(map(SafetensorsFile, paths), shard.config)
    verify(stored, shard.config, expected)
    used = {name: stored[name] for name in stored if name.removesuffix(SCALE_SUFFIX) in expected}
    check_file_ends(used, plain_tokens)
    with closing(CheckpointWeights(stored, shard, expected)) as weights:
        yield weights


def verify(stored: dict[str, Any], config: ModelConfig, expected: Shapes) -> None:
    expected = expected | _expected_scales(stored, config, expected)
    present = [name for name in expected if name in stored]
    _refuse("lacks tensors", [name for name in expected if name not in stored])
    _refuse(
        "has unexpected tensors",
        [name for name in stored if name not in expected and not _unused(name, config, stored)],
    )
    _refuse(
        "has tensors of the wrong shape",
        [
            f"{name} is {stored[name].get_shape()}, expected {list(expected[name])}"
            for name in present
            if tuple(stored[name].get_shape()) != expected[name]
        ],
    )
    _refuse(
        "has tensors of an unsupported type",
        [
            f"{name} is {stored[name].get_dtype()}"
            for name in present
            if stored[name].get_dtype() not in PLAIN_DTYPES and name + SCALE_SUFFIX not in expected
        ],
    )


def _expected_scales(stored: dict[str, Any], config: ModelConfig, expected: Shapes) -> Shapes:
    """The stored type says which matrices are FP8: the config's list of exceptions is unreliable."""
    if config.fp8_block is None:
        return {}
    return {
        name + SCALE_SUFFIX: tuple(
            -(-size // step) for size, step in zip(shape, config.fp8_block, strict=True)
        )
        for name, shape in expected.items()
        if len(shape) == 2 and name in stored and stored[name].get_dtype() == "F8_E4M3"
    }


def _unused(name: str, config: ModelConfig, stored: Collection[str]) -> bool:
    """The draft (MTP) layers follow the main ones. Embedding and head may be stored more than once."""
    if name.endswith(".rotary_emb.inv_freq"):  # older Llama checkpoints store what the config implies
        return True
    if not (layer := re.match(r"model\.layers\.(\d+)\.", name)):
        return name == HEAD and config.tied_embeddings
    prefix, number = layer[0], int(layer[1])
    if number >= config.main_layers:
        is_draft = number < config.main_layers + config.draft_layers or f"{prefix}eh_proj.weight" in stored
        is_copy = name.endswith((".embed_tokens.weight", ".shared_head.head.weight"))
        return is_draft and (is_copy or number >= config.layers)
    if config.indexer is None or config.owns_indexer[number]:
        return False
    # Sharing can be switched on for a checkpoint that stores a whole indexer in every layer.
    indexer = [f"{prefix}self_attn.indexer.{part}" for part in indexer_tensors(config)]
    return name.removesuffix(SCALE_SUFFIX) in indexer and all(part in stored for part in indexer)


def _refuse(problem: str, names: Collection[str]) -> None:
    if names:
        more = f"; and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        raise StartupError(f"The checkpoint {problem}: {'; '.join(list(names)[:NAMES_SHOWN])}{more}.")
