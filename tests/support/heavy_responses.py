"""Small requests that load as much of stored responses as they may, and what that costs a gateway."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from fourstroke.gateway.api.responses.ids import item_id
from fourstroke.gateway.engine.reply import new_id
from fourstroke.gateway.protocol.jsontext import count_values, dump_json
from fourstroke.gateway.response_store import History, ResponseStore
from fourstroke.gateway.response_store.allowance import TURN_BYTES, LoadAllowance
from fourstroke.gateway.response_store.turns import StoredTurn
from fourstroke.gateway.settings import GatewaySettings
from tests.support.streams import CLIENT

LIMIT = LoadAllowance(GatewaySettings()).bytes_left


def _message(*texts):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": t} for t in texts]}


# Nearly as many as may be loaded. A stored message also has an id.
MESSAGES = (
    GatewaySettings.max_json_values // 2 // count_values(dump_json(_message("x") | {"id": "x"}), LIMIT) - 8
)


class Case(NamedTuple):
    responses: int
    items: list  # of each response
    references: int = 0  # to each response's first item; with none, the responses are a chain


CASES = {
    # One emoji makes Python spend four bytes on each character of a text.
    "A chain of long texts": Case(8, [_message("😀" + "x" * (LIMIT // 8 - 2 * TURN_BYTES))]),
    "A chain of short messages": Case(8, [_message("x")] * (MESSAGES // 8)),
    "References to long texts": Case(8, [_message("😀" + "x" * (LIMIT // 8 - 2 * TURN_BYTES))], 1),
    "One item, referred to again and again": Case(1, [_message("x")], MESSAGES),
    "Ten times the limit": Case(40, [_message("x" * (LIMIT // 4))]),
    "The longest chain": Case(LIMIT // (TURN_BYTES + 200), [_message("x")]),
}


class Cost(NamedTuple):
    status: int
    growth: int  # bytes
    stall: float  # the most CPU seconds that the gateway spent while one probe waited
    redis: float  # CPU seconds


async def _store(redis_url, case):
    """Returns the fields of a request that loads them."""
    store = ResponseStore(GatewaySettings(redis_url=redis_url, response_purge_interval=0))
    earlier, references = None, []
    async with store.connected():
        for _ in range(case.responses):
            name = item_id("message", response_id := new_id("resp_"), "input", 0)
            turn = StoredTurn([case.items[0] | {"id": name}, *case.items[1:]], [])
            assert await store.save({"id": response_id}, earlier, turn)
            earlier = None if case.references else History(response_id, [])
            references += [{"id": name}] * case.references
    return {"input": references or "Hi", "previous_response_id": earlier and earlier.response_id}


def _seconds(process):
    return sum(process.cpu_times()[:2])


def measure(server, case):
    body = asyncio.run(_store(server.response_redis_url, case)) | {"max_output_tokens": 1}
    gateway, redis = (psutil.Process(server.pids()[name]) for name in ("gateway", "response-redis"))
    Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")  # forgets the peak so far
    before, redis_before, stall = gateway.memory_info().rss, _seconds(redis), 0.0
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(CLIENT.post, f"{server.url}/v1/responses", json=body)
        while not reply.done():
            started = _seconds(gateway)
            CLIENT.get(f"{server.url}/live")
            stall = max(stall, _seconds(gateway) - started)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{gateway.pid}/status").read_text())[1]) << 10
    return Cost(reply.result().status_code, peak - before, stall, _seconds(redis) - redis_before)
