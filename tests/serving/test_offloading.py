"""--kv-offloading-size under `serve`, with real ranks and real kills."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.checkpoints import random_tokens
from tests.support.metrics import Metrics
from tests.support.scored import complete, complete_all
from tests.support.server import FOURSTROKE, clean_environment, eventually, free_port, running_server
from tests.worker.distributed.ranks import flags_of
from tests.worker.runner.spec_decode.drafting import speculative, write_with_draft

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(seed, 100) for seed in range(6)]
HIT = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_draft(tmp_path_factory.mktemp("model"), damping=0.2, index_topk_pattern="FS")


def kill(server, name):
    os.kill(old := server.pids()[name], signal.SIGKILL)
    eventually(lambda: server.pids().get(name, old) != old)
    server.wait_until_ready()


def await_stores(server, blocks):
    """The usage is reported from the same state that the next commit writes."""
    [entries] = re.findall(r"Host memory holds (\d+) blocks", server.log)[-1:]
    pools = 2 if "--data-parallel-size=2" in server.process.args else 1
    eventually(
        lambda: round(Metrics(server.url)("fourstroke_kv_offload_usage") * int(entries) * pools) == blocks
    )
    eventually(lambda: Metrics(server.url)("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("layout", ["tp1", "tp2 dp2"])
def test_prefixes_outlive_eviction_the_worker_and_the_scheduler_but_not_serve(folder, tmp_path, layout):
    flags = "--kv-offloading-size", 0.004, "--kv-offloading-path", tmp_path, "--num-gpu-blocks-override", 8
    with running_server(folder, *flags, *flags_of(layout), "-sc", speculative("mtp", 3)) as server:
        computed = complete_all(server, PROMPTS, 8)  # together, so that every pool gets some
        await_stores(server, 6 * 6)
        for victim in (None, "scheduler", "worker"):
            if victim:
                kill(server, victim)
            answers = [complete(server, prompt, 8) for prompt in PROMPTS]
            assert [answer.cached_tokens for answer in answers] == [HIT] * 6
            if victim is None:
                first = answers
            assert answers == first and [each.tokens for each in answers] == [
                each.tokens for each in computed
            ]

        metrics = Metrics(server.url)
        restored = metrics("vllm:external_prefix_cache_hits_total")
        assert restored + metrics("vllm:prefix_cache_hits_total") == 18 * HIT and restored > 12 * HIT
        assert metrics("vllm:external_prefix_cache_queries_total") - restored == 24 * 100 - 18 * HIT
        for kind in ("load", "store"):
            assert (
                metrics(f"vllm:kv_offload_{kind}_bytes_total")
                > 0
                < metrics(f"vllm:kv_offload_{kind}_time_total")
            )
        assert metrics("fourstroke_kv_offload_lost_blocks_total") == 0

        # One word of every entry is overwritten, wherever the regions lie.
        path = psutil.Process(server.pids()["worker"]).environ()["FOURSTROKE_KV_OFFLOADING_PATH"]
        assert Path(path).stat().st_mode & 0o777 == 0o600
        np.memmap(path, np.int64, "r+")[1::100] += 1
        answer = complete(server, PROMPTS[0], 8)
        assert answer.cached_tokens < HIT and answer.tokens == computed[0].tokens
        eventually(lambda: Metrics(server.url)("fourstroke_kv_offload_lost_blocks_total"))

        family = [psutil.Process(server.process.pid)]
        family += family[0].children(recursive=True)
        assert not list(tmp_path.iterdir()), "A file with a name could be left behind."
        server.process.kill()
        server.process.wait()
        eventually(lambda: not any(map(is_alive, family)), what="all that could hold the memory to end")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_serve_refuses_a_size_that_the_machine_cannot_give(folder):
    command = [*FOURSTROKE, "serve", folder, "--port", str(free_port()), "--kv-offloading-size", "100000"]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "Not enough memory for --kv-offloading-size 100000" in done.stderr
    assert "Loading weights" not in done.stderr
