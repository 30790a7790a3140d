import asyncio
import socket

from fourstroke.common.rpc import dialer
from fourstroke.common.settings import ServiceSettings
from fourstroke.v1.identity_pb2 import Identity


def test_replicas_join_and_leave_through_dns(monkeypatch):
    records, linked = ["127.0.0.1"], set()

    def look_up(host, port, *_):
        assert host == "worker"
        return [
            (socket.AF_INET6, 0, 0, "", ("::1", port)),
            *((socket.AF_INET, 0, 0, "", (ip, port)) for ip in records),
        ]

    async def session(channel, address):
        linked.add(address)

    async def sees(*addresses):
        async with asyncio.timeout(30):
            while linked != set(addresses):
                linked.clear()
                await asyncio.sleep(0.3)

    async def scale():
        peers = dialer.Dialer("worker", ["worker:8102"], ServiceSettings(), Identity())
        task = asyncio.create_task(peers.stay_linked(session))
        await sees("127.0.0.1:8102")
        records.append("127.0.0.2")
        await sees("127.0.0.1:8102", "127.0.0.2:8102")
        records.pop(0)
        await sees("127.0.0.2:8102")
        task.cancel()

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(dialer, "_LOOKUP_SECONDS", 0.05)
    asyncio.run(scale())
