"""A checkpoint's tensors under the names that the models use, however a tool chose to store them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.safetensors_header import EMBEDDING, HEAD, TensorPlace
from fourstroke.worker.config.shard_spec import TensorSlice
from fourstroke.worker.loader.safetensors_file import SafetensorsFile

SCALE_SUFFIX = "_scale_inv"  # of FP8 weights
_FUSED = re.compile(rf"(.+\.experts)\.(gate_up|down)_proj({SCALE_SUFFIX})?")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a shard, or one expert's rows in a tensor that holds all of a layer's experts."""

    file: SafetensorsFile
    name: str  # in the shard
    expert: int | None = None
    rows: range = range(0)

    @property
    def place(self) -> TensorPlace:
        whole = self.file.places[self.name]
        if self.expert is None:
            return whole
        experts, rows, columns = whole.shape
        row_bytes = (whole.end - whole.start) // (experts * rows)
        start = whole.start + (self.expert * rows + self.rows.start) * row_bytes
        end = start + len(self.rows) * row_bytes
        return whole._replace(shape=[len(self.rows), columns], start=start, end=end)

    def get_shape(self) -> list[int]:
        return self.place.shape

    def get_dtype(self) -> str:
        return self.place.dtype

    def read(self, cut: TensorSlice | None = None) -> Tensor:
        if self.expert is None:
            return self.file.read(self.name, cut)
        rows, columns = cut or map(range, self.place.shape)
        own = range(self.expert, self.expert + 1), self.rows[rows.start : rows.stop], columns
        return self.file.read(self.name, own)[0]


def list_tensors(files: Iterable[SafetensorsFile], config: ModelConfig) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for stored_name in file.places:
            for name, tensor in _unfuse(StoredTensor(file, stored_name), config):
                first = tensors.setdefault(name, tensor)
                if first is not tensor and not first.place.holds_the_same_as(tensor.place):
                    raise StartupError(
                        f"The checkpoint has two different tensors for {name}: {first.name} in "
                        f"{first.place.path.name} and {tensor.name} in {tensor.place.path.name}."
                    )
    if config.tied_embeddings and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors[HEAD])  # tools differ in which of the two names they keep
    return tensors


def _unfuse(tensor: StoredTensor, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    """transformers 5 holds experts as [experts, out, in], with the rows of gate above those of up."""
    fused, shape = _FUSED.fullmatch(tensor.name), tensor.get_shape()
    if not fused or len(shape) != 3 or 0 in shape:
        yield tensor.name, tensor
        return
    prefix, parts, suffix = fused[1], fused[2].split("_"), fused[3] or ""
    fp8 = config.quantization.fp8
    ragged = config.experts and fp8 and config.experts.width % fp8.rows
    if suffix and len(parts) > 1 and ragged:
        raise StartupError(f"{tensor.name} has scales that gate and up share; save the experts unfused.")
    rows = -(-shape[1] // len(parts))
    for expert in range(shape[0]):
        for number, part in enumerate(parts):
            own = replace(tensor, expert=expert, rows=range(shape[1])[number * rows : (number + 1) * rows])
            yield f"{prefix}.{expert}.{part}_proj.weight{suffix}", own
