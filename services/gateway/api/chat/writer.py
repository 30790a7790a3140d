"""A reply as a chat completion."""

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.chat.tools import ChatCustomTool
from fourstroke.gateway.api.choices import ChoicesWriter
from fourstroke.gateway.api.tools import InputReader, custom_input
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent, ReplyPart
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.v1.request_pb2 import Progress


class ChatWriter(ChoicesWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, reply: Reply, body: ChatBody, model: ServedModel, forces_usage: bool = False) -> None:
        super().__init__(reply, body, model, forces_usage)
        self._body = body
        self._vocabulary = model.vocabulary
        self.repeats_prompt |= body.return_prompt_text
        self._custom = {tool.custom.name for tool in body.all_tools if isinstance(tool, ChatCustomTool)}
        self._readers: dict[ReplyPart, InputReader] = {}
        self._tokens_sent = [0] * len(reply.choices)

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        # The role waits for the first token, since load clients take the first chunk for its arrival.
        chunks = []
        if choice.deltas == 1:
            greeting = {"index": choice.index, "delta": {"role": "assistant", "content": self._body.echoed}}
            entry = greeting | {"logprobs": None, "finish_reason": None}
            chunks.append(self.chunk(choice, entry, **self._prompt_fields(choice)))
        delta = self._delta(events)
        if delta or choice.finish_reason or self._body.logprobs or self._body.return_token_ids:
            entry = self._scored(self.entry(choice, delta=delta), choice)
            chunks.append(self.chunk(choice, entry))
        return b"".join(chunks)

    def beside_choices(self) -> Json:
        first = self.reply.choices[0]
        return super().beside_choices() | self._prompt_fields(first) | self.prompt_logprobs(first)

    def whole_choice(self, choice: Choice) -> Json:
        reasoning, calls = choice.text("reasoning"), choice.calls
        content = self._body.echoed + choice.text("content")
        message: Json = {"role": "assistant", "content": content or (None if choice.parts else "")}
        message |= self._reasoning(reasoning or None)
        if calls:
            message["tool_calls"] = [self._call(call, self._whole_text(call), opens=True) for call in calls]
        return self._scored(self.entry(choice, message=message), choice)

    def _delta(self, events: list[ReplyEvent]) -> Json:
        texts: dict[ReplyPart, list[str]] = {}
        opened = set()
        for action, part, text in events:
            if action == "open":
                opened.add(part)
            if part.kind == "call" and part.name in self._custom:
                reader = self._readers.setdefault(part, InputReader())
                text = reader.rest(part.text) if action == "close" and not part.cut else reader.feed(text)
            if text or action == "open":
                texts.setdefault(part, []).append(text)
        delta: Json = {}
        for part, fragments in texts.items():
            text = "".join(fragments)
            if part.kind == "content":
                delta["content"] = delta.get("content", "") + text
            elif part.kind == "reasoning":
                delta |= self._reasoning(text)
            else:
                call = self._call(part, text, opens=part in opened)
                delta.setdefault("tool_calls", []).append({"index": part.call_index} | call)
        return delta

    def _reasoning(self, text: str | None) -> Json:
        """Clients are split between the two names."""
        return {"reasoning": text, "reasoning_content": text} if self._body.include_reasoning else {}

    def _scored(self, entry: Json, choice: Choice) -> Json:
        """Adds the tokens that are not sent yet. Those of hidden reasoning would spell it out."""
        start = self._tokens_sent[choice.index]
        if not self._body.include_reasoning:
            start = max(start, choice.reasoning_tokens)
        end = len(choice.tokens) if self._body.include_reasoning or choice.is_past_reasoning else 0
        self._tokens_sent[choice.index] = end
        if self._body.logprobs:
            entry["logprobs"] = {
                "content": self.scores.for_chat(choice.tokens[start:end], choice.scores[start:end])
            }
        if self._body.return_token_ids:
            entry["token_ids"] = choice.tokens[start:end]
        return entry

    def _prompt_fields(self, choice: Choice) -> Json:
        fields: Json = {"prompt_token_ids": list(choice.prompt)} if self._body.return_token_ids else {}
        if self._body.return_prompt_text:
            fields["prompt_text"] = self._vocabulary.decode(choice.prompt)
        return fields

    def _whole_text(self, call: ReplyPart) -> str:
        return custom_input(call.text) if call.name in self._custom else call.text

    def _call(self, part: ReplyPart, text: str, opens: bool) -> Json:
        kind, field = ("custom", "input") if part.name in self._custom else ("function", "arguments")
        if not opens:
            return {kind: {field: text}}
        return {"id": part.call_id, "type": kind, kind: {"name": part.name, field: text}}
