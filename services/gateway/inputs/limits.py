"""The stated limits on one request. Each refusal names the flag that raises it."""

from collections.abc import Collection

from fourstroke.common.settings import flag_name
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import dump_json
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest
from fourstroke.gateway.settings import GatewaySettings


def check_limits(request: GenerationRequest, settings: GatewaySettings) -> None:
    def check(amount: int, what: str, param: str, setting: str) -> None:
        if amount > (limit := getattr(settings, setting)):
            raise ApiError(f"{what} is {amount}, and the limit is {limit} ({flag_name(setting)}).", param)

    source, fields = request.source, request.sampling
    prompts, tools = (1, source.tools) if isinstance(source, Conversation) else (len(source), ())
    stops = fields.stop_strings
    check(request.n, "n", "n", "max_n")
    check(prompts * request.n, "The number of prompts times n", "prompt", "max_sequences")
    scored = "top_logprobs" if isinstance(source, Conversation) else "logprobs"
    check(request.logprobs or 0, scored, scored, "max_logprobs")
    check(request.prompt_logprobs or 0, "prompt_logprobs", "prompt_logprobs", "max_logprobs")
    check(len(stops), "The number of stop strings", "stop", "max_stop_strings")
    check(max(map(len, stops), default=0), "The length of a stop string", "stop", "max_stop_length")
    check(len(tools), "The number of tools", "tools", "max_tools")
    schemas = [
        ("response_format", request.response_format),
        ("structured_outputs", fields.structured_outputs),
    ]
    for param, schema in [*schemas, *(("tools", tool.get("parameters")) for tool in tools)]:
        if schema:
            check(
                len(dump_json(schema)), f"The size in bytes of a schema in {param}", param, "max_schema_bytes"
            )
    if request.max_tokens is not None and fields.min_tokens > request.max_tokens:
        raise ApiError(f"min_tokens cannot exceed max_tokens, which is {request.max_tokens}.", "min_tokens")


def constrained_field(request: GenerationRequest) -> str | None:
    """A field that holds a client's schema or grammar, if one is to be enforced."""
    if request.sampling.structured_outputs:
        return "structured_outputs"
    if request.response_format and request.response_format.get("type") != "text":
        return "response_format"
    tools = request.source.tools if isinstance(request.source, Conversation) else ()
    is_forced = request.tool_choice == "required" or request.named_tool is not None
    return "tools" if is_forced or any(tool.get("strict") for tool in tools) else None


def may_expand(request: GenerationRequest) -> bool:
    """Whether it can take far more memory than its size: by a grammar, or by mentions of a tool."""
    messages = request.source.messages if isinstance(request.source, Conversation) else ()
    return bool(constrained_field(request)) or any(message.revealed_tools for message in messages)


def check_expansion(size: int, settings: GatewaySettings) -> None:
    """Each choice travels with its own copy of prompt, grammar and tools, on links that all clients share."""
    if size > (limit := settings.max_expanded_bytes):
        problem = f"Copied for each choice, this request takes {size} bytes, and the limit is {limit}"
        raise ApiError(f"{problem} (--max-expanded-bytes); ask for fewer choices or prompts.", "n")


def check_token_ids(ids: Collection[int], vocabulary_size: int, param: str) -> None:
    if (largest := max(ids, default=0)) >= vocabulary_size:
        message = f"The token id {largest} in {param} is outside the vocabulary of {vocabulary_size} tokens."
        raise ApiError(message, param)


def too_many_tokens(param: str, settings: GatewaySettings) -> ApiError:
    limit = settings.max_tokenize_tokens
    return ApiError(f"{param} has more than {limit} tokens (--max-tokenize-tokens).", param)
