"""Rewrites the rules of a Lark grammar that end in themselves: `a: P a | Q` becomes `a: (P)* (Q)`.

llguidance keeps an item for each turn of such a rule, so a long list would slow down and then fail. The
terminals stay as they are, and with them the way that text is split.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fourstroke.gateway.inputs.constraints.lark import LEAF, either

_WORD = re.compile(rf"(?:{LEAF.pattern})\w*|<[^<>\s]+>|\{{[\d, ]*\}}|%?[\w-]+|\.\.|->|::|\S|\n")
_RULE_HEAD = re.compile(r"!?\??(_?[a-z][\w-]*)[ \t]*:")
_UNREAD = {"{", "::", "->"}  # inline schemas and grammars, parameters, and aliases
_MOST_NESTED_RULES = 8
_MOST_CHARACTERS = 1_000_000  # read while following references; past that, only direct recursion is found

Words = list[str]


class _Parts(NamedTuple):
    """A body, as `(turns) rule | exits`."""

    turns: list[str]
    exits: list[str]


def with_loops(source: str) -> str:
    """`source` is valid."""
    lines = _read_lines(source)
    if any(word[0] in _UNREAD for line in lines for word in line):
        return source
    rules = {head[1]: line for line in lines if (head := _RULE_HEAD.match(source, line[0].start()))}
    bodies = {name: [word[0] for word in line] for name, line in rules.items()}
    rewriter = _Rewriter({name: words[words.index(":") + 1 :] for name, words in bodies.items()})
    pieces, copied = [], 0
    for name, line in rules.items():
        if loop := rewriter.as_loop(name):
            pieces += [source[copied : line[0].start()], loop]
            copied = line[-1].end()
    return "".join(pieces) + source[copied:]


class _Rewriter:
    def __init__(self, bodies: dict[str, Words]) -> None:
        self._bodies = bodies
        self._characters = 0

    def as_loop(self, name: str) -> str:
        """The rule's new definition; "" if it does not end in itself."""
        turns, exits = self._divide(self._bodies[name], [name])
        return f"{name}: {either(turns)}* {either(exits)}" if turns and exits else ""

    def _divide(self, body: Words, path: list[str]) -> _Parts:
        """`path` holds the rule, and then the rules at whose ends `body` stands."""
        self._characters += sum(map(len, body))
        parts = _Parts([], [])
        for option in _options(body):
            optional = option[-1] == "?"
            words = option[:-1] if optional else option
            cut = max((at for at, depth in enumerate(_depths(words)) if depth == 0), default=0)
            lead, (turns, exits) = " ".join(words[:cut]), self._divide_item(words[cut:], path)
            if not turns:
                parts.exits.append(" ".join(option))
                continue
            parts.turns.append(f"{lead} {either(turns)}")
            if exits := exits + ['""'] * (optional or words[-1] == "]"):
                parts.exits.append(f"{lead} {either(exits)}")
        return parts

    def _divide_item(self, item: Words, path: list[str]) -> _Parts:
        if len(item) != 1:
            return self._divide(item[1:-1], path)
        [name] = item
        if name == path[0]:
            return _Parts(['""'], [])
        affordable = len(path) < _MOST_NESTED_RULES and self._characters < _MOST_CHARACTERS
        if name in self._bodies and name not in path and affordable:
            return self._divide(self._bodies[name], [*path, name])
        return _Parts([], item)


def _read_lines(source: str) -> list[list[re.Match[str]]]:
    """The words of each definition or directive, without comments."""
    lines: list[list[re.Match[str]]] = [[]]
    for word in _WORD.finditer(source):
        if word[0] == "\n":
            lines += [[]] * bool(lines[-1])
        elif not word[0].startswith(("#", "//")):
            if word[0] == "|" and not lines[-1]:
                lines.pop()
            lines[-1].append(word)
    return [line for line in lines if line]


def _depths(words: Words) -> Iterator[int]:
    """The brackets that are open before each word."""
    depth = 0
    for word in words:
        yield depth
        depth += (word in ("(", "[")) - (word in (")", "]"))


def _options(body: Words) -> list[Words]:
    options: list[Words] = [[]]
    for word, depth in zip(body, _depths(body), strict=True):
        if word == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(word)
    return [option or ['""'] for option in options]
