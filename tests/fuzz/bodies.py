"""Request bodies, drawn from the routes' own types or from the cases, go all the way to jobs."""

import base64
import json
from copy import deepcopy
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from fourstroke.common.tokens import unpack_ids
from fourstroke.gateway.api.chat.body import ChatBody, ReplayBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.messages.tools import TypedTool
from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.api.responses.items import SettingsItem
from fourstroke.gateway.api.sealing import seal
from fourstroke.gateway.http.bodies import parse_body
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import dump_json, parse_json
from fourstroke.gateway.protocol.request import Conversation
from fourstroke.gateway.protocol.schema import OtherType
from fourstroke.gateway.response_store import History
from fourstroke.gateway.response_store.turns import StoredTurn
from tests.fuzz.schemas import any_pattern, any_schema, load_grammar
from tests.fuzz.values import ATOMS, NUMBERS, any_text, any_value, damage_text, damage_value, read_cases

SHAPES = {
    "/v1/chat/completions": ChatBody,
    "/v1/chat/completions/replay": ReplayBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
_TWINS = {"/tokenize": "/v1/chat/completions", "/v1/messages/count_tokens": "/v1/messages"}
CASES = [
    (_TWINS.get(case["path"], case["path"]), {"max_tokens": 9} | case["body"])
    for case in read_cases("requests.json") + read_cases("clients.json")
    if len(json.dumps(case.get("body", " " * 9999))) < 9999
]
MARKER, LOOKALIKE = "<|user|>", "<|usor|>"
_ATOMS = [*ATOMS, *[MARKER] * 6, "\ud83d", "{{ 1 }}", "Hello there. "]
_OTHER_TYPES = [
    *("image_url", "input_image", "redacted_thinking", "web_search_tool_result", "web_search_call", "other"),
    *("image_generation_call", "computer_call_output", "web_search", "bash_20250124", "shell", "base64"),
    *("text_editor_20250728", "web_search_20250305", "tool_search_tool_bm25", "clear_thinking_20251015"),
    *("text", "content", "local", "timeout"),
]
_OTHER_KEYS = ["content", "name", "action", "arguments", "result", "output", "tool_use_id", "operation"]
_VARIABLES = ["enable_thinking", "thinking", "reasoning_effort", "clear_thinking", "documents", "bos_token"]
_SELDOM = (TypedTool, OtherType, SettingsItem)  # most of these are refused
_OFTEN = {"content", "tools", "tool_calls", "function", "input", "output", "parameters", "input_schema"}
_OFTEN |= {"id", "call_id", "tool_call_id", "tool_use_id", "arguments", "name", "type", "text"}


def _text(draw):
    return any_text(draw, _ATOMS, 5)


def _grammar(draw):
    sources = [
        'start: item ("," start)?\nitem: /[a-z]+/ | "(" start ")" | NUMBER\nNUMBER: /[0-9]{1,3}/',
        'root ::= "[" list "]"\nlist ::= [a-z]+ ("," list)? # items\n',
        'start: a\na: "x" b\n  | "y"\nb: ["z" a]\n%ignore " "',
    ]
    source = draw.choice(sources)
    return damage_text(draw, source, [*'()[]|?*+:"\n/{}', "start", "a"]) if draw.random() < 0.7 else source


def _answer(draw):
    choices = [_text(draw) for _ in range(draw.randrange(4))]
    schema, pattern = any_schema(draw), damage_text(draw, any_pattern(draw))
    kinds = [{"json": schema}, {"json": json.dumps(schema)}, {"regex": pattern}, {"choice": choices}]
    return draw.choice([*kinds, {"grammar": _grammar(draw)}])


def _arguments(draw):
    value = {_text(draw): any_value(draw, text=_text) for _ in range(draw.randrange(3))}
    return draw.choice([value, json.dumps(value), damage_text(draw, json.dumps(value)), any_value(draw)])


def _format(draw):
    schema = any_schema(draw)
    kind = draw.choice(["text", "json_object", "json_schema", "json_schema"])
    return {"type": kind, "schema": schema, "json_schema": {"schema": schema}}


def _plain(draw):
    return _text(draw).encode(errors="replace")


# By a field's name and type, values that mean something there.
_MEANINGFUL = {
    (name, kind): make
    for names, kind, make in [
        ("name namespace", str, lambda draw: draw.choice(["f", "f", "g", "read_file", "shell", "f__g"])),
        ("id call_id tool_call_id tool_use_id", str, lambda draw: draw.choice("abc")),
        ("type", str, lambda draw: draw.choice(_OTHER_TYPES)),
        ("signature encrypted_content", str, lambda draw: seal(_plain(draw).decode())),
        ("data file_data", str, lambda draw: base64.b64encode(_plain(draw)).decode()),
        ("arguments input", Any, _arguments),
        ("parameters input_schema json_schema", dict, lambda draw: any_schema(draw, "object")),
        ("response_format format", dict, _format),
        ("structured_outputs", dict, _answer),
        ("chat_template_kwargs", dict, lambda draw: {draw.choice(_VARIABLES): any_value(draw, 1, _text)}),
        ("logit_bias", dict, lambda draw: {str(draw.randrange(300)): draw.choice(NUMBERS)}),
    ]
    for name in names.split()
}


def any_instance(draw, kind, name=""):
    """JSON of a pydantic type, for the field `name`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if (make := _MEANINGFUL.get((name, origin or kind))) and draw.random() < 0.95:
        return make(draw)
    if origin is Annotated:
        return any_instance(draw, arguments[0], name)
    if kind is NoneType:
        return None
    if origin in (Union, UnionType):
        options = [each for each in arguments if each not in (NoneType, *_SELDOM) or draw.random() < 0.1]
        return any_instance(draw, draw.choice(options), name) if options else None
    if origin is Literal:
        return draw.choice(arguments)
    if origin is list:
        return [any_instance(draw, arguments[0]) for _ in range(draw.choice([0, *[1, 2, 3] * 8, 6]))]
    if origin is dict:
        return {_text(draw): any_instance(draw, arguments[1]) for _ in range(draw.randrange(3))}
    if kind in (int, float):
        return draw.choice(NUMBERS if draw.random() < 0.2 else [0, 1, 1, 2, 9 if kind is int else 0.5])
    if kind is not Any and issubclass(kind, BaseModel):
        return _any_object(draw, kind)
    return draw.random() < 0.5 if kind is bool else _text(draw) if kind is str else any_value(draw, 2, _text)


def _any_object(draw, shape):
    rarely = min(0.4, 3 / len(shape.model_fields))
    fields = {
        field.alias or name: any_instance(draw, field.annotation, name)
        for name, field in shape.model_fields.items()
        if name != "model" and (field.is_required() or draw.random() < (0.95 if name in _OFTEN else rarely))
    }
    if shape.model_config.get("extra") == "allow":
        fields |= {key: any_value(draw, 2, _text) for key in draw.sample(_OTHER_KEYS, 2)}
    return fields


def check_body(fronts, paths, draw, shown):
    """A body is refused as the client's mistake, or gives jobs that the other services can run."""
    path, front = draw.choice(paths), draw.choice(fronts)
    if draw.random() < 0.25:
        fields = deepcopy(draw.choice([body for own, body in CASES if own == path]))
        fields.pop("model", None)
        damages = draw.randint(1, 2)
    else:
        fields, damages = any_instance(draw, SHAPES[path]), draw.choice([0, 0, 0, 0, 1, 2])
    for _ in range(damages):
        damage_value(draw, fields)
    text = json.dumps(fields)
    text = damage_text(draw, text) if draw.random() < 0.02 else text
    context = draw.choice([600, 2000, *[50_000] * 6])
    shown += [path, fronts.index(front), context, text]
    try:
        request, source = _translate(front, path, text)
        jobs = front.processor.process(request, "id", context).jobs
    except ApiError as error:
        assert 400 <= error.status < 500
        assert dump_json([error.for_openai(), error.for_anthropic()])
        return "refused"
    for job in jobs:
        _check_job(front, job, context)
    conversation = request.source
    if isinstance(conversation, Conversation) and not request.sampling.truncate_prompt_tokens:
        ids = list(unpack_ids(jobs[0].request.prompt))
        # DeepSeek's templates move system messages to the front, where a continued one ends the prompt.
        ends_early = conversation.continue_final_message and conversation.messages[-1].role == "system"
        if not (conversation.drops_oldest or ends_early):
            _check_prompt(front, path, text, conversation, ids)
        if source:
            _check_storing(source)
    return "grammar" if jobs[0].request.sampling.grammar else "served"


def _translate(front, path, text):
    body = parse_body(text.encode(), SHAPES[path], front.settings)
    if not isinstance(body, ResponsesBody):
        return body.to_request(), None
    source = ResponsesInput(body, None, {})
    return body.to_request(source.conversation(), source.text_options.format), source


def _check_job(front, job, context):
    request = job.request
    for part in filter(None, (request, job.decoding, job.script)):
        assert type(part).FromString(part.SerializeToString()) == part
    prompt = unpack_ids(request.prompt)
    assert all(0 <= token < front.model.vocabulary.size for token in (*prompt, *request.end_tokens))
    assert job.script or 0 < len(prompt) <= context - request.max_tokens
    assert request.sampling.min_tokens <= request.max_tokens
    if request.sampling.grammar and not request.sampling.choice:
        load_grammar(request.sampling.grammar)


def _check_prompt(front, path, text, conversation, ids):
    """Nothing that a user or a tool said is lost, and none of it becomes a special token."""
    vocabulary = front.model.vocabulary
    prompt = vocabulary.decode(ids)
    for message in conversation.messages:
        for part in message.parts or [message.content] if message.role in ("user", "tool") else ():
            escaped = json.dumps(part.strip(), ensure_ascii=False)[1:-1].strip()  # as Llama has results
            assert part.strip() in prompt or escaped in prompt, part
    if MARKER in text and LOOKALIKE not in text:
        harmless = front.ids(_translate(front, path, text.replace(MARKER, LOOKALIKE))[0])
        assert [*filter(vocabulary.is_special, ids)] == [*filter(vocabulary.is_special, harmless)]


def _check_storing(source):
    """A stored input reads as it did when it was sent."""
    turn = StoredTurn(parse_json(dump_json(source.stored("resp_" + "0" * 32))), [])
    continued = ResponsesInput(source.body.model_copy(update={"input": []}), History("", [turn]), {})
    sent, kept = source.conversation(), continued.conversation()
    for before, after in zip(sent.messages, kept.messages, strict=True):
        assert (before.role, before.content, before.reasoning) == (after.role, after.content, after.reasoning)
        assert [call.arguments for call in before.calls] == [call.arguments for call in after.calls]
    assert sent.tools == kept.tools
