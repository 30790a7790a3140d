"""An OpenTelemetry collector that keeps what it is sent."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.server import eventually, free_port


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.variables = {
            "FOURSTROKE_OTLP_TRACES_ENDPOINT": f"grpc://{self.address}",
            "OTEL_EXPORTER_OTLP_TRACES_INSECURE": "true",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        self.received = []

    def Export(self, request, context):
        self.received.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """The server's span and those inside it, once all have arrived."""

        def find():
            scopes = [
                scope for each in self.received for one in each.resource_spans for scope in one.scope_spans
            ]
            spans = [span for scope in scopes for span in scope.spans if span.trace_id.hex() == trace_id]
            return spans and spans[-1].kind == spans[-1].SPAN_KIND_SERVER and (spans[-1], spans[:-1])

        return eventually(find, what="the trace")


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@contextlib.contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port(collector.address)
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()
