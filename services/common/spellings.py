"""The bytes that each token spells, for detok's text and the worker's grammars."""

import codecs
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import orjson

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.formats import TAGS
from fourstroke.common.tokenizer_files import find_steps, list_tokens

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


def read_spellings(checkpoint: Checkpoint, as_text: Collection[str] = TAGS) -> Spellings:
    """`as_text` are never special: fine-tunes often mark the tags so, which parsers and grammars must see."""
    path = checkpoint.require("tokenizer.json")
    described = checkpoint.tokenizer_files.describe()
    try:
        tokens = list_tokens(described)
        added = described["added_tokens"]
        special = frozenset(t["id"] for t in added if t["special"] and t["content"] not in as_text)
        decoder = described.get("decoder")
        inner = list(map(speller(decoder), tokens))
        first = inner if find_steps(decoder, "ByteLevel") else list(map(speller(decoder, first=True), tokens))
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise StartupError(f"{path} does not describe a tokenizer: {error!r}.") from None
    return Spellings(inner, first, special)


def speller(decoder: dict[str, Any] | None, first: bool = False) -> Callable[[str], bytes]:
    """From a token, as tokenizer.json writes it, to its bytes. `decoder` is that file's entry."""
    if find_steps(decoder, "ByteLevel"):
        return _spell_byte_level
    # Ask the tokenizer's own decoder what it writes for the token between two others.
    decode, before = _load_decoder(decoder), [] if first else ["a"]
    head, tail = len(before), len(decode(["a", "a"])) - 1

    def spell(token: str) -> bytes:
        text = decode([*before, token, "a"])[head:-tail] if token else ""
        fallback = _FALLBACK_TOKEN.fullmatch(token) if text == "\ufffd" else None
        return bytes.fromhex(fallback[1]) if fallback else text.encode()

    return spell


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
