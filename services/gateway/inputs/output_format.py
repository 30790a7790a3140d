"""The worker's grammar and the detok's parsing follow from a request's tools and format."""

from functools import partial

from fourstroke.common.formats import HERMES
from fourstroke.common.markup import TOOL_NAME
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar, has_exact_answer
from fourstroke.gateway.inputs.constraints.compilers import GrammarCompilers
from fourstroke.gateway.inputs.limits import constrained_field
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import Decoding, Thinking


def decoding_params(model: ServedModel, request: GenerationRequest, thinking: Thinking.ValueType) -> Decoding:
    fields = request.sampling
    decoding = Decoding(
        stop=fields.stop_strings,
        include_stop_string=fields.include_stop_str_in_output,
        keep_special_tokens=not fields.skip_special_tokens,
        thinking=thinking,
    )
    if thinking and isinstance(source := request.source, Conversation):
        # The blank lines of a continued thought are not at its start, and a grammar's answer is exact.
        template = model.require_template(bool(source.tools))
        decoding.trim_reasoning = template.trims_reasoning and not source.continue_final_message
        decoding.trim_content = not has_exact_answer(fields.structured_outputs)
    if (tools := _callable_tools(request)) and request.tool_choice != "none":
        tool_format = model.require_template(with_tools=True).tool_format
        decoding.tool_format = tool_format.number
        decoding.single_call = not request.parallel_tool_calls
        for tool in tools:
            if tool_format.argument_tags and not TOOL_NAME.fullmatch(tool["name"]):
                problem = "cannot be called: a name may hold only letters, digits, '_', '-' and '.'."
                raise ApiError(f"The tool {quote(tool['name'])} {problem}", "tools")
            decoding.tool_schemas[tool["name"]] = dump_json(tool.get("parameters", {})).decode()
    return decoding


def request_grammar(
    model: ServedModel,
    settings: GatewaySettings,
    request: GenerationRequest,
    thinking: Thinking.ValueType,
    compilers: GrammarCompilers | None,
) -> str:
    """Without `compilers`, it is built in this process."""
    tools = _callable_tools(request)
    left_to_model = tools and request.tool_choice == "auto" and not request.named_tool
    if left_to_model and not settings.enable_auto_tool_choice:
        raise ApiError("tool_choice auto needs a server with --enable-auto-tool-choice.", "tool_choice")
    template = model.require_template(with_tools=True) if tools else model.template
    # A model that never learnt tools, if forced to call, repeats its call rather than end the turn.
    would_loop = request.tool_choice == "required" and not (template and template.knows_tools)
    field = constrained_field(request)
    build = partial(compilers.build, field) if compilers and field else build_grammar
    try:
        return build(
            response_format=request.response_format,
            structured_outputs=request.sampling.structured_outputs,
            tools=[Tool(t["name"], t.get("parameters"), t.get("strict", False)) for t in tools],
            tool_choice=request.tool_choice,
            named_tool=request.named_tool,
            parallel_tool_calls=request.parallel_tool_calls and not would_loop,
            tool_format=template.tool_format if template else HERMES,
            thinking=thinking,
        )
    except ConstraintError as error:
        raise ApiError(error.message, error.param) from None


def _callable_tools(request: GenerationRequest) -> list[Json]:
    tools = request.source.tools if isinstance(request.source, Conversation) else ()
    allowed = request.allowed_tools
    if allowed and (missing := allowed.difference(tool["name"] for tool in tools)):
        raise ApiError(f"tool_choice allows {quote(min(missing))}, which is not in tools.", "tool_choice")
    return [tool for tool in tools if allowed is None or tool["name"] in allowed]
