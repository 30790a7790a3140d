"""The machines of a group meet over real gRPC on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.machines import find_machine
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed import interfaces
from fourstroke.worker.distributed.meeting import Attendance, Meeting
from tests.support.server import eventually, free_port

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(interfaces, "os", SimpleNamespace(environ={}))


class Group:
    """Three machines with a data-parallel rank each."""

    def __init__(self, **flags):
        self.settings = WorkerSettings(
            data_parallel_size=3,
            data_parallel_rpc_port=free_port(),
            **{"data_parallel_size_local": 1} | flags,
        )
        self.lost, self.threads = SimpleQueue(), ThreadPoolExecutor()
        self.meeting = Meeting(
            find_machine(self.settings), 3, self.settings, lambda rank, _: self.lost.put(rank)
        )

    def __enter__(self):
        self.meeting.open()
        return self

    def __exit__(self, *_):
        self.meeting.refuse("The test has ended.")

    def attend(self, rank, **flags):
        settings = replace(self.settings, data_parallel_start_rank=rank, **flags)
        attendance = Attendance(find_machine(settings), settings)
        return attendance, self.threads.submit(attendance.join)


def test_all_get_the_store_and_a_machine_that_leaves_is_missed():
    with Group(rpc_secret=SECRET) as group:
        (second, joined), (third, also) = group.attend(1), group.attend(2)
        group.meeting.gather(1234)
        assert joined.result(30) == also.result(30) == 1234 and group.lost.empty()
        third._channel.close()
        assert group.lost.get(timeout=30) == 2
        refusal = group.threads.submit(second.await_end)
    assert refusal.result(30) == "The test has ended."


def test_a_machine_that_leaves_early_may_come_again():
    with Group() as group:
        early, _ = group.attend(1)
        eventually(lambda: group.meeting._missing == {2})
        early._channel.close()  # which makes it call again
        later = group.attend(2)[1]
        group.meeting.gather(1234)
        assert later.result(30) == 1234


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"rpc_secret": None}, "--rpc-secret"),
        ({"rpc_secret": "another"}, "--rpc-secret"),
        ({"data_parallel_size": 4}, "--data-parallel-size is 3 on the first machine, but 4"),
        ({"hf_overrides": {"a": 1}}, '--hf-overrides is absent on the first machine, but {"a": 1}'),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype is "),
    ],
    ids=str,
)
def test_a_machine_that_does_not_fit_is_refused_and_takes_no_place(flags, words, caplog):
    with Group(rpc_secret=SECRET, startup_stall_timeout=0.05) as group:
        with pytest.raises(StartupError, match=words):
            group.attend(1, **flags)[1].result(30)
        with pytest.raises(StartupError, match="No machine has brought rank 1"):
            group.meeting.gather(1234)
    assert words in caplog.text and SECRET not in caplog.text


def test_no_two_machines_have_one_rank():
    with Group(data_parallel_size_local=2) as group:
        with pytest.raises(StartupError, match="--data-parallel-start-rank is below"):
            group.attend(1)[1].result(30)
        member, joined = group.attend(2, data_parallel_size_local=1)
        group.meeting.gather(1234)
        joined.result(30)
        with pytest.raises(StartupError, match="Another machine has ranks that --data-parallel-start-rank 2"):
            group.attend(2, data_parallel_size_local=1, hang_timeout=0.2)[1].result(30)
        assert group.lost.empty() and member._replies.is_active()


def test_beyond_loopback_both_ends_need_a_secret(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It has gone to the network."))
    group = Group(master_addr="first.invalid")
    for start in (group.meeting.open, group.attend(1)[1].result):
        with pytest.raises(StartupError, match="give every machine the same --rpc-secret"):
            start()


def test_a_name_that_means_loopback_here_is_refused(monkeypatch):
    found = socket.getaddrinfo("127.0.0.1", port := free_port(), type=socket.SOCK_DGRAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert interfaces.own_address("localhost", port) == "127.0.0.1"
    with pytest.raises(StartupError, match=r"first\.invalid means 127\.0\.0\.1, which no other machine"):
        interfaces.own_address("first.invalid", port)


def test_ranks_use_the_interface_that_leads_to_the_first_machine(monkeypatch):
    held = {"eth0": "192.0.2.1", "eth1": "198.51.100.1", "eth10": "203.0.113.1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in held.items()}
    monkeypatch.setattr(interfaces.psutil, "net_if_addrs", lambda: listed)
    interfaces.use_interface_of(held["eth1"])
    interfaces.use_interface_of(held["eth0"])  # what is set already stays
    assert interfaces.os.environ == {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "=eth1"}
