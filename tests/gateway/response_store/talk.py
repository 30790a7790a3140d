"""Conversations with a store of responses."""

import asyncio
import contextlib
import functools

from fourstroke.gateway.api.responses.body import InputTokensBody
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.engine.reply import new_id
from fourstroke.gateway.response_store import ResponseStore
from fourstroke.gateway.response_store.turns import StoredTurn
from fourstroke.gateway.settings import GatewaySettings
from tests.support.disks import OLD_RESPONSES
from tests.support.server import eventually

OLD = {name: response["id"] for name, response in OLD_RESPONSES.items()}


def asynchronous(test):
    return functools.wraps(test)(lambda *args, **fixtures: asyncio.run(test(*args, **fixtures)))


@contextlib.asynccontextmanager
async def opened(cluster, **settings):
    settings = {"redis_url": cluster.settings["redis_url"], "response_purge_interval": 0} | settings
    store = ResponseStore(GatewaySettings(**settings))
    async with store.connected():
        yield store


def turn(text):
    return StoredTurn([{"role": "user", "content": text}], [])


def messages(history):
    return ResponsesInput(InputTokensBody(), history, {}).conversation().messages


async def say(store, text, after=None):
    """The id, or None if it was not stored."""
    response = {"id": new_id("resp_")}
    is_stored = await store.save(response, after and await store.history(after), turn(text))
    return response["id"] if is_stored else None


async def said(store, response_id):
    return [each.content for each in messages(await store.history(response_id)) if each.role != "assistant"]


async def until(condition):
    await asyncio.to_thread(eventually, condition, 30)


def new_keys(cluster):
    return cluster.redis.keys("fourstroke:v2:*")
