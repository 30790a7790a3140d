"""A reply as one of OpenAI's responses."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fourstroke.gateway.api.content_tokens import ContentTokens
from fourstroke.gateway.api.logprobs import ScoreWriter
from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.api.responses.ids import item_id
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.api.responses.output import STREAMED, OutputItem, item_type, summary_part
from fourstroke.gateway.api.responses.tools import is_hosted
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent, ReplyPart
from fourstroke.gateway.http.streaming import ReplyWriter, named_event
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.response_store.turns import StoredTurn
from fourstroke.gateway.tracing import current_trace
from fourstroke.v1.request_pb2 import Progress

_ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "metadata"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "text", "truncation", "top_logprobs"),
}


class ResponsesWriter(ReplyWriter):
    closes_with_whole = True

    def __init__(self, reply: Reply, body: ResponsesBody, source: ResponsesInput, gateway: Gateway) -> None:
        super().__init__(reply)
        self._body = body
        self._source = source
        self._store = gateway.responses
        self._stored = body.store and self._store.enabled
        self._scores = ScoreWriter(gateway.model.vocabulary)
        self._content_tokens: ContentTokens | None = None
        # The Vercel AI SDK shows only summaries, and asks for them only from models that it knows.
        asked = body.reasoning.summary or body.reasoning.generate_summary
        self._summarises = asked != "none" if asked else "ai-sdk" in current_trace().user_agent
        self._items: dict[ReplyPart, OutputItem] = {}
        self._shown = 0
        self._after_call = False
        self._sequence = -1
        self._final: Json = {}

    def opening(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        chunks: list[bytes] = []
        for action, part, text in events:
            item = self._item(part)
            if self._is_hidden(part) or (action == "close" and part.cut):
                continue  # agents run a call as soon as it is done, so a cut one never is
            if action == "close":
                chunks += self._close(item)
            elif item.type in STREAMED:
                chunks += self._open(item) if action == "open" else self._grow(item, text)
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def closing(self) -> bytes:
        return self._event(self._final["status"], response=self._final)

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": error.code or "server_error", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": cause, "store": False})

    def whole(self) -> Json:
        return self._final

    async def conclude(self) -> None:
        if self._body.wants_logprobs or self._stored:  # either takes as long as the texts are
            turn = await asyncio.to_thread(self._finish)
        else:
            turn = self._finish()
        if turn and not await self._store.save(self._final, self._source.history, turn):
            # The answer is still good. Its client must send it back whole, so reasoning is sealed for that.
            self._stored = False
            for item in self._items.values():
                item.is_sealed = True
            await asyncio.to_thread(self._finish)

    def _finish(self) -> StoredTurn | None:
        choice, usage = self.reply.choices[0], self.reply.usage
        items = []
        for part in choice.parts:
            is_new = part not in self._items
            item = self._item(part)
            if is_new:
                self._score(item, part.text)
            if not part.cut:
                items.append(item)
        cut = choice.finish_reason == "length"
        self._final = self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished(item) for item in items if not self._is_hidden(item.part)],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        if not self._stored:
            return None
        return StoredTurn(self._source.stored(self.reply.id), [self._for_store(item) for item in items])

    def _for_store(self, item: OutputItem) -> Json:
        """Hidden reasoning is kept for the next turn, but sealed, since stored items can be listed."""
        hidden = self._is_hidden(item.part)
        stored = self._finished(replace(item, has_summary=False, is_sealed=hidden, logprobs=None))
        return stored | {"content": []} if hidden else stored

    def _response(self, status: str) -> Json:
        body, reply = self._body, self.reply
        echoed = body.model_dump(include=_ECHOED, exclude_none=True)
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if not is_hosted(tool)]
        return {
            "id": reply.id,
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", *sorted(_ECHOED))),
            **echoed,
            "tools": tools,
            "store": self._stored,
            "background": False,
        }

    def _is_hidden(self, part: ReplyPart) -> bool:
        return part.kind == "reasoning" and not self._body.include_reasoning

    def _item(self, part: ReplyPart) -> OutputItem:
        if part not in self._items:
            body, origin = self._body, self._source.toolbox.origin(part.name)
            kind = item_type(part, origin)
            self._items[part] = OutputItem(
                part,
                origin,
                kind,
                item_id(kind, self.reply.id, "output", len(self._items)),
                self._shown,
                has_summary=kind == "reasoning" and self._summarises,
                is_sealed="reasoning.encrypted_content" in body.include or not self._stored,
                logprobs=[] if kind == "message" and body.wants_logprobs else None,
            )
            self._shown += not self._is_hidden(part)
            self._after_call |= part.kind == "call"
        return self._items[part]

    def _finished(self, item: OutputItem) -> Json:
        choice, part = self.reply.choices[0], item.part
        cut = choice.finish_reason == "length" and part is choice.parts[-1] and part.kind != "call"
        return item.describe("incomplete" if cut else "completed")

    def _score(self, item: OutputItem, text: str) -> list[Json]:
        if item.logprobs is None:
            return []
        choice = self.reply.choices[0]
        if self._content_tokens is None:
            self._content_tokens = ContentTokens(
                choice, self._scores.vocabulary, self._body.skip_special_tokens
            )
        places = self._content_tokens.take(text, self._after_call)
        self._after_call = False
        scored = self._scores.for_chat(
            [choice.tokens[at] for at in places], [choice.scores[at] for at in places]
        )
        item.logprobs += scored
        return scored

    def _open(self, item: OutputItem) -> Iterator[bytes]:
        yield self._event("output_item.added", output_index=item.index, item=item.describe("in_progress"))
        if item.part.kind != "call":
            yield self._text_event("content_part.added", item, part=item.content(""))
        if item.has_summary:
            yield self._summary_event("part.added", item, part=summary_part(""))

    def _grow(self, item: OutputItem, text: str) -> Iterator[bytes]:
        yield from self._delta(item, item.reader.feed(text) if item.type == "custom_tool_call" else text)
        if item.has_summary:
            yield self._summary_event("text.delta", item, delta=text)

    def _close(self, item: OutputItem) -> Iterator[bytes]:
        text = item.text
        if item.type not in STREAMED:  # SDKs expect its arguments from the start
            yield from self._open(item)
        else:
            if item.type == "custom_tool_call":
                yield from self._delta(item, item.reader.rest(item.part.text))
            stem, field = STREAMED[item.type]
            yield self._text_event(f"{stem}.done", item, item.logprobs, **{field: text})
        if item.part.kind != "call":
            yield self._text_event("content_part.done", item, part=item.content(text))
        if item.has_summary:
            yield self._summary_event("text.done", item, text=text)
            yield self._summary_event("part.done", item, part=summary_part(text))
        yield self._event("output_item.done", output_index=item.index, item=self._finished(item))

    def _delta(self, item: OutputItem, text: str) -> Iterator[bytes]:
        if text:
            yield self._text_event(
                f"{STREAMED[item.type][0]}.delta", item, self._score(item, text), delta=text
            )

    def _text_event(
        self, name: str, item: OutputItem, logprobs: list[Json] | None = None, /, **fields: Any
    ) -> bytes:
        if item.part.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = logprobs or []
        return self._event(name, item_id=item.id, output_index=item.index, **fields)

    def _summary_event(self, name: str, item: OutputItem, /, **fields: Any) -> bytes:
        place = {"item_id": item.id, "output_index": item.index, "summary_index": 0}
        return self._event(f"reasoning_summary_{name}", **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event(f"response.{name}", {"sequence_number": self._sequence, **fields})
