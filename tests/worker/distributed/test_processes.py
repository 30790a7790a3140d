"""A group lives and dies as one."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from fourstroke.worker.distributed.interfaces import LOOPBACK
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.server import FOURSTROKE, clean_environment, eventually, free_port, running_server
from tests.support.streams import Stream, results, sixteen_bodies, start_streams
from tests.worker.distributed.ranks import flags_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    flags = "--num-gpu-blocks-override", 1024, "--hang-timeout", 10, "--attention-backend", "cpu"
    with running_server(folder, *flags, *flags_of("dp2 ep")) as server:
        yield server


def ranks_of(server):
    server.wait_until_ready()
    leader = psutil.Process(server.pids()["worker"])
    [follower] = leader.children()
    return leader, follower


def await_end(*processes):
    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(has_ended, processes)), 60, "the ranks to end")


def test_streams_go_on_after_a_rank_is_killed(server):
    bodies = sixteen_bodies(150)
    undisturbed = results([Stream(server.url, body) for body in bodies])
    leader, follower = ranks_of(server)
    streams = start_streams(server.url, bodies)
    follower.kill()
    await_end(leader)
    assert results(streams) == undisturbed
    assert "Rank 1 " in server.log and "Traceback" not in server.log


def test_ranks_listen_on_loopback_only(server):
    for rank in ranks_of(server):
        listening = [each for each in rank.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_an_idle_rank_that_freezes_ends_its_group(server):
    leader, follower = ranks_of(server)
    follower.suspend()
    await_end(leader, follower)
    assert "Rank 1 has been silent for 10 s" in server.log


def test_not_even_a_suspended_rank_outlives_rank_0(server):
    eventually(lambda: "worker" in server.pids() and psutil.Process(server.pids()["worker"]).children())
    leader, follower = ranks_of(server)
    follower.suspend()
    os.kill(leader.pid, signal.SIGKILL)
    await_end(follower)


def test_what_all_ranks_refuse_is_said_once(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=2)
    write_tensors(
        folder, {name: each for name, each in read_tensors(folder).items() if "lm_head" not in name}
    )
    command = [*FOURSTROKE, "worker", folder, f"--worker-listen=127.0.0.1:{free_port()}", *flags_of("pp2")]
    command.append("--attention-backend=reference")
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert done.stderr.count("lacks tensors: lm_head.weight") == 1 and "Traceback" not in done.stderr


def test_another_machines_refusal_is_said_by_rank_0(tmp_path):
    """The variables are torchrun's, for two machines with a rank each."""
    folders = [write_checkpoint(tmp_path / name, num_hidden_layers=2) for name in ("first", "second")]
    (folders[1] / "model.safetensors").unlink()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [
        subprocess.Popen(
            [*FOURSTROKE, "worker", folder, f"--worker-listen=127.0.0.1:{free_port()}", *flags_of("tp2")],
            env=clean_environment(shared | {"RANK": str(rank)}),
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]
    try:
        first, second = (rank.communicate(timeout=300)[1] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[0].returncode == 2 and "has no model.safetensors. (on rank 1)" in first
    assert "model.safetensors" not in second and "Traceback" not in first + second
