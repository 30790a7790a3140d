"""`fourstroke health`: a container's health check, for images that have neither curl nor a gRPC client."""

import sys
from dataclasses import dataclass

from fourstroke.common.settings import ServiceSettings, option

_PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class HealthSettings(ServiceSettings):
    target: str = option(
        "http://127.0.0.1:8000/ready", str, "a gateway's URL, or another service's HOST:PORT"
    )


def run(settings: HealthSettings) -> None:
    """Exits with 0 if the service is serving, else with 1 and the reason."""
    is_url = settings.target.startswith(("http://", "https://"))
    if problem := _ask_gateway(settings.target) if is_url else _ask_service(settings):
        sys.exit(f"{settings.target}: {problem}")


def _ask_gateway(url: str) -> str | None:
    import httpx2

    try:
        response = httpx2.get(url, timeout=_PATIENCE_SECONDS, follow_redirects=True, trust_env=False)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        return str(error) or type(error).__name__
    return None if response.is_success else response.text or f"HTTP {response.status_code}"


def _ask_service(settings: HealthSettings) -> str | None:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from fourstroke.common.rpc.link import read_pem

    options = [("grpc.enable_http_proxy", 0)]
    if settings.rpc_tls_ca:
        credentials = grpc.ssl_channel_credentials(read_pem(settings.rpc_tls_ca))
        channel = grpc.secure_channel(settings.target, credentials, options)
    else:
        channel = grpc.insecure_channel(settings.target, options)
    try:
        with channel:
            answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=_PATIENCE_SECONDS)
    except grpc.RpcError as error:
        return str(error.details())
    return None if answer.status == HealthCheckResponse.SERVING else "It is up, but not serving."
