"""The grammar of an answer, from `response_format` or vLLM's `structured_outputs`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from fourstroke.gateway.inputs.constraints.budget import spend
from fourstroke.gateway.inputs.constraints.errors import ConstraintError, Unenforceable, blame
from fourstroke.gateway.inputs.constraints.lark import LEAF, MAX_DEPTH, Grammar, either, literal, regex
from fourstroke.gateway.inputs.constraints.loops import with_loops
from fourstroke.gateway.inputs.constraints.numbers import check_inline_schemas
from fourstroke.gateway.inputs.constraints.schemas import json_rule

_ANY_OBJECT = {"type": "object"}
# llguidance's own test for it takes the square of a run of blank lines.
_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    param: str
    kind: str  # a key of _WRITERS
    value: Any

    def write(self, grammar: Grammar) -> str:
        with blame(self.param):
            return _WRITERS[self.kind](grammar, self.value)


def read_answer(
    response_format: Mapping[str, Any] | None, structured_outputs: Mapping[str, Any] | None
) -> Answer | None:
    """What the request demands of its answer; None if nothing."""
    answers = _read_response_format(response_format or {}) + _read_structured_outputs(
        structured_outputs or {}
    )
    if len(answers) > 1:
        given = " and ".join(answer.param for answer in answers)
        raise ConstraintError(f"An answer can have one format, but {given} are set.", "structured_outputs")
    return answers[0] if answers else None


def has_exact_answer(structured_outputs: Mapping[str, Any] | None) -> bool:
    """Whether white space is part of what was asked for. Round JSON it is not."""
    return any((structured_outputs or {}).get(kind) is not None for kind in _WRITERS if kind != "json")


def _read_response_format(fields: Mapping[str, Any]) -> list[Answer]:
    kind, described = fields.get("type"), fields.get("json_schema")
    if not fields or kind == "text":
        return []
    if kind == "json_object":
        return [Answer("response_format", "json", _ANY_OBJECT)]
    if kind != "json_schema":
        message = "response_format.type must be text, json_object or json_schema."
        raise ConstraintError(message, "response_format.type")
    if not isinstance(described, Mapping):
        message = "response_format.json_schema must be an object with a schema."
        raise ConstraintError(message, "response_format.json_schema")
    schema = described.get("schema")
    return [Answer("response_format", "json", _ANY_OBJECT if schema is None else schema)]


def _read_structured_outputs(fields: Mapping[str, Any]) -> list[Answer]:
    if fields.get("structural_tag") is not None:
        message = "structured_outputs.structural_tag is not supported; use strict tools or a grammar."
        raise ConstraintError(message, "structured_outputs.structural_tag")
    given = [kind for kind in _WRITERS if fields.get(kind) is not None]
    answers = [Answer(f"structured_outputs.{kind}", kind, fields[kind]) for kind in given]
    param = "structured_outputs.json_object"
    if not isinstance(any_object := fields.get("json_object"), bool | None):
        raise ConstraintError(f"{param} must be a boolean.", param)
    return [*answers, Answer(param, "json", _ANY_OBJECT)] if any_object else answers


def _write_json(grammar: Grammar, schema: Any) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise Unenforceable(f"the schema is not JSON: {error}") from None
    return json_rule(grammar, schema, root=schema)


def _write_regex(grammar: Grammar, pattern: Any) -> str:
    return grammar.terminal(regex(_as_string(pattern)))


def _write_choice(grammar: Grammar, choices: Any) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(each, str) for each in choices):
        raise Unenforceable("it must be a list of one or more strings")
    return grammar.terminal(either(map(literal, choices)))


def _write_grammar(grammar: Grammar, source: Any) -> str:
    source = _as_string(source)
    source = source if _LARK.search(source) else _from_gbnf(source)
    if not _is_shallow(source):
        raise Unenforceable(f"it has more than {MAX_DEPTH} rules and groups")
    check_inline_schemas(source)
    trial = Grammar()
    trial.finish(trial.embed(source))
    looped = with_loops(source)
    return grammar.embed(looped if _is_shallow(looped) else source)


def _from_gbnf(source: str) -> str:
    spend(len(source) * (2 + source.count("::=") // 200))  # it is read again for each rule of a chain
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise Unenforceable(f"it has no Lark rule named start, and is not valid GBNF: {error}") from None


def _is_shallow(source: str) -> bool:
    return sum(map(LEAF.sub("", source).count, ":([{")) <= MAX_DEPTH


def _as_string(value: Any) -> str:
    if not isinstance(value, str):
        raise Unenforceable("it must be a string")
    return value


_WRITERS: dict[str, Callable[[Grammar, Any], str]] = {
    "json": _write_json,
    "regex": _write_regex,
    "choice": _write_choice,
    "grammar": _write_grammar,
}
