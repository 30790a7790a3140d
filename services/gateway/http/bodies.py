"""Reads a request's body within the limits, and says exactly what is wrong with one that does not fit."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect, Request

from fourstroke.gateway.memory import TEXT_BYTES, WORK_PER_BYTE, expect_work, hold, workspace
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import (
    CONTAINER_WEIGHT,
    KEY_WEIGHT,
    Json,
    count_values,
    nests_deeper,
    parse_json,
)
from fourstroke.gateway.protocol.schema import Body
from fourstroke.gateway.settings import GatewaySettings

B = TypeVar("B", bound=Body)
M = TypeVar("M", bound=BaseModel)

_LARGE_BODY_BYTES = 1 << 15
_REQUEST_BYTES = 32 << 10  # of tasks, buffers and the like
_VALUE_BYTES = 48  # of a parsed value, with an array or object counted as CONTAINER_WEIGHT of them
_TOKENIZER_BYTES, _TOKENIZED_TOGETHER = 128, 1 << 20  # the work for each byte of one slice


async def read_body(request: Request, shape: type[B], settings: GatewaySettings) -> B:
    """The content type is not checked: `curl -d` sends a wrong one."""
    limit = settings.max_body_bytes
    data = bytearray()
    too_large = ApiError(f"The request body exceeds {limit} bytes (--max-body-bytes).", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    hold(_REQUEST_BYTES)
    try:
        async for chunk in request.stream():
            hold(len(chunk) * TEXT_BYTES)  # not by Content-Length, which costs a client nothing to claim
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The client left before it had sent the whole body.") from None
    expect_work(min(len(data), _TOKENIZED_TOGETHER) * _TOKENIZER_BYTES + len(data) * WORK_PER_BYTE)
    body = bytes(data)
    data.clear()
    if len(body) > _LARGE_BODY_BYTES:
        async with workspace():
            return await asyncio.to_thread(parse_body, body, shape, settings)
    return parse_body(body, shape, settings)


def parse_body(data: bytes, shape: type[B], settings: GatewaySettings) -> B:
    max_depth, max_values = settings.max_json_depth, settings.max_json_values
    too_deep = ApiError(f"The JSON body nests deeper than {max_depth} levels (--max-json-depth).")
    # Of a body with too many values only the beginning is parsed, which shows whether they are nested.
    values = count_values(data, max_values)
    if not (is_cut := values > max_values):
        hold(values * _VALUE_BYTES)
    try:
        fields = parse_json((data[:_LARGE_BODY_BYTES] if is_cut else data).removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        if not is_cut:
            raise ApiError(f"The request body is not valid JSON: {error}.") from None
    if is_cut:
        weights = f"an array or object counted as {CONTAINER_WEIGHT} and a key as {KEY_WEIGHT}"
        counted = f"{max_values} values, with {weights}"
        raise ApiError(f"The JSON body has over {counted} (--max-json-values).", status=413)
    if not isinstance(fields, dict):
        raise ApiError("The request body must be a JSON object.")
    if nests_deeper(fields, max_depth):
        raise too_deep
    for name in shape.unsupported:
        outer, _, inner = name.rpartition(".")
        holder = fields.get(outer) if outer else fields
        if isinstance(holder, dict) and holder.get(inner):
            raise ApiError(f"This server does not support {name}; leave it out.", name)
    return validate_fields(fields, shape)


def validate_fields(fields: Json, shape: type[M]) -> M:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_context=False), fields) from None


def _explain(mistakes: list[ErrorDetails], fields: Any) -> ApiError:
    """Each member of a union objects in its own way. The one that got furthest was probably meant."""
    located = [(_path(mistake, fields), mistake) for mistake in mistakes]
    path = max((path for path, _ in located if path[:1] == located[0][0][:1]), key=len)
    here = [mistake for found, mistake in located if found == path]
    specific = [mistake for mistake in here if not mistake["type"].endswith("_type")]
    texts = dict.fromkeys(_wording(mistake) for mistake in specific[:1] or here)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)[1:]
    problem = " or ".join(texts).replace(" or Input should be", " or")
    return ApiError(f"{param}: {problem}." if param else f"{problem}.", param or None)


def _wording(mistake: ErrorDetails) -> str:
    if mistake["type"] in ("model_type", "dict_type"):
        return "Input should be an object"
    return mistake["msg"].removeprefix("Value error, ")


def _path(mistake: ErrorDetails, value: Any) -> tuple[str | int, ...]:
    """Pydantic's location also names union members; keep the steps that exist in the body."""
    path: list[str | int] = []
    location = mistake["loc"]
    missing = location[-1:] if mistake["type"] == "missing" else ()
    for step in location[: len(location) - len(missing)]:
        is_key = isinstance(value, dict) and step in value
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            value = value[step]
            path.append(step)
    return (*path, *missing)
