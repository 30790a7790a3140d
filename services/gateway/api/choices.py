"""What completions and chat completions share: their options, and an envelope around a list of choices."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import orjson
from pydantic import model_validator

from fourstroke.gateway.api.logprobs import ScoreWriter
from fourstroke.gateway.api.routed_experts import encode_routed_experts
from fourstroke.gateway.engine.reply import Choice, Reply, Usage
from fourstroke.gateway.http.streaming import ReplyWriter
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.protocol.schema import Count, Positive, SamplingFields, Shape

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(SamplingFields):
    unsupported = (*SamplingFields.unsupported, "return_weight_versions")

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Positive = 1
    stream_options: StreamOptions | None = None
    response_format: Json | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    routed_experts_prompt_start: Count = 0

    @property
    def routed_experts_start(self) -> int | None:
        """As in vLLM, a stream has no routed experts."""
        return None if self.stream else self.routed_experts_prompt_start

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed; leave out one of them.", "prompt_logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self


class ChoicesWriter(ReplyWriter):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, reply: Reply, body: ChoicesBody, model: ServedModel, forces_usage: bool = False
    ) -> None:
        super().__init__(reply)
        self.scores = ScoreWriter(model.vocabulary, body.return_tokens_as_token_ids)
        self._options = body.stream_options or StreamOptions()
        self._includes_usage = self._options.include_usage or forces_usage
        self.repeats_prompt = body.return_token_ids or body.prompt_logprobs is not None
        self._written_scores: tuple[object, orjson.Fragment] | None = None  # of the latest prompt
        self._stop_tokens = set(body.stop_token_ids)
        self._prompt_logprobs = body.prompt_logprobs
        self._routed_experts_start = body.routed_experts_prompt_start
        # Most of a chunk never changes, so it is encoded once.
        self._chunk_start = b"data: " + dump_json(self._envelope(self.chunk_object))[:-1] + b","

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def beside_choices(self) -> Json:
        return {"usage": _usage(self.reply.usage)}

    def whole(self) -> Json:
        choices = list(map(self._whole_entry, self.reply.choices))
        return self._envelope(self.whole_object) | {"choices": choices} | self.beside_choices()

    def whole_in_pieces(self) -> Iterator[bytes]:
        before = dump_json(self._envelope(self.whole_object))[:-1] + b',"choices":['
        for choice in self.reply.choices:
            yield before + dump_json(self._whole_entry(choice))
            before = b","
        yield b"]," + dump_json(self.beside_choices())[1:]

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> bytes:
        if not self._includes_usage:
            return _DONE
        return self._event({"choices": [], "usage": _usage(self.reply.usage)}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (dump_json(error.for_openai()), _DONE)

    def chunk(self, choice: Choice, entry: Json, **fields: Any) -> bytes:
        fields["choices"] = [entry]
        if self._includes_usage and self._options.continuous_usage_stats:
            fields["usage"] = _usage(Usage.of([choice]))
        return self._event(fields)

    def entry(self, choice: Choice, **fields: Any) -> Json:
        entry = {"index": choice.index, **fields, "logprobs": None, "finish_reason": choice.finish_reason}
        if choice.finish_reason:
            asked_for = choice.end_token in self._stop_tokens
            entry["stop_reason"] = choice.end_token if asked_for else choice.stop_string
            if choice.finish_reason == "repetition":
                entry["stop_reason"] = "repetition_detected"
        return entry

    def prompt_logprobs(self, choice: Choice) -> Json:
        if (count := self._prompt_logprobs) is None:
            return {}
        if self._written_scores is None or self._written_scores[0] is not choice.prompt_scores:
            written = dump_json(self.scores.for_prompt(choice.prompt, choice.prompt_scores, count))
            self._written_scores = choice.prompt_scores, orjson.Fragment(written)
        return {"prompt_logprobs": self._written_scores[1]}

    def _whole_entry(self, choice: Choice) -> Json:
        return self.whole_choice(choice) | self._routed_experts(choice)

    def _routed_experts(self, choice: Choice) -> Json:
        if not choice.routed_experts:
            return {}
        positions = range(self._routed_experts_start, len(choice.prompt) + len(choice.tokens) - 1)
        return {"routed_experts": encode_routed_experts(choice.routed_experts, positions)}

    def _event(self, fields: Json) -> bytes:
        return b"%b%b\n\n" % (self._chunk_start, dump_json(fields)[1:])

    def _envelope(self, kind: str) -> Json:
        reply = self.reply
        return {"id": reply.id, "object": kind, "created": reply.created, "model": reply.model}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
