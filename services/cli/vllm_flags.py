"""Rewrites a vLLM command line into ours: its spellings, its dotted options, and the flags that we lack."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import Field
from itertools import pairwise
from typing import Any

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import flag_name

ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "--disable-log-requests": "--no-log-requests",
    "--enable-log-requests": "--log-requests",
}
# Flags that cannot change an answer here. Each has the values that are harmless (None: it takes no value;
# empty: any), and the reason.
IGNORED: dict[str, tuple[Collection[str] | None, str]] = {
    "--trust-remote-code": (None, "no code from a checkpoint is ever run"),
    "--enable-chunked-prefill": (None, "prefills are always chunked"),
    "--async-scheduling": (None, "the next step is always sent ahead"),
    "--enable-prompt-tokens-details": (None, "usage always has cached_tokens"),
    "--disable-log-stats": (None, "statistics go only to /metrics"),
    "--disable-uvicorn-access-log": (None, "there is no access log"),
    "--disable-custom-all-reduce": (None, "collectives use NCCL by default"),
    "--language-model-only": (None, "only text models are served"),
    "--quantization": (
        ("fp8", "modelopt", "modelopt_fp4", "compressed-tensors"),
        "the checkpoint's config says how it is quantised",
    ),
    "--tokenizer-mode": (("auto", "hf", "deepseek_v32"), "tokenizer.json is always used"),
    "--generation-config": (("auto",), "the checkpoint's defaults are always used"),
    "--chat-template-content-format": (("auto", "string"), "text parts are always joined"),
    "--scheduling-policy": (("fcfs", "priority"), "requests run by priority, then by arrival"),
    "--distributed-executor-backend": (("mp",), "ranks are always processes"),
    "--api-server-count": ((), "run more gateways instead"),
    "--compilation-config": ((), "nothing goes through torch.compile"),
    "--max-cudagraph-capture-size": ((), "graphs cover every decode batch up to 512 rows"),
    "--model-loader-extra-config": ((), "there is one loader"),
    "--safetensors-load-strategy": ((), "each rank reads only its slices"),
    "--linear-backend": ((), "--attention-backend chooses all kernels"),
    "--moe-backend": ((), "--attention-backend chooses all kernels"),
    "--all2all-backend": ((), "collectives use NCCL by default"),
    "--swap-space": ((), "a preempted request is recomputed, or comes back from --kv-offloading-size"),
    "--kv-offloading-backend": (("native",), "there is one host tier"),
    "--uvicorn-log-level": ((), "--log-level covers all services"),
    "--seed": ((), "a request's own seed decides its sampling"),
}


def translate(arguments: Sequence[str], options: Sequence[Field[Any]]) -> tuple[list[str], list[str]]:
    """Returns our arguments, and a notice for each flag that was dropped. `options` are the command's."""
    known = {flag_name(prefix + option.name) for option in options for prefix in ("", "no_")}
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
        elif name in IGNORED and name not in known:
            harmless, reason = IGNORED[name]
            if harmless is not None:
                value = _value(flag, value, words)
                if harmless and value not in harmless:
                    raise StartupError(f"{name} {value} is not supported: {reason}.")
            notices.append(f"Ignoring {flag}: {reason}")
        elif name not in known:
            raise StartupError(f"{name} is not supported. --help lists the flags that are.")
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


def _shield_secrets(arguments: Sequence[str], secret: Collection[str], known: Collection[str]) -> None:
    """A secret that begins with a hyphen would be taken for an unknown flag, and named in the refusal."""
    for (flag, values), (after, _) in pairwise(detached_values(arguments)):
        is_flag = after.partition(".")[0] in {*known, *IGNORED, "-h", "--help"}
        if flag in secret and values is not None and not is_flag and not (values and after.startswith("--")):
            raise StartupError(
                f"{flag} is followed by an unknown flag. If that is a value, write {flag}=VALUE."
            )


def _is_flag(word: str) -> bool:
    return re.match(r"--?[a-zA-Z][\w.-]*(=|$)", word) is not None


def _spelled_out(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each word, with the value after its `=` if it is a flag. vLLM takes underscores for hyphens."""
    for word in arguments:
        if not _is_flag(word):
            yield word, None
            continue
        flag, equals, value = word.partition("=")
        name, dot, path = flag.partition(".")
        name = name.replace("_", "-")
        yield ALIASES.get(name, name) + dot + path, value if equals else None


def _value(flag: str, attached: str | None, words: list[tuple[str, str | None]]) -> str:
    if attached is not None:
        return attached
    if not words or _is_flag(words[0][0]):
        raise StartupError(f"{flag} needs a value.")
    return words.pop(0)[0]


def _set_field(fields: dict[str, Any], path: str, text: str) -> None:
    *parents, last = path.split(".")
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    try:
        fields[last] = json.loads(text)
    except ValueError:
        fields[last] = text
