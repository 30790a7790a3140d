"""Fingerprints that keep the services of one model from working with those of another."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import orjson

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.v1.identity_pb2 import Identity

PROTOCOL = 1  # rises only with a change to the protos that older services would misread
_PARTS = {
    "protocol": "protocol version",
    "config": "model config",
    "tokenizer": "tokenizer",
    "weights": "model weights",
}
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identify(checkpoint: Checkpoint) -> Identity:
    return Identity(
        protocol=PROTOCOL,
        config=_digest([orjson.dumps(checkpoint.config, option=orjson.OPT_SORT_KEYS)]),
        tokenizer=_digest([checkpoint.require("tokenizer.json").read_bytes()]),
    )


def fingerprint_weights(paths: Iterable[Path]) -> str:
    """Evenly spaced samples tell two trainings apart without reading hundreds of gigabytes."""
    return _digest(sample for path in paths for sample in _samples(path))


def mismatch(ours: Identity, theirs: Identity, us: str, them: str) -> str | None:
    """A sentence that names what differs, among the parts that both sides know."""
    differences = [
        f"{words} ({getattr(theirs, part)} against {getattr(ours, part)})"
        for part, words in _PARTS.items()
        if getattr(ours, part) and getattr(theirs, part) and getattr(ours, part) != getattr(theirs, part)
    ]
    return f"{them} differs from {us} in its {' and '.join(differences)}." if differences else None


def without_weights(identity: Identity) -> Identity:
    """What gateways and detoks know of a model, and so what cannot change under them."""
    return Identity(protocol=identity.protocol, config=identity.config, tokenizer=identity.tokenizer)


def _samples(path: Path) -> Iterable[bytes]:
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            yield file.read(_SAMPLE_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
