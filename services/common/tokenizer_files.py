"""tokenizer.json, completed by the files beside it as transformers completes it."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fourstroke.common.errors import StartupError

if TYPE_CHECKING:
    from fourstroke.common.checkpoint import Checkpoint

Json = dict[str, Any]

MAIN, CONFIG = "tokenizer.json", "tokenizer_config.json"
NAMES, ADDITIONS = "special_tokens_map.json", "added_tokens.json"
_FLAGS = ("special", "single_word", "lstrip", "rstrip", "normalized")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_IMPLIED_NAMES = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
}


class TokenizerFiles:
    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.tokenizer_config
        # transformers reads the two older files only when the config has no list of added tokens.
        self._is_older = "added_tokens_decoder" not in self._config
        beside = (checkpoint.tokenizer or checkpoint).config
        named = self._config.get("tokenizer_class") or beside.get("tokenizer_class")
        self.kind = str(named).removesuffix("Fast")

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and their like, which templates use as variables."""
        named = _IMPLIED_NAMES.get(self.kind, {}) | self._stated_names
        return {name: text for name, token in named.items() if (text := _spelling(token))}

    def describe(self) -> Json:
        """In the form of tokenizer.json. It is large, so nothing keeps it."""
        path = self._checkpoint.require(MAIN)
        described = self._checkpoint.read_json(MAIN)
        try:
            self._refuse_unsupported(described)
            described["added_tokens"] = self._added_tokens(described)
            self._place_spaces(described)
            if described["model"].get("dropout"):
                described["model"]["dropout"] = None  # it splits words at random, which only training wants
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(f"{path} does not describe a tokenizer, with its config: {error!r}.") from None
        return described

    @cached_property
    def _fields(self) -> Json:
        return self._config | (self._checkpoint.read_json(NAMES) if self._is_older else {})

    @cached_property
    def _stated_names(self) -> Json:
        named = {name: token for name, token in self._fields.items() if name.endswith("_token")}
        for field in _TOKEN_LISTS:
            if isinstance(self._fields.get(field), dict):
                named |= self._fields[field]
        return named

    def _refuse_unsupported(self, described: Json) -> None:
        refused = ["split_special_tokens"]
        forced = self._config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
        if forced or "merges" not in described["model"]:
            refused.append("clean_up_tokenization_spaces")
        for name in refused:
            if self._config.get(name):
                raise StartupError(f"{CONFIG} sets {name}, which is not supported.")

    def _added_tokens(self, described: Json) -> list[Json]:
        tokens = list_tokens(described)
        ids = {text: token_id for token_id, text in enumerate(tokens)}
        added = {token["content"]: token for token in described.get("added_tokens") or ()}

        def add(file: str, token: Json) -> None:
            text = token["content"]
            token_id = ids.setdefault(text, len(tokens))
            if (stated := token.get("id", token_id)) != token_id:
                clash = f"has {tokens[stated]!r} there" if 0 <= stated < len(tokens) else "has no such id"
                raise StartupError(f"{file} gives {text!r} the id {stated}, but {MAIN} {clash}.")
            if token_id == len(tokens):
                tokens.append(text)
            flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
            flags["normalized"] = bool(token.get("normalized", not flags["special"]))
            added[text] = {"id": token_id, "content": text, **flags}

        specials = {text: token for token in self._special_tokens() if (text := _spelling(token))}
        if self._is_older:
            for text, token_id in sorted(self._checkpoint.read_json(ADDITIONS).items(), key=lambda t: t[1]):
                if added.get(text, {}).get("id") != token_id:
                    add(ADDITIONS, {"id": token_id, "content": text, "special": text in specials})
        listed = self._config.get("added_tokens_decoder") or {}
        for key in sorted(listed, key=int):
            add(CONFIG, listed[key] | {"id": int(key)})
        implied = {text: text for text in self.named_tokens.values() if text in ids}
        for text, token in (implied | specials).items():
            if text not in added:
                add(CONFIG, (token if isinstance(token, dict) else {"content": text}) | {"special": True})
        return sorted(added.values(), key=lambda token: token["id"])

    def _special_tokens(self) -> Iterator[Any]:
        yield from self._stated_names.values()
        for fields in (self._config, self._fields):
            for field in _TOKEN_LISTS:
                if isinstance(fields.get(field), list):
                    yield from fields[field]

    def _place_spaces(self, described: Json) -> None:
        """For these classes the config, not tokenizer.json, says where a space is put before text."""
        wanted = self._config.get("add_prefix_space")
        byte_level = find_steps(described.get("pre_tokenizer"), "ByteLevel")
        if self.kind in ("GPT2Tokenizer", "Qwen2Tokenizer") and wanted is not None:
            for step in byte_level:
                step["add_prefix_space"] = bool(wanted)
        elif self.kind == "LlamaTokenizer" and described["model"].get("byte_fallback") and not byte_level:
            scheme = "never" if wanted is False else "always" if self._config.get("legacy") else "first"
            steps: list[Json] = [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
            ]
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            decoder = {"type": "Sequence", "decoders": steps}
            described.update(normalizer=None, pre_tokenizer=spaces, decoder=decoder)


def list_tokens(described: Json) -> list[str]:
    """Each id's token; empty for an id that has none."""
    vocabulary = described["model"]["vocab"]
    if isinstance(vocabulary, dict):
        by_id = {token_id: token for token, token_id in vocabulary.items()}
    else:
        by_id = {token_id: token for token_id, (token, _score) in enumerate(vocabulary)}
    by_id.update((token["id"], token["content"]) for token in described.get("added_tokens") or ())
    return [by_id.get(token_id, "") for token_id in range(max(by_id) + 1)]


def find_steps(stage: Json | None, kind: str) -> list[Json]:
    """The steps of one type in a pre-tokenizer or a decoder, which may be a sequence of steps."""
    if stage is None:
        return []
    inner = stage.get("pretokenizers") or stage.get("decoders") or ()
    return [stage] if stage["type"] == kind else [step for each in inner for step in find_steps(each, kind)]


def _spelling(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
