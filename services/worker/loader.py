"""Reads safetensors, after checking every name and shape against what the config implies."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from fourstroke.common.errors import StartupError
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.models.tensors import Shapes
from fourstroke.worker.weights import Weight

SCALE_SUFFIX = "_scale_inv"  # despite the name, codes are multiplied by it
PLAIN_DTYPES = ("BF16", "F16", "F32")
NAMES_SHOWN = 5


class CheckpointWeights:
    def __init__(
        self, files: dict[str, Any], config: ModelConfig, expected: Shapes, progress: "tqdm[Any]"
    ) -> None:
        self._files = files  # the open file of each tensor
        self._block = config.fp8_block
        self._unread = set(expected)
        self._progress = progress

    def vector(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        if name in self._unread:
            self._unread.remove(name)
            self._progress.update(tensor.numel())
        return tensor

    def matrix(self, module: str) -> Weight:
        name = f"{module}.weight"
        if self._block and name + SCALE_SUFFIX in self._files:
            return Weight(self.vector(name), self.vector(name + SCALE_SUFFIX).float(), self._block)
        return Weight(self.vector(name))


@contextmanager
def open_weights(paths: Sequence[Path], config: ModelConfig, expected: Shapes) -> Iterator[CheckpointWeights]:
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in paths:
            try:
                # Mapped pages would stay resident beside the kernels' own copy.
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {path}: {error}.") from None
            files |= dict.fromkeys(file.keys(), file)
        _verify({name: file.get_slice(name) for name, file in files.items()}, config, expected)
        total = sum(map(math.prod, expected.values()))
        progress = stack.enter_context(
            tqdm(desc="Loading weights", total=total, unit=" parameters", unit_scale=True)
        )
        yield CheckpointWeights(files, config, expected, progress)


def _verify(stored: dict[str, Any], config: ModelConfig, expected: Shapes) -> None:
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
