"""A start that hangs ends with its stacks, and one that is only slow goes on."""

import faulthandler
import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.distributed.interfaces import LOOPBACK
from fourstroke.worker.runner import startup_watchdog
from fourstroke.worker.runner.startup import start_runner
from fourstroke.worker.runner.startup_watchdog import StartupWatchdog
from tests.support.checkpoints import write_checkpoint
from tests.support.server import FOURSTROKE, clean_environment, eventually, free_port

STALLING = sys.executable, Path(__file__).with_name("stalling_worker.py")


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", num_hidden_layers=2)


def test_it_is_petted_for_each_tensor_and_rests_in_waits_that_have_no_limit(folder, monkeypatch):
    story = []
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: story.append("pet"))
    monkeypatch.setattr(faulthandler, "cancel_dump_traceback_later", lambda: story.append("rest"))
    monkeypatch.setattr(startup_watchdog, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))
    monkeypatch.setattr(GroupCoordinator, "barrier", lambda _: story.append(f"barrier after {story[-1]}"))

    def download(_):
        story.append(f"download after {story[-1]}")
        return [folder / "model.safetensors"]

    monkeypatch.setattr(Checkpoint, "weight_files", download)
    settings = WorkerSettings(attention_backend="reference", num_gpu_blocks_override=8)
    watchdog = StartupWatchdog(5)
    runner, _ = start_runner(Checkpoint("m", folder), settings, None, watchdog, lambda *_: ["kernel"] * 1000)
    watchdog.pet()  # too late to count
    assert story.count("pet") > 1000 + len(glm_tensors(runner.model.config))
    waits = [event for event in story if "after" in event]
    assert waits == ["download after rest", "barrier after rest", "barrier after rest"]
    assert story[-1] == "barrier after rest"


def flags(folder, port):
    return (
        folder,
        f"--worker-listen=127.0.0.1:{port}",
        "--attention-backend=reference",
        "--startup-stall-timeout=8",
    )


@pytest.mark.slow
def test_a_start_that_hangs_prints_where(folder):
    command = [*STALLING, "lm_head", *flags(folder, free_port())]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "Timeout (0:00:10)" in done.stderr and " in stalling\n" in done.stderr


@pytest.mark.slow
def test_a_slow_rank_ends_neither_itself_nor_the_rank_that_waits_for_it(folder, tmp_path):
    """Rank 1 loads over 40 matrices, which takes more than twice the time-out."""
    port, log = free_port(), tmp_path / "log"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": LOOPBACK}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with log.open("w") as file:
        ranks = [
            subprocess.Popen(
                [*command, *flags(folder, port), "--tensor-parallel-size=2"],
                env=clean_environment(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}),
                stderr=file,
            )
            for rank, command in enumerate([(*FOURSTROKE, "worker"), (*STALLING, "slow")])
        ]
    try:
        eventually(lambda: "The cache holds" in log.read_text() or ranks[0].poll(), 300, "the start to end")
        assert [rank.poll() for rank in ranks] == [None, None], log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
