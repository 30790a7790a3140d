"""What every route works with."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from fastapi import Request

from fourstroke.common.metrics import STAGE_SECONDS
from fourstroke.gateway.engine.client import EngineClient
from fourstroke.gateway.engine.reply import Reply, new_id
from fourstroke.gateway.http.bodies import B, read_body
from fourstroke.gateway.http.streaming import ReplyResponse, ReplyWriter
from fourstroke.gateway.inputs.constraints.compilers import GrammarCompilers
from fourstroke.gateway.inputs.limits import may_expand
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.processor import InputProcessor
from fourstroke.gateway.memory import expect_work, workspace
from fourstroke.gateway.metrics import Metrics
from fourstroke.gateway.owners import made_private
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import GenerationRequest
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.gateway.response_store import ResponseStore
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.keyring import Keyring
from fourstroke.gateway.tenants.quotas import Quotas
from fourstroke.gateway.tracing import current_trace

T = TypeVar("T")

_EXPANSION_BYTES = 170 << 20  # the most that the limits let a grammar or a template make of a few words


class Gateway:
    def __init__(self, settings: GatewaySettings, model: ServedModel) -> None:
        self.settings = settings
        self.model = model
        self.engine = EngineClient(settings, model.identity, Metrics(model.names[0]))
        self.responses = ResponseStore(settings)
        self.keyring = Keyring(settings, has_redis=bool(settings.redis_url))
        self.quotas = Quotas(settings)
        self._processor = InputProcessor(model, settings, GrammarCompilers())

    @staticmethod
    def of(request: Request) -> "Gateway":
        gateway: Gateway = request.app.state.gateway
        return gateway

    async def read(self, request: Request, shape: type[B]) -> B:
        body = await read_body(request, shape, self.settings)
        self.model.resolve(body.model)
        return body

    @staticmethod
    def reply_id(prefix: str, body: SamplingFields) -> str:
        return prefix + current_trace().adopt(body.request_id)

    async def tokenize(self, translate: Callable[[], GenerationRequest]) -> Sequence[int]:
        context = self.engine.max_model_len
        prompts = await _prepare(translate, lambda request: self._processor.tokenize(request, context))
        return prompts.ids[0]

    async def admit(self, translate: Callable[[], GenerationRequest], reply_id: str) -> Reply:
        context = self.engine.max_model_len
        if context is None:
            raise ApiError(self.engine.obstacle or "No worker has joined yet.", status=503)
        started = time.monotonic()
        try:
            # A client may choose the reply's id, so the jobs are named after one that is surely unique.
            reply = await _prepare(translate, lambda each: self._processor.process(each, new_id(""), context))
        finally:
            STAGE_SECONDS.labels("render").observe((ended := time.monotonic()) - started)
            current_trace().note("render", started, ended)
        return replace(reply, id=reply_id)

    def answer(self, writer: ReplyWriter, stream: bool) -> ReplyResponse:
        return ReplyResponse(self.engine, self.quotas, self.settings, writer, stream)


async def _prepare(translate: Callable[[], GenerationRequest], finish: Callable[[GenerationRequest], T]) -> T:
    """Translating and rendering a long history can take seconds, so both run on a thread."""

    def attempt() -> T | GenerationRequest:
        request = made_private(translate())
        return request if may_expand(request) else finish(request)

    async with workspace():
        outcome = await asyncio.to_thread(attempt)
    if not isinstance(outcome, GenerationRequest):
        return outcome
    expect_work(_EXPANSION_BYTES)
    async with workspace():
        return await asyncio.to_thread(finish, outcome)
