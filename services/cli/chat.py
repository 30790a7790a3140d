"""`fourstroke chat`: a terminal client for a running server."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx2

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import http_url, integer, keys, option, switch

_SILENCE_SECONDS = 120  # a live server sends keep-alives far more often
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal


@dataclass(frozen=True)
class ChatSettings:
    url: str = option("http://127.0.0.1:8000/v1", http_url, "the server")
    api_key: tuple[str, ...] = option((), keys, "the server's API key", secret=True)
    model_name: str | None = option(None, str, "the model to ask for; the one being served if absent")
    system_prompt: str | None = option(None, str, "a system message to start with")
    quick: str | None = option(None, str, "send this one message and exit")
    max_tokens: int | None = option(None, integer(1), "most tokens in an answer")
    thinking: bool | None = option(None, switch, "let the model reason first; its own default if absent")


class _Failure(Exception):
    """The server refused or lost this turn."""


def run(settings: ChatSettings) -> None:
    history = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    interactive = settings.quick is None and sys.stdin.isatty()
    for text in [settings.quick] if settings.quick is not None else _read_lines(interactive):
        question = {"role": "user", "content": text}
        try:
            history += [question, _print_answer(_stream(settings, [*history, question]))]
        except _Failure as failure:
            if not interactive:
                raise StartupError(str(failure)) from None
            print(failure, file=sys.stderr)
        except KeyboardInterrupt:  # drops this turn; closing the connection aborts it
            if not interactive:
                raise
            print()


def _read_lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
        print(_dim("Ctrl-C stops an answer, and Ctrl-D leaves."))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    if interactive:
        print()


def _stream(settings: ChatSettings, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
    body: dict[str, Any] = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    body |= {"model": settings.model_name, "max_tokens": settings.max_tokens}
    if settings.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
    headers = {"Content-Type": "application/json"}
    if settings.api_key:
        headers["Authorization"] = f"Bearer {settings.api_key[0]}"
    url = settings.url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    content = json.dumps(body)  # its escapes also carry input that is not valid UTF-8
    try:
        with httpx2.stream(
            "POST", url, content=content, headers=headers, timeout=_SILENCE_SECONDS
        ) as response:
            if not response.is_success:
                raise _Failure(f"The server answered {response.status_code}: {_explanation(response)}")
            for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    return
                if event.data:
                    chunk = json.loads(event.data)
                    if "error" in chunk:
                        raise _Failure(f"The answer broke off: {chunk['error']['message']}")
                    yield chunk
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise _Failure(f"No answer from {settings.url} ({error}). Is `fourstroke serve` running?") from None
    raise _Failure("The answer broke off: the server closed the connection.")


def _explanation(response: httpx2.Response) -> str:
    try:
        return str(json.loads(response.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason_phrase


def _print_answer(chunks: Iterator[dict[str, Any]]) -> dict[str, str]:
    """Returns the message for the history."""
    message = {"role": "assistant", "reasoning": "", "content": ""}
    asked = first = last = time.perf_counter()
    tokens, finish = 0, None
    for count, chunk in enumerate(chunks):
        last = time.perf_counter()
        first = first if count else last
        tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        for choice in chunk["choices"]:
            finish = choice.get("finish_reason") or finish
            reasoning, content = (choice["delta"].get(name) or "" for name in ("reasoning", "content"))
            message["reasoning"] += reasoning
            gap = "\n\n" if content and message["reasoning"] and not message["content"] else ""
            message["content"] += content
            print(
                _dim(_CONTROLS.sub("", reasoning)),
                gap,
                _CONTROLS.sub("", content),
                sep="",
                end="",
                flush=True,
            )
    print(flush=True)
    # The first token's wait is reading the prompt, so it counts in neither the tokens nor the time.
    speed = f", {(tokens - 1) / (last - first):.1f} tokens/s" if tokens > 1 and last > first else ""
    cut = ", cut off by length" if finish == "length" else ""
    print(_dim(f"{tokens} tokens{speed}, first after {first - asked:.2f} s{cut}"), file=sys.stderr)
    return message


def _dim(text: str) -> str:
    styled = text and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[2m{text}\x1b[0m" if styled else text
