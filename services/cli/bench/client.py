"""The load client may share its cores with the server, so a chunk has to cost next to nothing."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError

ERROR_BYTES = 300


class RequestFailed(Exception):
    """The server refused a request, or did not do the work asked of it."""


@dataclass(frozen=True)
class TimedReply:
    sent_at: float
    chunk_times: list[float]
    cached_tokens: int | None


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/') or '/v1'}"
        self._session = aiohttp.ClientSession(
            # The workload alone limits concurrency, and each request pays for its own connection.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            skip_auto_headers=["Accept-Encoding"],  # compression would hold chunks back
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._request("GET", "models") as body:
            listing = await body.read()
        try:
            return str(orjson.loads(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise RequestFailed("the server lists no model; name one with --model-name") from None

    async def complete(
        self, model: str, prompt: list[int], output_tokens: int, on_chunk: Callable[[], object]
    ) -> TimedReply:
        """Stream a completion, and check from its usage that it read and wrote what was asked."""
        request = {
            "model": model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_at = time.perf_counter()
        chunk_times: list[float] = []
        usage: dict[str, Any] = {}
        unfinished = b""
        async with self._request("POST", "completions", orjson.dumps(request)) as body:
            while part := await body.readany():
                *lines, unfinished = (unfinished + part).split(b"\n")
                for event in _parse_events(lines):
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        # A closing chunk that carries only the finish reason is not a token.
                        if choice.get("text") or not choice.get("finish_reason") or not chunk_times:
                            chunk_times.append(time.perf_counter())
                            on_chunk()
        counted = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if counted != (len(prompt), output_tokens):
            raise RequestFailed(
                f"asked for {len(prompt)} prompt and {output_tokens} output tokens, "
                f"but the usage says {counted[0]} and {counted[1]}"
            )
        if not chunk_times:
            raise RequestFailed("no token was streamed")
        return TimedReply(
            sent_at, chunk_times, (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        )

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Yield the answer's body, to be read as it arrives."""
        url = f"{self._base}/{route}"
        try:
            async with self._session.request(method, url, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    detail = (await response.content.read(ERROR_BYTES)).decode(errors="replace")
                    raise RequestFailed(f"HTTP {response.status}: {detail!r}")
                yield response.content
        except OSError as error:
            raise RequestFailed(f"the connection failed: {error}") from None
        except (aiohttp.ClientError, HttpProcessingError, ValueError):
            raise RequestFailed("the answer broke off, or is not HTTP") from None


def _parse_events(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        field, _, value = line.partition(b":")
        if field == b"data" and value.strip() != b"[DONE]":
            event = _parse_event(value)
            if event.get("error"):
                raise RequestFailed(f"the stream ended in an error: {str(event['error'])[:ERROR_BYTES]}")
            yield event


def _parse_event(data: bytes) -> dict[str, Any]:
    try:
        if isinstance(event := orjson.loads(data), dict):
            return event
    except ValueError:
        pass
    raise RequestFailed(f"an event is not a JSON object: {data[:ERROR_BYTES]!r}")
