"""Reads safetensors, after checking every name and shape against what the config implies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from fourstroke.worker.config.safetensors_header import EMBEDDING
from fourstroke.worker.config.shard_spec import ShardSpec, TensorSlice
from fourstroke.worker.config.tensors import Shapes
from fourstroke.worker.config.weight_formats.base import WeightFormat
from fourstroke.worker.kernels.weights import Weight
from fourstroke.worker.loader.damage import check_file_ends, check_scales, check_values
from fourstroke.worker.loader.layout import verify
from fourstroke.worker.loader.read_ahead import ReadAhead
from fourstroke.worker.loader.safetensors_file import DTYPES, SafetensorsFile
from fourstroke.worker.loader.stored import StoredTensor, list_tensors


class CheckpointWeights:
    def __init__(
        self,
        stored: dict[str, StoredTensor],
        formats: dict[str, WeightFormat],
        shard: ShardSpec,
        expected: Shapes,
    ) -> None:
        self._stored = stored
        self._formats = formats
        self._shard = shard
        self._shapes = expected
        cuts = {name: shard.cut(name, expected[name]) for name in sorted(expected, key=_is_read_last)}
        self._unread = {name: math.prod(map(len, cut)) for name, cut in cuts.items() if cut}  # values
        sizes = {name: count * self._bits(name) // 8 for name, count in self._unread.items()}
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
        cut = self._cut(name)
        if (weight_format := self._formats.get(name)) is None:
            return Weight(self._read(name, cut))
        module, words = name.removesuffix("weight"), weight_format.whole_words(cut)
        encoded = weight_format.read(
            lambda suffix, own=None: self._read(module + suffix, own), self._shapes[name], words
        )
        weight, scales = Weight.of(weight_format.code, encoded), module + weight_format.scales_suffix
        check_scales(scales, self._stored[scales], weight)
        if words == cut:
            return weight
        skipped = cut[1].start - words[1].start
        return Weight(weight.dense()[:, skipped : skipped + len(cut[1])].contiguous())

    def _read(self, name: str, cut: TensorSlice | None) -> Tensor:
        values = self._stored[name].read(cut)
        check_values(name, self._stored[name], values)
        return values

    def _bits(self, name: str) -> int:
        if weight_format := self._formats.get(name):
            return weight_format.code.bits
        return 8 * DTYPES[self._stored[name].get_dtype()].itemsize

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
    layout = verify(stored, shard.config, expected)
    check_file_ends({name: stored[name] for name in layout.read}, plain_tokens)
    with closing(CheckpointWeights(stored, layout.formats, shard, expected)) as weights:
        yield weights
