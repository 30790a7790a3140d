"""A new worker starts only when the ranks of the last one are gone, with the memory that they held."""

import os
import signal
import sys

from fourstroke.cli.serve.child_group import ChildGroup
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.cli.serve.supervisor import Child, Supervisor
from tests.support.server import eventually


def test_a_worker_is_restarted_only_when_its_ranks_are_gone(tmp_path):
    def with_a_child(name):
        script = (
            f'sleep 600 & echo $! > "{tmp_path}/new {name}"; mv "{tmp_path}/new {name}" "{tmp_path}/{name}"'
        )
        return Child(name, ["/bin/sh", "-c", f"{script}; wait"], os.environ)

    worker, gateway = with_a_child("worker"), with_a_child("gateway")
    with ChildGroup() as group:
        tend = Supervisor(group, [worker, gateway], ServeSettings())._tend
        for child in (worker, gateway):
            tend(child)
            eventually((tmp_path / child.name).exists, 60, "its child")
        rank, worker.command = int((tmp_path / "worker").read_text()), [sys.executable, "-c", ""]
        worker.process.kill()
        worker.process.wait()
        for _ in range(3):
            tend(worker)
        assert worker.process is None
        os.kill(rank, signal.SIGKILL)
        eventually(lambda: tend(worker) or worker.process, 30, "the restart")
