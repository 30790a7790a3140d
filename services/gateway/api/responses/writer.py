"""A reply as one of OpenAI's responses."""

import time
from typing import Any

from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.api.responses.tools import InputReader, custom_input
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent, ReplyPart, new_id
from fourstroke.gateway.http.streaming import ReplyWriter, named_event
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.schema import OtherType
from fourstroke.gateway.response_store import History, ResponseStore
from fourstroke.v1.request_pb2 import Progress

# For each type of item: the prefix of its ids, the stem of its events, and the field that holds its text.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}
_ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "metadata"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "text"),
}


class _Item:
    def __init__(self, part: ReplyPart, body: ResponsesBody) -> None:
        self.part = part
        self._origin = body.toolbox.origin(part.name)
        call_type = "custom_tool_call" if self._origin.custom else "function_call"
        self.type = {"reasoning": "reasoning", "content": "message", "call": call_type}[part.kind]
        prefix, self.stem, self.field = _ITEMS[self.type]
        self.id = new_id(prefix)
        self.reader = InputReader() if self.type == "custom_tool_call" else None

    @property
    def text(self) -> str:
        return custom_input(self.part.text) if self.reader else self.part.text

    def content(self, text: str) -> Json:
        content: Json = {"type": self.stem, "text": text}
        if self.type == "message":
            content["annotations"] = []
        return content

    def describe(self, status: str) -> Json:
        item: Json = {"id": self.id, "type": self.type, "status": status}
        text = "" if status == "in_progress" else self.text
        if self.part.kind == "call":
            item |= {"call_id": self.part.call_id, "name": self._origin.name, self.field: text}
            return item | ({"namespace": self._origin.namespace} if self._origin.namespace else {})
        item["content"] = [self.content(text)] if text else []
        return item | {"role": "assistant"} if self.type == "message" else item | {"summary": []}


class ResponsesWriter(ReplyWriter):
    def __init__(
        self, reply: Reply, body: ResponsesBody, store: ResponseStore, history: History | None = None
    ) -> None:
        super().__init__(reply)
        self._body = body
        self._store = store
        self._history = history
        self._stored = body.store and store.enabled
        self._items: dict[ReplyPart, _Item] = {}
        self._sequence = -1
        self._final: Json = {}

    def opening(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        chunks = []
        for action, part, text in events:
            item = self._item(part)
            if action == "open":
                chunks.append(self._item_event("added", item.describe("in_progress")))
                if part.kind != "call":
                    chunks.append(self._text_event("content_part.added", item, part=item.content("")))
            elif action == "grow":
                chunks.append(self._delta(item, item.reader.feed(text) if item.reader else text))
            elif not part.cut:  # agents run a call as soon as it is done, so a cut one never is
                if item.reader:
                    chunks.append(self._delta(item, item.reader.rest(part.text)))
                chunks.append(self._text_event(f"{item.stem}.done", item, **{item.field: item.text}))
                if part.kind != "call":
                    chunks.append(self._text_event("content_part.done", item, part=item.content(item.text)))
                chunks.append(self._item_event("done", self._finished(part)))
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
        choice, usage = self.reply.choices[0], self.reply.usage
        cut = choice.finish_reason == "length"
        self._final = self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._finished(part) for part in choice.parts if not part.cut],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        if self._stored:
            try:
                await self._store.save(self._final, self._history, [*self._body.messages, choice.message()])
            except ApiError:  # the answer is still good; it only cannot be continued
                self._final["store"] = False

    def _response(self, status: str) -> Json:
        body, reply = self._body, self.reply
        echoed = body.model_dump(include=_ECHOED, exclude_none=True)
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if not isinstance(tool, OtherType)]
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
            "truncation": "disabled",
        }

    def _item(self, part: ReplyPart) -> _Item:
        if part not in self._items:
            self._items[part] = _Item(part, self._body)
        return self._items[part]

    def _finished(self, part: ReplyPart) -> Json:
        choice = self.reply.choices[0]
        cut = choice.finish_reason == "length" and part is choice.parts[-1] and part.kind != "call"
        return self._item(part).describe("incomplete" if cut else "completed")

    def _delta(self, item: _Item, text: str) -> bytes:
        return self._text_event(f"{item.stem}.delta", item, delta=text) if text else b""

    def _text_event(self, name: str, item: _Item, /, **fields: Any) -> bytes:
        if item.part.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _item_event(self, step: str, item: Json) -> bytes:
        return self._event(f"output_item.{step}", output_index=len(self._items) - 1, item=item)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event(f"response.{name}", {"sequence_number": self._sequence, **fields})
