"""A reply as a chat completion."""

from collections.abc import Sequence

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.choices import ChoicesWriter
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent, ReplyPart
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.v1.request_pb2 import Progress, Score


class ChatWriter(ChoicesWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, reply: Reply, body: ChatBody, model: ServedModel) -> None:
        super().__init__(reply, body, model)
        self._body = body

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        # The role waits for the first token, since load clients take the first chunk for its arrival.
        chunks = []
        if choice.deltas == 1:
            greeting = {"index": choice.index, "delta": {"role": "assistant", "content": ""}}
            entry = greeting | {"logprobs": None, "finish_reason": None}
            chunks.append(self.chunk(choice, entry, **self._prompt_ids(choice)))
        delta = self._delta(events)
        if delta or choice.finish_reason or self._body.logprobs or self._body.return_token_ids:
            entry = self._scored(self.entry(choice, delta=delta), progress.tokens, progress.scores)
            chunks.append(self.chunk(choice, entry))
        return b"".join(chunks)

    def whole(self) -> Json:
        first = self.reply.choices[0]
        return super().whole() | self._prompt_ids(first) | self.prompt_logprobs(first)

    def whole_choice(self, choice: Choice) -> Json:
        reasoning, content, calls = choice.text("reasoning"), choice.text("content"), choice.calls
        message: Json = {"role": "assistant", "content": content or (None if choice.parts else "")}
        message |= self._reasoning(reasoning or None)
        if calls:
            message["tool_calls"] = [_call(call, call.text) for call in calls]
        return self._scored(self.entry(choice, message=message), choice.tokens, choice.scores)

    def _delta(self, events: list[ReplyEvent]) -> Json:
        texts: dict[ReplyPart, list[str]] = {}
        opened = set()
        for action, part, text in events:
            if action == "open":
                opened.add(part)
            if action != "close":
                texts.setdefault(part, []).append(text)
        delta: Json = {}
        for part, fragments in texts.items():
            text = "".join(fragments)
            if part.kind == "content":
                delta["content"] = delta.get("content", "") + text
            elif part.kind == "reasoning":
                delta |= self._reasoning(text)
            else:
                call = _call(part, text) if part in opened else {"function": {"arguments": text}}
                delta.setdefault("tool_calls", []).append({"index": part.call_index} | call)
        return delta

    def _reasoning(self, text: str | None) -> Json:
        """Clients are split between the two names."""
        return {"reasoning": text, "reasoning_content": text} if self._body.include_reasoning else {}

    def _scored(self, entry: Json, tokens: Sequence[int], scores: Sequence[Score]) -> Json:
        if self._body.logprobs:
            entry["logprobs"] = {"content": self.scores.for_chat(tokens, scores)}
        if self._body.return_token_ids:
            entry["token_ids"] = list(tokens)
        return entry

    def _prompt_ids(self, choice: Choice) -> Json:
        return {"prompt_token_ids": list(choice.prompt)} if self._body.return_token_ids else {}


def _call(part: ReplyPart, arguments: str) -> Json:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": arguments}}
