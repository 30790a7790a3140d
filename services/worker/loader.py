"""Reads safetensors, after checking every name and shape against what the config implies."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fourstroke.common.errors import StartupError
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.models.tensors import Shapes
from fourstroke.worker.parallel.share import Cut, Share, scale_block
from fourstroke.worker.shard import Shard
from fourstroke.worker.weights import Weight

SCALE_SUFFIX = "_scale_inv"  # despite the name, codes are multiplied by it
PLAIN_DTYPES = ("BF16", "F16", "F32")
NAMES_SHOWN = 5


class CheckpointWeights:
    def __init__(
        self, files: dict[str, Shard], share: Share, expected: Shapes, progress: "tqdm[Any]"
    ) -> None:
        self._files = files  # of each tensor
        self._share = share
        self._shapes = expected
        self._unread = set(expected)
        self._progress = progress

    def vector(self, name: str) -> Tensor:
        tensor = self._files[name].read(name, self._cut(name))
        if name in self._unread:
            self._unread.remove(name)
            self._progress.update(tensor.numel())
        return tensor

    def matrix(self, module: str) -> Weight:
        name, stored_block = f"{module}.weight", self._share.config.fp8_block
        if stored_block is None or name + SCALE_SUFFIX not in self._files:
            return Weight(self.vector(name))
        cut = self._cut(name)
        block = scale_block(cut, self._shapes[name], stored_block)
        rows, columns = (
            np.arange(run.start, run.stop, step) // stored
            for run, step, stored in zip(cut, block, stored_block, strict=True)
        )
        scales = self._files[name + SCALE_SUFFIX].read(name + SCALE_SUFFIX).float().numpy()
        return Weight(self.vector(name), torch.from_numpy(scales[np.ix_(rows, columns)]), block)

    def _cut(self, name: str) -> Cut:
        cut = self._share.cut(name, self._shapes[name])
        assert cut is not None, f"{name} belongs to other ranks."
        return cut


@contextmanager
def open_weights(paths: Sequence[Path], share: Share, expected: Shapes) -> Iterator[CheckpointWeights]:
    """Every rank checks the whole checkpoint, and reads only its share."""
    with ExitStack() as stack:
        files: dict[str, Shard] = {}
        for path in paths:
            shard = Shard(path, stack)
            files |= dict.fromkeys(shard.names(), shard)
        verify({name: shard.describe(name) for name, shard in files.items()}, share.config, expected)
        cuts = (share.cut(name, shape) for name, shape in expected.items())
        total = sum(math.prod(map(len, cut)) for cut in cuts if cut)
        quiet: dict[str, Any] = {"disable": True} if share.rank else {}
        progress = stack.enter_context(
            tqdm(desc="Loading weights", total=total, unit=" parameters", unit_scale=True, **quiet)
        )
        yield CheckpointWeights(files, share, expected, progress)


def verify(stored: dict[str, Any], config: ModelConfig, expected: Shapes) -> None:
    expected = expected | _expected_scales(stored, config, expected)
    present = [name for name in expected if name in stored]
    _refuse("lacks tensors", [name for name in expected if name not in stored])
    _refuse(
        "has unexpected tensors",
        [name for name in stored if name not in expected and not _unused(name, config)],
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


def _unused(name: str, config: ModelConfig) -> bool:
    """The draft (MTP) layers follow the main ones. Embedding and head may be stored more than once."""
    if name.endswith(".rotary_emb.inv_freq"):  # older Llama checkpoints store what the config implies
        return True
    if layer := re.match(r"model\.layers\.(\d+)\.", name):
        is_copy = name.endswith((".embed_tokens.weight", ".shared_head.head.weight"))
        first = config.main_layers if is_copy else config.layers
        return first <= int(layer[1]) < config.main_layers + config.draft_layers
    return name == "lm_head.weight" and config.tied_embeddings


def _refuse(problem: str, names: Collection[str]) -> None:
    if names:
        more = f"; and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        raise StartupError(f"The checkpoint {problem}: {'; '.join(list(names)[:NAMES_SHOWN])}{more}.")
