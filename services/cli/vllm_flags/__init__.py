"""Rewrites a vLLM command line into ours: its spellings, its dotted options, and the flags that we lack."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import Field
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from fourstroke.cli.vllm_flags.rules import RULES
from fourstroke.cli.vllm_flags.table import ALIASES, SHORT_FORMS
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import flag_name, size, switch

_SPELLINGS = ALIASES | SHORT_FORMS
_Words = list[tuple[str, str | None]]


def translate(
    arguments: Sequence[str], options: Sequence[Field[Any]], elsewhere: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Returns our arguments, and a notice for each flag that was dropped.

    `options` are the command's, and `elsewhere` names those of the services.
    """
    known = {flag_name(option.name) for option in options}
    known |= {flag_name(f"no_{option.name}") for option in options if option.metadata["parse"] is switch}
    _shield_secrets(arguments, {flag_name(each.name) for each in options if each.metadata["secret"]}, known)
    kept: list[str] = []
    notices: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    words = list(_spelled_out(arguments))
    while words:
        flag, value = words.pop(0)
        name, _, path = flag.partition(".")
        if not _is_flag(flag) or flag in ("-h", "--help"):
            kept.append(flag)
        elif name in RULES and name not in known:
            notices.append(_drop(flag, value, words))
        elif name not in known:
            raise StartupError(_describe_unknown(name, known, elsewhere))
        elif path:
            _set_field(objects.setdefault(name, {}), path, _value(flag, value, words))
        else:
            kept.append(flag if value is None else f"{flag}={value}")
    for name, fields in objects.items():
        if any(word.partition("=")[0] == name for word in kept):
            raise StartupError(f"Give {name} either as JSON or as dotted options, not both.")
        kept.append(f"{name}={json.dumps(fields)}")
    return kept, notices


def detached_values(arguments: Sequence[str]) -> list[tuple[str, list[str] | None]]:
    """Each flag with the words that follow it, or with None if its value comes after `=`."""
    flags: list[tuple[str, list[str] | None]] = []
    for word, attached in _spelled_out(arguments):
        if _is_flag(word):
            flags.append((word, [] if attached is None else None))
        elif flags and (values := flags[-1][1]) is not None:
            values.append(word)
    return flags


def _drop(flag: str, attached: str | None, words: _Words) -> str:
    """Takes the values of a flag that we lack out of `words`. Returns its notice, or refuses it."""
    rule = RULES[name := flag.partition(".")[0]]
    if rule.is_refused:
        raise rule.refusal(name)
    if rule.takes != "nothing":
        value = _value(flag, attached, words)
        if rule.harmless and value not in rule.harmless:
            raise rule.refusal(f"{name} {value}")
    elif attached is not None:
        raise StartupError(f"{name} takes no value.")
    while rule.takes == "several" and attached is None and words and not _is_flag(words[0][0]):
        words.pop(0)
    return f"Ignoring {flag}: {rule.topic.reason}"


def _describe_unknown(name: str, known: Collection[str], elsewhere: Collection[str]) -> str:
    if name.replace("--no-", "--", 1) in {*known, *RULES}:
        return f"{name} is not supported: only a switch has a --no- form."
    if name.replace("--no-", "--", 1) in map(flag_name, elsewhere):
        return f"{name} is a flag of `fourstroke serve`, but not of this command."
    usable = [*known, *(flag for flag, rule in RULES.items() if not rule.is_refused)]
    near = get_close_matches(name, known, 1, cutoff=0.85) or get_close_matches(name, usable, 1, cutoff=0.7)
    advice = f"Did you mean {near[0]}?" if near else "--help lists the flags that are."
    return f"{name} is not supported. {advice}"


def _shield_secrets(arguments: Sequence[str], secret: Collection[str], known: Collection[str]) -> None:
    """A secret that begins with a hyphen would be taken for an unknown flag, and named in the refusal."""
    for (flag, values), (after, _) in pairwise(detached_values(arguments)):
        is_flag = after.partition(".")[0] in {*known, *RULES, "-h", "--help"}
        if flag in secret and values is not None and not is_flag and not (values and after.startswith("--")):
            raise StartupError(
                f"{flag} is followed by an unknown flag. If that is a value, write {flag}=VALUE."
            )


def _is_flag(word: str) -> bool:
    return re.match(r"--?[a-zA-Z]([\w-]*|[\w-]*\.[\w.-]*\+?)(=|$)", word) is not None


def _spelled_out(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each word, with the value after its `=` if it is a flag. vLLM takes underscores for hyphens."""
    for word in arguments:
        if not _is_flag(word):
            yield word, None
            continue
        flag, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        name, dot, path = flag.partition(".")
        name = name.replace("_", "-")
        yield _SPELLINGS.get(name, name) + dot + path, value if equals else None


def _value(flag: str, attached: str | None, words: _Words) -> str:
    if attached is not None:
        return attached
    if not words or _is_flag(words[0][0]):
        raise StartupError(f"{flag} needs a value.")
    return words.pop(0)[0]


def _set_field(fields: dict[str, Any], path: str, text: str) -> None:
    """As in vLLM, a path that ends in + adds to a list."""
    *parents, last = path.split(".")
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    if last.endswith("+"):
        earlier = fields.get(last := last.removesuffix("+"))
        fields[last] = [*(earlier if isinstance(earlier, list) else ()), *text.split(",")]
    else:
        fields[last] = _read_value(text)


def _read_value(text: str) -> Any:
    for read in (json.loads, size):
        with contextlib.suppress(ValueError):
            return read(text)
    return text
