"""The input processor checks a request against the model and the limits, and turns it into jobs."""

import secrets
from copy import deepcopy
from dataclasses import dataclass, replace

from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.engine.jobs import Job
from fourstroke.gateway.engine.reply import Choice, Reply
from fourstroke.gateway.inputs.constraints.compilers import GrammarCompilers
from fourstroke.gateway.inputs.limits import check_expansion, check_limits
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.output_format import decoding_params, request_grammar
from fourstroke.gateway.inputs.replay import scripted_log
from fourstroke.gateway.inputs.sampling import sampling_params, scored_tokens
from fourstroke.gateway.inputs.stopping import (
    end_tokens,
    is_answer,
    output_bounds,
    repetition_detection,
    room_for_output,
    turn_markers,
)
from fourstroke.gateway.inputs.thinking_budget import thinking_budget
from fourstroke.gateway.inputs.tokenizing import TokenizedPrompts, fit_conversation, tokenize_prompts
from fourstroke.gateway.memory import hold
from fourstroke.gateway.owners import current_tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.request_pb2 import Request

_CONTEXT_TOKENS = 8  # enough of a prompt to finish a character that it begins
_JOB_BYTES = 8 << 10  # of the objects around one choice
_ENTRY_BYTES = 64  # that an end token, a bias or a bad word takes in each service's copy of a choice


@dataclass(frozen=True)
class InputProcessor:
    model: ServedModel
    settings: GatewaySettings
    compilers: GrammarCompilers | None = None

    def process(self, request: GenerationRequest, reply_id: str, context: int) -> Reply:
        """The reply gets one job for each prompt and choice, in that order. Raises ApiError."""
        model, settings = self.model, self.settings
        check_limits(request, settings)
        request = replace(request, sampling=model.defaults.complete(request.sampling))
        sampling = sampling_params(model, request.sampling)
        request = fit_conversation(model, settings, request, context)
        # A replay runs no model, so the context does not bind it.
        prompts = tokenize_prompts(model, settings, request, None if request.script else context)
        decoding = decoding_params(model, request, prompts.thinking)
        if loops := repetition_detection(request.sampling):
            decoding.repetition_detection.CopyFrom(loops)
        sampling.grammar = request_grammar(model, settings, request, prompts.thinking, self.compilers)
        plain_ends = end_tokens(model, request.sampling)
        answer_ends = plain_ends | turn_markers(model, request.sampling, constrained=bool(sampling.grammar))
        ends = [answer_ends if is_answer(model, request, ids) else plain_ends for ids in prompts.ids]
        script = scripted_log(model, settings, request.script, ends[0]) if request.script else None

        shared = sum(part.ByteSize() for part in (sampling, decoding, script) if part)
        shared += _ENTRY_BYTES * (len(answer_ends) + len(sampling.logit_bias) + len(sampling.bad_words))
        expanded = request.n * sum(shared + 4 * len(ids) for ids in prompts.ids)
        check_expansion(expanded, settings)
        hold(expanded * 3 // 2 + request.n * len(prompts.ids) * _JOB_BYTES)  # some of it is also on its way

        tenant = current_tenant.get()
        jobs: list[Job] = []
        for ids, own_ends in zip(prompts.ids, ends, strict=True):
            first = Request(
                prompt=pack_ids(ids),
                end_tokens=sorted(own_ends),
                sampling=sampling,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                routed_experts_start=_routed_experts_start(request, len(ids)),
                priority=request.sampling.priority,
                cache_salt=request.sampling.cache_salt,
                tenant=tenant.owner,
                weight=tenant.weight,
            )
            least, most = output_bounds(model, request, len(ids))
            if not script:
                first.max_tokens = room_for_output(request, most, len(ids), context)
                first.sampling.min_tokens = least = min(least, first.max_tokens)
            first.logprob_token_ids.extend(scored_tokens(model, request, first.max_tokens))
            if budget := thinking_budget(model.vocabulary, request, ids, first, decoding):
                first.sampling.thinking_budget.CopyFrom(budget)
            seed = request.sampling.seed
            first.sampling.seed = secrets.randbits(64) if seed is None else seed % 2**64
            if not isinstance(request.source, Conversation):
                decoding = deepcopy(decoding)
                decoding.context[:] = ids[-_CONTEXT_TOKENS:]
            decoding.min_tokens = least
            for choice in range(request.n):
                job = Job(deepcopy(first), decoding, deepcopy(script))
                if choice:  # the prompt is scored once
                    job.request.ClearField("prompt_logprobs")
                job.request.id = f"{reply_id}-{len(jobs)}"
                job.request.sampling.choice = choice
                if job.script:
                    job.script.id = job.request.id
                jobs.append(job)
        choices = [Choice(index, prompts.ids[index // request.n]) for index in range(len(jobs))]
        for each in choices:
            each.prompt_scores = choices[each.index - each.index % request.n].prompt_scores
        return Reply(reply_id, model.resolve(request.sampling.model), jobs, choices, request.n)

    def tokenize(self, request: GenerationRequest, context: int | None = None) -> TokenizedPrompts:
        if context:
            request = fit_conversation(self.model, self.settings, request, context)
        return tokenize_prompts(self.model, self.settings, request)


def _routed_experts_start(request: GenerationRequest, prompt_tokens: int) -> int | None:
    if (start := request.routed_experts_start) and start > prompt_tokens:
        name = "routed_experts_prompt_start"
        raise ApiError(f"{name} is {start}, but the prompt has only {prompt_tokens} tokens.", name)
    return start
