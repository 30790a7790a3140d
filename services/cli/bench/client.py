"""A bare HTTP client. It may share its cores with the server, so a chunk has to cost next to nothing."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson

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
        self.url, self.api_key = urlsplit(url), api_key
        self.tls = ssl.create_default_context() if self.url.scheme == "https" else None

    async def first_model(self) -> str:
        listing = b"".join([part async for part in self._exchange("GET", "models")])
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
        async with aclosing(self._events(request)) as events:
            async for event in events:
                if event.get("error"):
                    raise RequestFailed(f"the stream ended in an error: {str(event['error'])[:ERROR_BYTES]}")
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

    async def _events(self, request: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        unfinished = b""
        async with aclosing(self._exchange("POST", "completions", orjson.dumps(request))) as parts:
            async for part in parts:
                *lines, unfinished = (unfinished + part).split(b"\n")
                for line in lines:
                    field, _, value = line.partition(b":")
                    if field == b"data" and value.strip() != b"[DONE]":
                        yield _parse_event(value)

    async def _exchange(self, method: str, route: str, body: bytes = b"") -> AsyncGenerator[bytes]:
        """The body of the answer, as it arrives."""
        headers = [
            f"{method} {self.url.path.rstrip('/') or '/v1'}/{route} HTTP/1.1",
            f"Host: {self.url.netloc.rpartition('@')[2]}",
            "Connection: close",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            *([f"Authorization: Bearer {self.api_key}"] if self.api_key else []),
        ]
        writer = None
        try:
            port = self.url.port or (443 if self.tls else 80)
            reader, writer = await asyncio.open_connection(self.url.hostname, port, ssl=self.tls)
            writer.write("\r\n".join([*headers, "", ""]).encode() + body)
            head = await reader.readuntil(b"\r\n\r\n")
            status = head.partition(b" ")[2][:3].decode()
            async with aclosing(_body(reader, head)) as parts:
                if status != "200":
                    detail = (await anext(parts, b""))[:ERROR_BYTES].decode(errors="replace")
                    raise RequestFailed(f"HTTP {status}: {detail!r}")
                async for part in parts:
                    yield part
        except OSError as error:
            raise RequestFailed(f"the connection failed: {error}") from None
        except (EOFError, ValueError, asyncio.LimitOverrunError):
            raise RequestFailed("the answer broke off, or is not HTTP") from None
        finally:
            if writer:
                writer.close()


async def _body(reader: asyncio.StreamReader, head: bytes) -> AsyncGenerator[bytes]:
    if b"transfer-encoding:chunked" in head.lower().replace(b" ", b""):
        while size := int((await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield (await reader.readexactly(size + 2))[:-2]
    else:
        while part := await reader.read(1 << 16):
            yield part


def _parse_event(data: bytes) -> dict[str, Any]:
    try:
        if isinstance(event := orjson.loads(data), dict):
            return event
    except ValueError:
        pass
    raise RequestFailed(f"an event is not a JSON object: {data[:ERROR_BYTES]!r}")
