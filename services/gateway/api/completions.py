"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, cast

from fastapi import Response
from pydantic import Field

from fourstroke.gateway.api.choices import ChoicesBody, ChoicesWriter
from fourstroke.gateway.api.offsets import locate_output, locate_prompt
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import GenerationRequest, Prompt
from fourstroke.gateway.protocol.schema import Count, Many, TokenId
from fourstroke.v1.request_pb2 import Progress, Score

routes = Routes()

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody):
    unsupported = (*ChoicesBody.unsupported, "suffix", "prompt_embeds")

    prompt: Annotated[
        str | Many[TokenId] | Many[str] | Many[Many[TokenId]], Field(union_mode="left_to_right")
    ]
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True
    best_of: Count | None = None

    @property
    def prompts(self) -> Sequence[Prompt]:
        if isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int)):
            return [self.prompt]
        return cast(list[Prompt], self.prompt)

    def to_request(self) -> GenerationRequest:
        if not self.prompts:
            raise ApiError("prompt is an empty list; it needs a text or token ids.", "prompt")
        if self.best_of not in (None, 1, self.n):
            raise ApiError("This server does not support best_of; ask for n choices instead.", "best_of")
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return GenerationRequest(
            self.prompts,
            self,
            self.max_tokens,
            n=self.n,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
            routed_experts_start=self.routed_experts_start,
            add_special_tokens=self.add_special_tokens,
            response_format=self.response_format,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
        )


class CompletionWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, reply: Reply, body: CompletionBody, model: ServedModel, forces_usage: bool = False
    ) -> None:
        super().__init__(reply, body, model, forces_usage)
        self._body = body
        self._vocabulary = model.vocabulary
        self.repeats_prompt |= body.echo
        self._offsets = [0] * len(reply.choices)

    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        text = "".join([event.text for event in events])
        return self.chunk(
            choice, self._stretch(choice, text, progress.tokens, progress.scores, choice.deltas == 1)
        )

    def whole_choice(self, choice: Choice) -> Json:
        entry = self._stretch(choice, choice.text("content"), choice.tokens, choice.scores, first=True)
        return entry | self.prompt_logprobs(choice)

    def _stretch(
        self, choice: Choice, text: str, tokens: Sequence[int], scores: Sequence[Score | None], first: bool
    ) -> Json:
        body = self._body
        entry = self.entry(choice, text=text)
        if body.return_token_ids:
            entry["token_ids"] = list(tokens)
            if first:
                entry["prompt_token_ids"] = list(choice.prompt)
        echoed: list[int] = []  # where the prompt's tokens start
        if body.echo and first:
            prompt = body.prompts[choice.index // body.n]
            framed = isinstance(prompt, str) and body.add_special_tokens
            is_as_sent = isinstance(prompt, str) and body.truncate_prompt_tokens is None
            shown = str(prompt) if is_as_sent else self._decode(choice.prompt, framed)
            entry["text"], self._offsets[choice.index] = shown + text, len(shown)
            if body.logprobs is not None:
                echoed = locate_prompt(self._vocabulary, choice.prompt, shown, framed)
        if body.logprobs is not None:
            *offsets, self._offsets[choice.index] = locate_output(
                self._vocabulary, tokens, self._offsets[choice.index], body.skip_special_tokens
            )
            if echoed:
                tokens, scores = [*choice.prompt, *tokens], [None, *choice.prompt_scores, *scores]
            named = body.logprob_token_ids  # their scores hold the token's own as well
            count = max(body.logprobs, len(named) + 1) if named else body.logprobs
            entry["logprobs"] = self.scores.for_completion(tokens, scores, count, echoed + offsets)
        return entry

    def _decode(self, prompt: Sequence[int], framed: bool) -> str:
        vocabulary = self._vocabulary
        opening, closing = (len(vocabulary.opening), len(vocabulary.closing)) if framed else (0, 0)
        return vocabulary.decode(prompt[opening : len(prompt) - closing])


@routes.takes("/v1/completions", CompletionBody)
async def complete(gateway: Gateway, body: CompletionBody) -> Response:
    """Continue one or more raw prompts."""
    reply = await gateway.admit(body.to_request, gateway.reply_id("cmpl-", body))
    writer = CompletionWriter(reply, body, gateway.model, gateway.settings.enable_force_include_usage)
    return gateway.answer(writer, body.stream)
