"""Writes llguidance's dialect of Lark. A client's text enters only through the functions that quote it."""

import hashlib
import json
import re
from collections.abc import Iterable

from llguidance import LLMatcher, regex_to_lark

from fourstroke.gateway.inputs.constraints.budget import CLASS_STEPS, spend, spend_on_patterns
from fourstroke.gateway.inputs.constraints.errors import Unenforceable

ANY_TEXT = "/(?s:.*)/"
# The complement of nothing. Beside a bound on length, llguidance sees at once that its negation is empty,
# where for ANY_TEXT's it tries every length.
ANY_BYTES = r"(~/[^\s\S]/)"
GAP = r"/\n{1,2}/?"  # what models write after </think>, and between and inside calls
# llguidance follows references by recursion, and at about twice this depth it overflows a thread's stack.
MAX_DEPTH = 1500
MAX_CHARACTERS = 2_000_000
# A row of parts that can each be empty costs llguidance the square of its length, before it counts its fuel.
MAX_OPTIONAL_PARTS = 10_000

# A string, a comment or a regular expression.
LEAF = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?')
_REGEX_OR_STRING = re.compile(r'(/(?:\\.|[^/\\])*/)|"(?:\\.|[^"\\])*"')
_OPTIONAL_PART = re.compile(r"(?<!\()[?*]|\{ *0* *,|[(:|]\||\|\)")
_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_EXCERPT = re.compile(r"\n +\d+ \| ")
_REMEMBERED_GRAMMARS = 1 << 14
_valid_digests: set[bytes] = set()  # an agent sends the same tools on every turn


def literal(text: str) -> str:
    return json.dumps(text)


def markup(text: str) -> str:
    """Fixed text in a rule, whose new lines are optional."""
    return f" {GAP} ".join(literal(line) if line else "" for line in text.split("\n"))


def regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise Unenforceable("a regular expression ends in a lone backslash")
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def text_without(*tags: str, text: str = ANY_TEXT) -> str:
    return f"({text} & ~({ANY_BYTES} {either(map(literal, tags))} {ANY_BYTES}))"


class Grammar:
    """Collects definitions. Each method returns the name under which others can use its result."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}  # by the name's prefix and the body
        self._embedded: list[dict[str, str]] = []
        self._characters = 0
        self._optional_parts = 0

    def rule(self, body: str) -> str:
        return self._define("r", body)

    def terminal(self, body: str) -> str:
        """A regular language, read as one lexeme.

        The lexer is greedy and never backs up, so free text must share a terminal with the tag that ends it.
        """
        if "T" + body not in self._definitions:
            self.count_optional_parts(_REGEX_OR_STRING.sub(r"\1", body))
        return self._define("T", body)

    def embed(self, source: str) -> str:
        """A whole grammar, whose names and directives stay its own."""
        self.count_optional_parts(source)
        spend(CLASS_STEPS // 2 * source.lower().count(r"\w"))  # only here is it all of Unicode's letters
        name = f"embedded{len(self._embedded)}"
        self._embedded.append({"name": name, "lark_grammar": source})
        return f"@{name}"

    def finish(self, start: str) -> str:
        """The checked grammar. Raises Unenforceable."""
        # Forcing would hold the model to one spelling of fixed text, which need not be the one it learnt.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += [f"{name}: {key[1:]}" for key, name in self._definitions.items()]
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._embedded]})
        _validate(grammar)
        return grammar

    def _define(self, prefix: str, body: str) -> str:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise Unenforceable(f"its grammar would take more than {MAX_CHARACTERS} characters")
        return self._definitions.setdefault(prefix + body, f"{prefix}{len(self._definitions)}")

    def count_optional_parts(self, text: str) -> None:
        """Of a regular expression or a grammar that this one is to hold."""
        spend_on_patterns(text)
        self._optional_parts += len(_OPTIONAL_PART.findall(text))
        if self._optional_parts > MAX_OPTIONAL_PARTS:
            raise Unenforceable(f"its patterns have more than {MAX_OPTIONAL_PARTS} optional parts")


def _validate(grammar: str) -> None:
    spend(100 + len(grammar) // 4)
    digest = hashlib.sha256(grammar.encode()).digest()
    if digest in _valid_digests:
        return
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except BaseException as error:  # a panic in Rust is no Exception, and its class cannot be imported
        if type(error).__name__ != "PanicException":
            raise
        raise Unenforceable("llguidance fails on it") from None
    if failed:  # the position and the excerpt are of text that the client may never have seen
        cause = _EXCERPT.split(_POSITION.sub("", messages[0]))[0]
        raise Unenforceable(cause.strip().rstrip(".")[-500:])
    if len(_valid_digests) >= _REMEMBERED_GRAMMARS:
        _valid_digests.clear()
    _valid_digests.add(digest)
