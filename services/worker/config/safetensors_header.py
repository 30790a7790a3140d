"""Where a safetensors file keeps each tensor, and what its bytes alone can tell. Needs no torch."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson
from safetensors import SafetensorError, safe_open

from fourstroke.common.errors import StartupError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
HEADER_LENGTH = struct.Struct("<Q")
_CHUNK_BYTES = 1 << 20


class TensorPlace(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int  # bytes from the start of the file
    end: int

    def holds_the_same_as(self, other: "TensorPlace") -> bool:
        alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return alike and all(map(bytes.__eq__, self._chunks(), other._chunks()))

    def _chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(self.start, self.end, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.end - done))


def read_places(path: Path) -> dict[str, TensorPlace]:
    """The library checks the header, but keeps the offsets to itself."""
    try:
        with safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
            [length] = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
            header = orjson.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}.") from None
    header.pop("__metadata__", None)
    first = HEADER_LENGTH.size + length
    return {
        name: TensorPlace(path, entry["dtype"], entry["shape"], *(first + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }


def stores_own_head(paths: Sequence[Path]) -> bool:
    """Whether the files hold a head that is no copy of the embedding."""
    places = {name: place for path in paths for name, place in read_places(path).items()}
    if EMBEDDING in places and f"{HEAD}_scale" in places:  # a quantised head
        return True
    if EMBEDDING not in places or HEAD not in places or len(places[HEAD].shape) != 2:
        return False
    return not places[HEAD].holds_the_same_as(places[EMBEDDING])
