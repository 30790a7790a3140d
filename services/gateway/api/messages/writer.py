"""A reply as one of Anthropic's messages."""

import hashlib

from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.sealing import seal
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent, ReplyPart
from fourstroke.gateway.http.streaming import ReplyWriter, named_event
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import read_arguments
from fourstroke.v1.request_pb2 import Progress

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}


class MessagesWriter(ReplyWriter):
    def __init__(self, reply: Reply, body: MessagesBody) -> None:
        super().__init__(reply)
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._choice = reply.choices[0]
        self._index = -1

    def opening(self) -> bytes:
        return b""

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        chunks = [self._start()] if choice.deltas == 1 else []
        for action, part, text in events:
            if action == "open":
                self._index += 1
                chunks.append(self._block_event("start", content_block=self._block(part, "")))
            elif action == "grow":
                kind, field = _DELTAS[part.kind]
                if not (part.kind == "reasoning" and self._omits_thinking):
                    chunks.append(self._block_event("delta", delta={"type": kind, field: text}))
            else:
                if part.kind == "reasoning":
                    signature = {"type": "signature_delta", "signature": self._signature(part.text)}
                    chunks.append(self._block_event("delta", delta=signature))
                chunks.append(self._block_event("stop"))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        return named_event("ping", {})

    def closing(self) -> bytes:
        ending = named_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        return ending + named_event("message_stop", {})

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error.for_anthropic())

    def whole(self) -> Json:
        return {
            "id": self.reply.id,
            "type": "message",
            "role": "assistant",
            "model": self.reply.model,
            "content": [self._block(part, part.text) for part in self._choice.parts if not part.cut],
            **self._ending(),
            "usage": self._usage(),
        }

    def _start(self) -> bytes:
        """It waits for the first token, which tells how much of the prompt was cached."""
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", {"message": self.whole() | blank})

    def _block_event(self, step: str, **fields: Json) -> bytes:
        return named_event(f"content_block_{step}", {"index": self._index, **fields})

    def _ending(self) -> Json:
        stop = self._choice.stop_string
        reason = "stop_sequence" if stop else _STOP_REASONS[self._choice.finish_reason]
        if reason == "max_tokens" and len(self._choice.tokens) < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here, unlike at OpenAI, `input_tokens` leaves out the cached ones."""
        usage = self.reply.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _block(self, part: ReplyPart, text: str) -> Json:
        if part.kind == "reasoning":
            shown = "" if self._omits_thinking else text
            return {"type": "thinking", "thinking": shown, "signature": text and self._signature(text)}
        if part.kind == "content":
            return {"type": "text", "text": text}
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": read_arguments(text)}

    def _signature(self, thinking: str) -> str:
        """Clients drop unsigned thinking from the history. Nothing checks the digest when it comes back."""
        return seal(thinking) if self._omits_thinking else hashlib.sha256(thinking.encode()).hexdigest()
