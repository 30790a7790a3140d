"""Runs workloads against a server."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import Iterable

import uvloop
from tqdm import tqdm

from fourstroke.cli.bench.client import Client, RequestFailed, TimedReply
from fourstroke.cli.bench.report import Result, summarise, summarise_turns
from fourstroke.cli.bench.settings import BenchSettings
from fourstroke.cli.bench.workloads import WARM_UP, AnyWorkload, Conversations
from fourstroke.common.errors import StartupError


def measure(settings: BenchSettings) -> list[Result]:
    """One result per workload. One that failed has its error and no figures."""
    workloads = settings.workloads()

    async def connect_and_measure() -> list[Result]:
        async with Client(settings.url, next(iter(settings.api_key), None)) as client:
            return await _measure(client, workloads, settings)

    return uvloop.run(connect_and_measure())  # asyncio's own loop would double the cost of a chunk


async def _measure(client: Client, workloads: list[AnyWorkload], settings: BenchSettings) -> list[Result]:
    seed = secrets.randbelow(1 << 31) if settings.seed is None else settings.seed
    try:
        model = settings.model_name or await asyncio.wait_for(client.first_model(), settings.timeout)
        await _run(client, model, WARM_UP, seed, settings)
    except (RequestFailed, TimeoutError) as failure:
        raise StartupError(f"Cannot measure {settings.url}: {str(failure) or 'no answer in time'}.") from None

    results = []
    for workload in workloads:
        shape = dataclasses.asdict(workload)
        result = {"workload": shape.pop("name"), "model": model, "seed": seed, **shape}
        try:
            results.append(result | {"ok": True} | await _run(client, model, workload, seed, settings))
        except RequestFailed as failure:
            results.append(result | {"ok": False, "error": str(failure)})
    return results


async def _run(
    client: Client, model: str, workload: AnyWorkload, seed: int, settings: BenchSettings
) -> Result:
    places = asyncio.Semaphore(workload.concurrency)
    total = workload.requests * workload.output_tokens
    progress = tqdm(desc=workload.name, total=total, unit=" tokens", leave=False, disable=None)

    async def send(prompt: list[int]) -> TimedReply:
        async with places:
            reply = await client.complete(model, prompt, workload.output_tokens, progress.update)
        progress.update(max(workload.output_tokens - len(reply.chunk_times), 0))
        return reply

    async def play(prompts: Iterable[list[int]], due: float) -> list[TimedReply]:
        await asyncio.sleep(due)
        return [await send(prompt) for prompt in prompts]

    plan = zip(workload.exchanges(seed, settings.token_ids), workload.arrivals(seed), strict=True)
    started = time.perf_counter()
    tasks = [asyncio.create_task(play(prompts, due)) for prompts, due in plan]
    try:
        exchanges = await asyncio.wait_for(asyncio.gather(*tasks), settings.timeout)
        replies = [reply for exchange in exchanges for reply in exchange]
        figures = summarise(workload, replies, time.perf_counter() - started)
        return figures | (summarise_turns(workload, exchanges) if isinstance(workload, Conversations) else {})
    except TimeoutError:
        raise RequestFailed(f"not finished after {settings.timeout:g} s; see --timeout") from None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        progress.close()
