"""Turns a schema's pattern, which is ECMAScript's, into patterns for llguidance, which are Rust's.

Those have no look-around. But a look-ahead at the start, or a look-behind at the end, is just one more
pattern that the string must match, and a simple negative one can be turned round. Any other is left out.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from fourstroke.gateway.inputs.constraints.budget import budgeted
from fourstroke.gateway.inputs.constraints.errors import Unenforceable
from fourstroke.gateway.inputs.constraints.lark import Grammar, regex

_ESCAPE = r"\\(?:[pPux]\{[^{}]*\}|u\w{4}|x\w{2}|k<\w+>|.)"
_POSIX_CLASS = r"\[:\w+:\]"
_CLASS = rf"\[(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\]?"
_WORD = re.compile(rf"{_ESCAPE}|{_CLASS}|\(\?(?:<?[=!]|P=)|\{{[\d ][\d, ]*\}}|.", re.DOTALL)
_INNER_BRACKET = re.compile(rf"(\\.|{_POSIX_CLASS})|\[")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=")
_ONE_CHARACTER = re.compile(r"\\[^AZzBb].*|\[.+\]|[^()|*+?^$]", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_RESPELT = {"[^]": r"[\s\S]", "{": r"\{", "}": r"\}", r"\b": "", r"\B": "", r"\Z": "$"}
_ANY = r"[\s\S]"
_MOST_PATTERNS = 6  # llguidance searches for a string that matches them all, and gives up on many
_LONGEST_NEGATED = 32  # characters; each nests the pattern one level deeper

Words = list[str]


@lru_cache(16)  # many references may lead to one long pattern
def enforceable_patterns(pattern: str) -> Sequence[str]:
    """A string that matches `pattern` matches all of these. The first is the pattern's own body."""
    words = [_respell(word) for word in _WORD.findall(pattern)]
    if any(map(_BACK_REFERENCE.fullmatch, words)):
        return []
    body, looks = _take_out_looks(words)
    found = ["".join(body)]
    for place, kind, inner in looks if len(_options(body)) == 1 else ():
        at_start, at_end = place == 1 and body[0] == "^", place == len(body) - 1 and body[-1] == "$"
        plain = "".join(_take_out_looks(inner)[0])
        if kind == "(?=" and (at_start or not place):
            found.append(f"{'^' * at_start}(?:{plain})")
        elif kind == "(?<=" and at_end:
            found.append(f"(?:{plain})$")
        elif kind == "(?!" and at_start:
            found += [each for option in _options(inner) for each in _negations(option)]
        elif kind == "(?<!" and at_end and len(inner) == 1:
            found += _negations([".", "*", *inner, "$"])
    return [each for each in found[:_MOST_PATTERNS] if not _has_inner_anchor(each)]


def alternatives_of(pattern: str) -> list[str]:
    return ["".join(option) for option in _options(_WORD.findall(pattern))]


def _respell(word: str) -> str:
    if word.startswith("[") and word not in _RESPELT:
        return "[" + _INNER_BRACKET.sub(lambda found: found[1] or r"\[", word[1:])
    return _RESPELT.get(word, word)


def _take_out_looks(words: Words) -> tuple[Words, list[tuple[int, str, Words]]]:
    """The other words; and for each look-around its place among them, its kind and its inside."""
    body: Words = []
    looks: list[tuple[int, str, Words]] = []
    depth = 0
    for word in filter(None, words):
        if depth:
            depth += word.startswith("(") - (word == ")")
            looks[-1][2].extend([word] if depth else ())
        elif word in _LOOKS:
            depth = 1
            looks.append((len(body), word, []))
        else:
            body.append(word)
    if depth:
        raise Unenforceable("a pattern has an unclosed group")
    return body, looks


def _options(words: Words) -> list[Words]:
    options: list[Words] = [[]]
    depth = 0
    for word in words:
        depth += word.startswith("(") - (word == ")")
        if word == "|" and not depth:
            options.append([])
        else:
            options[-1].append(word)
    return options


def _negations(words: Words) -> Iterator[str]:
    """A pattern for the strings that do not begin with a match of `words`, if one is known."""
    words = words[1:] if words[:1] == ["^"] else words
    is_whole = words[-1:] == ["$"]
    match words[:-1] if is_whole else words:
        case [one, "*" | "+" as repeat] if is_whole and _are_characters(one):
            yield _other_than(one) + "|^$" * (repeat == "+")
        case [".", "*", one] if _are_characters(one):
            yield f"^(?:{_ANY}*{_other_than(one)})?$" if is_whole else f"^{_other_than(one)}*$"
        case [".", "*", one, two] if one == two and not is_whole and _are_characters(one):
            yield f"^(?:{one}?{_other_than(one)})*{one}?$"
        case row if (row or is_whole) and len(row) <= _LONGEST_NEGATED and _are_characters(*row):
            rest = f"{_ANY}+" if is_whole else ""
            for one in reversed(row):
                rest = f"(?:{_other_than(one)}{_ANY}*{f'|{one}{rest}' if rest else ''})?"
            yield f"^{rest}$"


def _are_characters(*words: str) -> bool:
    return all(map(_ONE_CHARACTER.fullmatch, words))


def _other_than(one: str) -> str:
    if one.startswith("["):
        return f"[{one[2:]}" if one.startswith("[^") else f"[^{one[1:]}"
    return r"\n" if one == "." else f"[^{one}]" if one != "]" else r"[^\]]"


@budgeted()  # apart from the request, whose answer must not depend on what is cached
def _has_inner_anchor(pattern: str) -> bool:
    """One that llguidance cannot move to an end."""
    if not {"^", "$"}.intersection(_WORD.findall(pattern)[1:-1]):
        return False
    trial = Grammar()
    try:
        trial.finish(trial.terminal(regex(pattern)))
    except Unenforceable as error:
        return "lookarounds not supported" in str(error)
    return False
