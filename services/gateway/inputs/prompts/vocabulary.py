"""Text to token ids and back. The caller says which special tokens are meant; no other text becomes one."""

import re
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy

from tokenizers import Tokenizer

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.common.spellings import speller
from fourstroke.common.tokenizer_files import Json, find_steps
from fourstroke.gateway.inputs.prompts.slicing import SLICE_CHARACTERS, Unbroken, slice_text
from fourstroke.gateway.inputs.prompts.token_cache import TokenCache

Segment = str | int  # plain text, or the id of a special token

# Tokenizers' patterns go back over a run of white space, and give up with a panic on millions.
MOST_BLANKS = 1 << 19


class TooManyTokens(Exception):
    def __init__(self, count: int) -> None:
        self.count = count  # an estimate, if the text is far past the limit


class Untokenizable(Exception):
    """Its message goes on from the name of the field that holds the text."""


class PromptVocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        described = checkpoint.tokenizer_files.describe()
        self._tokenizer = tokenizer = _load_plain(checkpoint, described)
        # SentencePiece may put its space only before the whole text. What follows a special token has none.
        self._inner: Tokenizer | None = None
        for step in find_steps(described.get("pre_tokenizer"), "Metaspace"):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"] = "never"
                self._inner = _load_plain(checkpoint, described)
        self._added = tokenizer.get_added_tokens_decoder()
        self._spell = speller(described.get("decoder"))
        self.size: int = checkpoint.config.get("vocab_size") or tokenizer.get_vocab_size()
        self.outgrows_model = tokenizer.get_vocab_size() > self.size  # tokens were added, but no weights
        self.specials: dict[str, int] = {}  # the tokens that only the server may write, by their names
        self.reserve([token for token, added in self._added.items() if added.special])

        self.opening, self.closing = self._frame(checkpoint)

    def reserve(self, tokens: Collection[int]) -> None:
        """From now on text spells out these added tokens, whatever the tokenizer's files call them."""
        plain = [copy(self._added[token]) for token in tokens if not self.is_special(token)]
        for added in plain:
            added.special = True
        for tokenizer in filter(None, (self._tokenizer, self._inner)) if plain else ():
            tokenizer.add_special_tokens(plain)
        self.specials |= {self._added[token].content: token for token in tokens}
        self._reserved = frozenset(self.specials.values())
        longest_first = sorted(self.specials, key=len, reverse=True)
        self.special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._cache, self._inner_cache = TokenCache(self._encode_plain), TokenCache(self._encode_inner)

    def find_specials(self, text: str) -> list[Segment]:
        """A raw prompt, in which every spelling of a special token means that token."""
        _check_length(text)
        segments: list[Segment] = []
        done = 0
        for match in self.special_pattern.finditer(text):
            segments += [text[done : match.start()], self.specials[match[0]]]
            done = match.end()
        return [*segments, text[done:]]

    def encode(
        self, segments: Sequence[Segment], limit: int, *, framed: bool = False, salt: str = ""
    ) -> "array[int]":
        """`framed` adds the tokenizer's frame, such as BOS. Raises TooManyTokens or Untokenizable."""
        for text in segments:
            if isinstance(text, str):
                _check_length(text)
        length, read = sum(len(each) if isinstance(each, str) else 1 for each in segments), 0
        segments = self._spell_out_glued(segments)
        ids = array("i", self.opening if framed else ())
        for index, segment in enumerate(segments):
            if isinstance(segment, int):
                ids.append(segment)
                read += 1
                continue
            before, after = segments[max(index - 1, 0)], segments[min(index + 1, len(segments) - 1)]
            if isinstance(before, int) and self._added[before].rstrip:
                segment = segment.lstrip()
            if isinstance(after, int) and self._added[after].lstrip:
                segment = segment.rstrip()
            cache = self._inner_cache if index and self._inner else self._cache
            try:
                for piece in slice_text(segment, cache.encode_afresh):
                    ids.extend(cache.encode(piece.text, salt)[piece.known_tokens :])
                    read += piece.new_characters
                    # Give up on a text once its beginning is well past the limit, before it costs minutes.
                    if len(ids) > 2 * limit and length - read > 4 * SLICE_CHARACTERS:
                        raise TooManyTokens(len(ids) * length // read)
            except Unbroken as run:
                sample = run.text[:SLICE_CHARACTERS]
                if (count := len(cache.encode_afresh(sample)) * (length - read) // len(sample)) > 2 * limit:
                    raise TooManyTokens(len(ids) + count) from None
                raise Untokenizable(run) from None
        ids.extend(self.closing if framed else ())
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(ids)], skip_special_tokens=False)[0])

    def name(self, token: int) -> str:
        """As tokenizer.json writes it. Ids that only pad the embedding have no name."""
        return self._tokenizer.id_to_token(token) or ""

    def find(self, name: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(name)
        return token

    def is_added(self, token: int) -> bool:
        return token in self._added

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def token_bytes(self, token: int) -> bytes:
        return self._spell(self.name(token))

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Of their text, without making it: one token may spell hundreds."""
        return sum(len(self.token_bytes(token)) * count for token, count in Counter(ids).items())

    def _frame(self, checkpoint: Checkpoint) -> tuple[list[int], list[int]]:
        """What goes around a raw prompt. The config can ask for what tokenizer.json leaves out."""
        framed, files = self._tokenizer.encode("a"), checkpoint.tokenizer_files
        marks = framed.special_tokens_mask
        start = marks.index(0) if 0 in marks else len(marks)
        ends = {"bos": framed.ids[:start], "eos": framed.ids[start + marks.count(0) :]}
        for end, present in ends.items():
            wanted = checkpoint.tokenizer_config.get(f"add_{end}_token")
            token = self.find(files.named_tokens.get(f"{end}_token", ""))
            # Only Llama's class ever took a token away or appended one on the config's word.
            if (
                token is None
                or wanted is None
                or not (files.kind == "LlamaTokenizer" or (wanted and end == "bos"))
            ):
                continue
            if not wanted:
                ends[end] = [other for other in present if other != token]
            elif token not in present:
                present.insert(0, token)
        return ends["bos"], ends["eos"]

    def _spell_out_glued(self, segments: Sequence[Segment]) -> list[Segment]:
        """A token that is marked as a single word is plain text where it touches a word."""
        result: list[Segment] = []
        for index, segment in enumerate(segments):
            if isinstance(segment, int) and self._added[segment].single_word:
                before, after = segments[index - 1], segments[index + 1]  # text always surrounds a token
                if re.search(r"\w", str(before)[-1:] + str(after)[:1]):
                    segment = self.name(segment)
            if isinstance(segment, str) and result and isinstance(result[-1], str):
                segment = f"{result.pop()}{segment}"
            result.append(segment)
        return result

    def _encode_inner(self, text: str) -> list[int]:
        assert self._inner is not None
        return self._encode_with(self._inner, text)

    def _encode_plain(self, text: str) -> list[int]:
        return self._encode_with(self._tokenizer, text)

    def _encode_with(self, tokenizer: Tokenizer, text: str) -> list[int]:
        # The batch form lets other threads run meanwhile, and tracks no offsets.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        # A marker that is also an ordinary piece of the vocabulary is found even so.
        spelt = {
            token: [piece.id for letter in name for piece in tokenizer.model.tokenize(letter)]
            for token in self._reserved.intersection(ids)
            if (name := self.name(token)) in text
        }
        return [piece for token in ids for piece in spelt.get(token, (token,))] if spelt else ids


def _check_length(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise Untokenizable(f"has over {MOST_CHARACTERS} characters")
    if _has_too_many_blanks(text):
        raise Untokenizable(f"has over {MOST_BLANKS} white-space characters in a row")


def _has_too_many_blanks(text: str) -> bool:
    """Any run that is too long covers one of the places that are looked at."""
    for place in range(MOST_BLANKS, len(text), MOST_BLANKS):
        if text[place].isspace():
            before, after = text[place - MOST_BLANKS : place], text[place : place + MOST_BLANKS + 1]
            if len(before + after) - len(before.rstrip()) - len(after.lstrip()) > MOST_BLANKS:
                return True
    return False


def _load_plain(checkpoint: Checkpoint, described: Json) -> Tokenizer:
    tokenizer = checkpoint.load_tokenizer(described)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # despite the name: spell them out, as any other text
    return tokenizer
