"""`/metrics`: the gateway's own and, under `serve`, those of the services beside it."""

import asyncio
import contextlib
from collections.abc import Iterable

import httpx2
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from fourstroke.common.metrics import REGISTRY
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway

routes = Routes()

_PATIENCE_SECONDS = 2


class _Merged(Collector):
    """A name may be described only once on a page, and the services share some."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus' text format."""
    gateway = Gateway.of(request)
    pages = await asyncio.gather(*map(_fetch, gateway.settings.metrics_from))
    others = [family for page in pages for family in text_string_to_metric_families(page)]
    page = generate_latest(_Merged([*gateway.engine.measure(), *REGISTRY.collect(), *others]))
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _fetch(path: str) -> str:
    """Nothing from a service that is down or frozen."""
    transport = httpx2.AsyncHTTPTransport(uds=path, verify=False)  # no TLS is spoken, so no roots are loaded
    with contextlib.suppress(httpx2.HTTPError, TimeoutError):
        async with (
            asyncio.timeout(_PATIENCE_SECONDS),
            httpx2.AsyncClient(transport=transport, headers={"Accept-Encoding": "identity"}) as client,
        ):
            return (await client.get("http://localhost/metrics")).raise_for_status().text
    return ""
