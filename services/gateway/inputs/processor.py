"""Checks a request against the model and the limits, and turns it into jobs."""

import secrets
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from fourstroke.common.markup import TOOL_NAME
from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.engine.jobs import Job
from fourstroke.gateway.engine.reply import Choice, Reply
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from fourstroke.gateway.inputs.limits import check_expansion, check_limits, check_token_ids, too_many_tokens
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.prompts.vocabulary import Segment, TooManyTokens
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow, quote
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest, Prompt, Script
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import (
    CALL_FORMAT_JSON,
    CALL_FORMAT_TAGS,
    THINKING_UNSPECIFIED,
    Decoding,
    Thinking,
)
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_LENGTH, Progress, Request, Sampling

_CONTEXT_TOKENS = 8  # enough of a prompt to finish a character that it begins
_TINY = 1e-5  # a temperature or top_p below this is greedy, and could vanish in float32


@dataclass(frozen=True)
class TokenizedPrompts:
    ids: list[Sequence[int]]
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED


@dataclass(frozen=True)
class InputProcessor:
    model: ServedModel
    settings: GatewaySettings

    def process(self, request: GenerationRequest, reply_id: str, context: int) -> Reply:
        """One job for each prompt and choice, in that order. Raises ApiError."""
        check_limits(request, self.settings)
        request = replace(request, sampling=self.model.defaults.complete(request.sampling))
        sampling = self._sampling(request.sampling)
        # A replay runs no model, so the context does not bind it.
        prompts = self.tokenize(request, None if request.script else context)
        decoding = self._decoding(request, prompts.thinking)
        sampling.grammar = self._grammar(request, prompts.thinking)
        end_tokens = self._end_tokens(request.sampling)
        answer_ends = end_tokens | self._turn_markers(request.sampling, constrained=bool(sampling.grammar))
        ends = [answer_ends if self._is_answer(request, ids) else end_tokens for ids in prompts.ids]
        script = self._script(request.script, ends[0]) if request.script else None

        shared = sum(part.ByteSize() for part in (sampling, decoding, script) if part) + 4 * len(answer_ends)
        check_expansion(request.n * sum(shared + 4 * len(ids) for ids in prompts.ids), self.settings)

        jobs: list[Job] = []
        for ids, own_ends in zip(prompts.ids, ends, strict=True):
            first = Request(
                prompt=pack_ids(ids),
                end_tokens=sorted(own_ends),
                sampling=sampling,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                priority=request.sampling.priority,
                cache_salt=request.sampling.cache_salt,
            )
            least, most = self._output_bounds(request, len(ids))
            if not script:
                first.max_tokens = _room_for_output(request, most, len(ids), context)
                first.sampling.min_tokens = least = min(least, first.max_tokens)
            seed = request.sampling.seed
            first.sampling.seed = secrets.randbits(64) if seed is None else seed % 2**64
            if not isinstance(request.source, Conversation):
                decoding = deepcopy(decoding)
                decoding.context[:] = ids[-_CONTEXT_TOKENS:]
            decoding.min_tokens = least
            for choice in range(request.n):
                job = Job(deepcopy(first), decoding, deepcopy(script))
                job.request.id = f"{reply_id}-{len(jobs)}"
                job.request.sampling.choice = choice
                if job.script:
                    job.script.id = job.request.id
                jobs.append(job)
        choices = [Choice(index, prompts.ids[index // request.n]) for index in range(len(jobs))]
        return Reply(reply_id, self.model.resolve(request.sampling.model), jobs, choices, request.n)

    def tokenize(self, request: GenerationRequest, context: int | None = None) -> TokenizedPrompts:
        """Without a context to fit, only the limit on tokenizing applies."""
        source, salt = request.source, request.sampling.cache_salt
        limit = context or self.settings.max_tokenize_tokens

        def encode(segments: Sequence[Segment]) -> Sequence[int]:
            ids = vocabulary.encode(segments, limit, framed=request.add_special_tokens, salt=salt)
            if context and vocabulary.outgrows_model and (last := max(ids, default=0)) >= vocabulary.size:
                problem = "is in the model's tokenizer, but past the vocab_size of its config.json."
                raise ApiError(f"The token {quote(vocabulary.name(last))} {problem}", _prompt_field(request))
            return ids

        def read(prompt: Prompt) -> Sequence[int]:
            if isinstance(prompt, str):
                return encode(vocabulary.find_specials(prompt))
            check_token_ids(prompt, vocabulary.size, "prompt")
            return prompt

        vocabulary = self.model.vocabulary
        try:
            if isinstance(source, Conversation):
                rendering = self.model.require_template(bool(source.tools)).render(source)
                return TokenizedPrompts([encode(rendering.segments)], rendering.thinking)
            return TokenizedPrompts([read(prompt) for prompt in source])
        except TooManyTokens as excess:
            if context:
                raise ContextOverflow(excess.count, context, _prompt_field(request)) from None
            raise too_many_tokens(_prompt_field(request), self.settings) from None

    def _sampling(self, fields: SamplingFields) -> Sampling:
        """The proto's zero switches a rule off, where the API's neutral value is often 1."""
        rules = dict(fields)
        return Sampling(
            temperature=0 if min(rules["temperature"], rules["top_p"]) < _TINY else rules["temperature"],
            top_p=rules["top_p"] if rules["top_p"] < 1 else 0,
            top_k=int(rules["top_k"]) if 0 < rules["top_k"] < self.model.vocabulary.size else 0,
            min_p=rules["min_p"],
            repetition_penalty=0 if rules["repetition_penalty"] == 1 else rules["repetition_penalty"],
            presence_penalty=fields.presence_penalty,
            frequency_penalty=fields.frequency_penalty,
            logit_bias=self._logit_bias(fields.logit_bias),
        )

    def _logit_bias(self, biases: dict[str, float]) -> dict[int, float]:
        for key in biases:
            if not (key.isascii() and key.isdecimal() and len(key) < 20):
                raise ApiError(f"The keys of logit_bias are token ids; {quote(key)} is none.", "logit_bias")
        clamped = {int(key): max(-100.0, min(100.0, bias)) for key, bias in biases.items()}
        check_token_ids(clamped, self.model.vocabulary.size, "logit_bias")
        return clamped

    def _end_tokens(self, fields: SamplingFields) -> set[int]:
        check_token_ids(fields.stop_token_ids, self.model.vocabulary.size, "stop_token_ids")
        return {*fields.stop_token_ids, *(() if fields.ignore_eos else self.model.end_tokens)}

    def _turn_markers(self, fields: SamplingFields, constrained: bool) -> frozenset[int]:
        """To a grammar, a marker that is not special is text, which must not cut a value short."""
        markers = frozenset() if fields.ignore_eos else self.model.turns.tokens
        return frozenset(filter(self.model.vocabulary.is_special, markers)) if constrained else markers

    def _is_answer(self, request: GenerationRequest, prompt: Sequence[int]) -> bool:
        """Otherwise the model may have to open a turn itself."""
        if isinstance(source := request.source, Conversation):
            return source.add_generation_prompt or source.continue_final_message
        return self.model.turns.is_answering(prompt)

    def _output_bounds(self, request: GenerationRequest, prompt_tokens: int) -> tuple[int, int | None]:
        """The fewest tokens and the most. Whatever the request states outranks the checkpoint."""
        fields, defaults, most = request.sampling, self.model.defaults, request.max_tokens
        if most is None:
            known = filter(None, (defaults.most_tokens(prompt_tokens), request.default_max_tokens))
            most = min((max(limit, fields.min_tokens) for limit in known), default=None)
        stated = "min_tokens" in fields.model_fields_set
        return fields.min_tokens if stated else defaults.least_tokens(prompt_tokens), most

    def _decoding(self, request: GenerationRequest, thinking: Thinking.ValueType) -> Decoding:
        fields = request.sampling
        decoding = Decoding(
            stop=fields.stop_strings,
            include_stop_string=fields.include_stop_str_in_output,
            keep_special_tokens=not fields.skip_special_tokens,
            thinking=thinking,
        )
        if (tools := _callable_tools(request)) and request.tool_choice != "none":
            decoding.call_format = self.model.require_template(with_tools=True).call_format
            decoding.single_call = not request.parallel_tool_calls
            for tool in tools:
                if decoding.call_format == CALL_FORMAT_TAGS and not TOOL_NAME.fullmatch(tool["name"]):
                    problem = "cannot be called: a name may hold only letters, digits, '_', '-' and '.'."
                    raise ApiError(f"The tool {quote(tool['name'])} {problem}", "tools")
                decoding.tool_schemas[tool["name"]] = dump_json(tool.get("parameters", {})).decode()
        return decoding

    def _grammar(self, request: GenerationRequest, thinking: Thinking.ValueType) -> str:
        tools = _callable_tools(request)
        left_to_model = tools and request.tool_choice == "auto" and not request.named_tool
        if left_to_model and not self.settings.enable_auto_tool_choice:
            raise ApiError("tool_choice auto needs a server with --enable-auto-tool-choice.", "tool_choice")
        template = self.model.require_template(with_tools=True) if tools else self.model.template
        # A model that never learnt tools, if forced to call, repeats its call rather than end the turn.
        would_loop = request.tool_choice == "required" and not (template and template.shows_tools)
        try:
            return build_grammar(
                response_format=request.response_format,
                structured_outputs=request.sampling.structured_outputs,
                tools=[Tool(t["name"], t.get("parameters"), t.get("strict", False)) for t in tools],
                tool_choice=request.tool_choice,
                named_tool=request.named_tool,
                parallel_tool_calls=request.parallel_tool_calls and not would_loop,
                call_format=template.call_format if template else CALL_FORMAT_JSON,
                thinking=thinking,
            )
        except ConstraintError as error:
            raise ApiError(error.message, error.param) from None

    def _script(self, script: Script, ends: set[int]) -> Progress:
        """The token log that the scheduler would have written."""
        vocabulary, limit = self.model.vocabulary, self.settings.max_tokenize_tokens
        try:
            output = script.output
            ids = vocabulary.encode([output], limit) if isinstance(output, str) else output
        except TooManyTokens:
            raise too_many_tokens("output", self.settings) from None
        if len(ids) > limit:
            raise too_many_tokens("output", self.settings)
        check_token_ids(ids, vocabulary.size, "output")
        if (end := next((place for place, token in enumerate(ids) if token in ends), None)) is not None:
            return Progress(tokens=ids[: end + 1], finish=FINISH_END_TOKEN)
        if script.ended_by == "length":
            return Progress(tokens=ids, finish=FINISH_LENGTH)
        if not self.model.end_tokens:
            raise ApiError("This model has no end token, so its output can only end by length.", "ended_by")
        return Progress(tokens=[*ids, self.model.end_tokens[0]], finish=FINISH_END_TOKEN)


def _room_for_output(request: GenerationRequest, most: int | None, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    if not prompt_tokens:
        raise ApiError("The prompt is empty; it needs at least one token.", _prompt_field(request))
    if room < (0 if most == 0 else 1):
        raise ContextOverflow(prompt_tokens, context, _prompt_field(request))
    return room if most is None else min(room, most)


def _callable_tools(request: GenerationRequest) -> list[Json]:
    tools = request.source.tools if isinstance(request.source, Conversation) else ()
    allowed = request.allowed_tools
    if allowed and (missing := allowed.difference(tool["name"] for tool in tools)):
        raise ApiError(f"tool_choice allows {quote(min(missing))}, which is not in tools.", "tool_choice")
    return [tool for tool in tools if allowed is None or tool["name"] in allowed]


def _prompt_field(request: GenerationRequest) -> str:
    return "messages" if isinstance(request.source, Conversation) else "prompt"
