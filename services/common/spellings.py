"""The bytes that each token spells, for detok's text and the worker's grammars."""

import codecs
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_ALPHABET = {byte: chr(byte) for byte in _VISIBLE} | {b: chr(0x100 + n) for n, b in enumerate(_INVISIBLE)}
_BYTE_OF = {ord(letter): byte for byte, letter in _ALPHABET.items()}
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Spellings(NamedTuple):
    inner: list[bytes]  # by id; empty for an id that has no token
    first: list[bytes]  # as the first token of a text, where SentencePiece and its like drop a space
    special: frozenset[int]


def read_spellings(checkpoint: Checkpoint) -> Spellings:
    path = checkpoint.require("tokenizer.json")
    described = checkpoint.read_json("tokenizer.json")
    try:
        tokens = _list_tokens(described)
        special = frozenset(token["id"] for token in described.get("added_tokens", ()) if token["special"])
        decoder = described.get("decoder")
        inner = list(map(speller(decoder), tokens))
        first = inner if _is_byte_level(decoder) else list(map(speller(decoder, first=True), tokens))
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise StartupError(f"{path} does not describe a tokenizer: {error!r}.") from None
    return Spellings(inner, first, special)


def speller(decoder: dict[str, Any] | None, first: bool = False) -> Callable[[str], bytes]:
    """From a token, as tokenizer.json writes it, to its bytes. `decoder` is that file's entry."""
    if _is_byte_level(decoder):
        return _spell_byte_level
    # Ask the tokenizer's own decoder what it writes for the token between two others.
    decode, before = _load_decoder(decoder), [] if first else ["a"]
    head, tail = len(before), len(decode(["a", "a"])) - 1

    def spell(token: str) -> bytes:
        text = decode([*before, token, "a"])[head:-tail] if token else ""
        fallback = _FALLBACK_TOKEN.fullmatch(token) if text == "\ufffd" else None
        return bytes.fromhex(fallback[1]) if fallback else text.encode()

    return spell


def _list_tokens(described: dict[str, Any]) -> list[str]:
    """Each id's token; empty for an id that has none."""
    vocabulary = described["model"]["vocab"]
    if isinstance(vocabulary, dict):
        by_id = {token_id: token for token, token_id in vocabulary.items()}
    else:
        by_id = {token_id: token for token_id, (token, _score) in enumerate(vocabulary)}
    by_id.update((token["id"], token["content"]) for token in described.get("added_tokens", ()))
    return [by_id.get(token_id, "") for token_id in range(max(by_id) + 1)]


def _is_byte_level(decoder: dict[str, Any] | None) -> bool:
    if decoder is None:
        return False
    return decoder["type"] == "ByteLevel" or any(map(_is_byte_level, decoder.get("decoders", ())))


def _spell_byte_level(token: str) -> bytes:
    try:
        return codecs.charmap_encode(token, "strict", _BYTE_OF)[0]
    except UnicodeEncodeError:  # an added token, written as plain text
        return token.encode()


def _load_decoder(decoder: dict[str, Any] | None) -> Callable[[list[str]], str]:
    if decoder is None:
        return " ".join
    from tokenizers import Tokenizer

    empty_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    tokenizer = Tokenizer.from_str(orjson.dumps({"model": empty_model, "decoder": decoder}).decode())
    decode: Callable[[list[str]], str] = tokenizer.decoder.decode
    return decode
