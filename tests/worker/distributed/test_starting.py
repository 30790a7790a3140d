"""The order in which a group starts, and how it makes way for the next."""

import subprocess
import sys
import threading

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed import launch
from fourstroke.worker.distributed.collectives import TorchCollectives
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.runner import startup
from tests.support.checkpoints import write_checkpoint
from tests.worker.distributed.ranks import on_ranks, settings_of


def test_ranks_connect_before_loading_and_wait_for_the_slowest_after(tmp_path, monkeypatch):
    """Rank 0 is still compiling when the three others have loaded."""
    own, story, waiting = threading.local(), [], threading.Semaphore(0)

    def note(owner, name, event, then=lambda: None):
        original = getattr(owner, name)

        def noted(*arguments):
            story.append((own.rank, event))
            then()
            return original(*arguments)

        monkeypatch.setattr(owner, name, noted)

    for name in ("all_reduce", "send", "recv"):
        note(TorchCollectives, name, name)
    note(startup, "open_weights", "load")
    note(GroupCoordinator, "barrier", "barrier", waiting.release)
    note(startup, "_warm_up", "step")

    def compile_slowly(*_):
        assert all(waiting.acquire(timeout=60) for _ in range(3))
        story.append((0, "compiled"))
        yield "kernel"

    folder = write_checkpoint(tmp_path, num_hidden_layers=2)
    flags = {"attention_backend": "reference", "num_gpu_blocks_override": 8} | settings_of("tp2 pp2")

    def start(network):
        own.rank, precompile = network.rank, None if network.rank else compile_slowly
        startup.start_runner(Checkpoint("m", folder), WorkerSettings(**flags), network, precompile=precompile)

    on_ranks(4, start)
    for rank, link in enumerate(["send", "send", "recv", "recv"]):
        assert [event for each, event in story if each == rank][:3] == ["all_reduce", link, "load"]
    events = [event for _, event in story]
    assert events.index("compiled") < events.index("step")


def test_killed_ranks_are_gone_before_rank_0_is(monkeypatch):
    popen, idle = subprocess.Popen, [sys.executable, "-c", "import time; time.sleep(600)"]
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen(idle, **options))
    children = launch.Children(launch.Seat(ParallelConfig(tensor=3)))
    children.kill()
    assert [process.returncode for process in children.processes.values()] == [-9, -9]
