"""--otlp-traces-endpoint: each request becomes one OpenTelemetry trace once it has ended."""

import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from fourstroke.common.errors import StartupError
from fourstroke.gateway.tracing import Trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_FLUSH_SECONDS = 2  # a collector that is down must not hold up a stop


class SpanWriter:
    """The SDK is imported only here, so that a gateway without traces starts no slower."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = Resource.create({"service.name": "fourstroke", "service.version": version("fourstroke")})
        self._provider = TracerProvider(
            resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("fourstroke")

    def write(
        self, trace: Trace, headers: Mapping[str, str], method: str, route: str, status: int, failure: str
    ) -> None:
        now, offset = time.monotonic(), time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        attributes = {
            "http.request.method": method,
            "http.route": route,
            "http.response.status_code": status,
            "gen_ai.request.id": trace.id,
            "gen_ai.latency.e2e": now - trace.arrived,
            "fourstroke.tenant": trace.tenant or "",
            **trace.attributes,
        }
        caller = TraceContextTextMapPropagator().extract(headers, Context())
        name = "llm_request" if "gen_ai.usage.prompt_tokens" in attributes else f"{method} {route}"
        root = self._tracer.start_span(
            name, caller, SpanKind.SERVER, attributes, start_time=nanoseconds(trace.arrived)
        )
        if failure:
            root.set_status(StatusCode.ERROR, failure)
        inside = set_span_in_context(root)
        for phase in trace.phases if root.is_recording() else ():
            span = self._tracer.start_span(
                phase.name, inside, attributes=phase.attributes, start_time=nanoseconds(phase.start)
            )
            span.end(nanoseconds(phase.end))
        root.end(nanoseconds(now))

    def flush(self) -> None:
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporter(endpoint: str) -> "SpanExporter":
    variable = next(filter(os.environ.get, _PROTOCOL_VARIABLES), _PROTOCOL_VARIABLES[0])
    match os.environ.get(variable) or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(endpoint)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(endpoint)
        case other:
            raise StartupError(f"{variable} cannot be {other!r}: expected grpc or http/protobuf.")
