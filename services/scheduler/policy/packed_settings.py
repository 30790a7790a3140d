"""A request's settings as bytes. Parsed, its lists and maps would take ten times the memory."""

from typing import NamedTuple

from fourstroke.v1.request_pb2 import Request


class PackedSettings(NamedTuple):
    """All but the prompt. Parsing both parts together merges them."""

    own: bytes
    common: bytes  # what the prompts and choices of one call have alike, and so keep once

    def unpack(self) -> Request:
        return Request.FromString(self.common + self.own)


def pack_settings(request: Request, neighbour: PackedSettings | None) -> PackedSettings:
    own, rest = (
        Request(id=request.id, max_tokens=request.max_tokens, cache_salt=request.cache_salt),
        Request(),
    )
    rest.CopyFrom(request)
    for name in ("id", "max_tokens", "cache_salt", "prompt"):
        rest.ClearField(name)
    if request.HasField("sampling"):
        own.sampling.seed, own.sampling.choice = request.sampling.seed, request.sampling.choice
        rest.sampling.seed = rest.sampling.choice = 0
    common = rest.SerializeToString()
    if neighbour and neighbour.common == common:
        common = neighbour.common
    return PackedSettings(own.SerializeToString(), common)
