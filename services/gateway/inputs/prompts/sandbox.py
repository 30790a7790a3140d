"""Runs a Jinja chat template as transformers does, and keeps track of which special tokens it wrote.

A special token counts only if it begins in the template's own text. To know that after rendering, a
random mark is put before each such beginning when the template is compiled. No client can guess the mark,
so no message can spell a special token, however it is split, escaped or joined.
"""

import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fourstroke.common.formats.base import to_json
from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary, Segment
from fourstroke.gateway.protocol.request import TextTooLong


class Sandbox:
    """Raises jinja2.TemplateSyntaxError for a bad `source`."""

    def __init__(self, source: str, vocabulary: PromptVocabulary, named_tokens: Mapping[str, str]) -> None:
        self._vocabulary = vocabulary
        self._mark = f"#{secrets.randbits(96)}#"  # no filter changes digits
        self._beginnings = {name[:end] for name in vocabulary.specials for end in range(2, len(name))}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=_format_now)
        environment.globals.update({name: self.vouch(text) for name, text in named_tokens.items()})
        tree = environment.parse(source)
        self.literals = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        self.variables = {node.name for node in tree.find_all(nodes.Name)}
        self._mark_literals(tree)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """The text still holds the marks: `split` takes them out."""
        pieces, length = [], 0
        for piece in self._template.generate(variables):
            pieces.append(piece)
            # A template may multiply two parts of a request, such as a tool and its mentions.
            if (length := length + len(piece)) > MOST_CHARACTERS:
                raise TextTooLong("messages")
        return "".join(pieces)

    def split(self, rendered: str) -> list[Segment]:
        first, *marked = rendered.split(self._mark)
        segments: list[Segment] = []
        text = [first]
        for piece in marked:
            if special := self._vocabulary.special_pattern.match(piece):
                segments += ["".join(text), self._vocabulary.specials[special[0]]]
                text = [piece[special.end() :]]
            else:
                text.append(piece)
        return [*segments, "".join(text)]

    def vouch(self, text: str) -> str:
        """The server's own text, with its special tokens marked."""
        text = self._vocabulary.special_pattern.sub(lambda special: self._mark + special[0], text)
        # Some templates assemble their tokens: '<|' + role + '|>'.
        start = min((len(text) - len(b) for b in self._beginnings if text.endswith(b)), default=None)
        return text if start is None else text[:start] + self._mark + text[start:]

    def _mark_literals(self, node: nodes.Node) -> None:
        if isinstance(node, nodes.TemplateData):
            node.data = self.vouch(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = self.vouch(node.value)
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            self._mark_literals(node.node)  # a method's arguments, as of `split`, are looked for, not written
        elif not isinstance(node, nodes.Compare):
            for child in node.iter_child_nodes():
                self._mark_literals(child)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return to_json(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
