import asyncio

from fourstroke.common.rpc.link import MOST_JOINED_BYTES, Outbox
from fourstroke.v1.scheduler_pb2 import SubmitRequest


def test_small_parts_travel_together_and_large_ones_apart_in_order():
    async def sent():
        outbox = Outbox(SubmitRequest)
        for name, size in zip("abcde", (1, 1, 10 * MOST_JOINED_BYTES, 1, MOST_JOINED_BYTES - 1), strict=True):
            outbox.with_room(size).released.append(name)
        outbox.next.released.append("f")
        messages = outbox.messages()
        early = [await anext(messages) for _ in range(3)]
        outbox.next.released.append("g")
        return ["".join(message.released) for message in (*early, await anext(messages))]

    assert asyncio.run(sent()) == ["ab", "c", "def", "g"]
