"""One safetensors file, from which a slice of a tensor can be read without the rest."""

import mmap
import struct
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.parallel.share import Cut

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
HEADER_LENGTH = struct.Struct("<Q")


class Shard:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        """It stays open until `stack` closes."""
        self._path = path
        try:
            # Mapped pages would stay resident beside the kernels' own copy.
            self._file: Any = stack.enter_context(safe_open(path, "pt", backend="pread"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from None

    def names(self) -> list[str]:
        return list(self._file.keys())

    def describe(self, name: str) -> Any:
        """Has `get_shape` and `get_dtype`."""
        return self._file.get_slice(name)

    def read(self, name: str, cut: Cut | None = None) -> Tensor:
        stored = self.describe(name)
        if cut is None or list(map(len, cut)) == stored.get_shape():
            whole: Tensor = self._file.get_tensor(name)
            return whole
        dtype = DTYPES[stored.get_dtype()]
        own = torch.empty(*map(len, cut), dtype=dtype)
        self._copy(name, stored.get_shape(), cut, own.view(torch.uint8).numpy().view(f"u{dtype.itemsize}"))
        return own

    def _copy(self, name: str, shape: list[int], cut: Cut, words: np.ndarray[Any, Any]) -> None:
        """Maps just this tensor, and only meanwhile. Pages outside the slice are never touched."""
        start, end = self._places[name]
        skipped = start % mmap.ALLOCATIONGRANULARITY
        with (
            self._path.open("rb") as file,
            mmap.mmap(
                file.fileno(), end - start + skipped, access=mmap.ACCESS_READ, offset=start - skipped
            ) as view,
        ):
            runs = tuple(slice(run.start, run.stop) for run in cut)
            words[...] = np.frombuffer(view, words.dtype, offset=skipped).reshape(shape)[runs]

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        """Where each tensor's bytes lie. The library has checked the header, but keeps these to itself."""
        with self._path.open("rb") as file:
            [length] = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
            header = orjson.loads(file.read(length))
        header.pop("__metadata__", None)
        first = HEADER_LENGTH.size + length
        return {
            name: (first + entry["data_offsets"][0], first + entry["data_offsets"][1])
            for name, entry in header.items()
        }
