"""Two `serve` commands on loopback make one worker group, with no torchrun."""

import contextlib

import psutil
import pytest

from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.oracle import Oracle
from tests.support.scored import complete
from tests.support.server import Server, eventually, free_port, running_server
from tests.support.streams import Stream, results, sixteen_bodies, start_streams

pytestmark = pytest.mark.slow

TOKEN = "hf_hunter2"
COMMON = "--dtype float32 --attention-backend cpu --num-gpu-blocks-override 512 --hf-overrides.index_topk 8"
PROMPT = random_tokens(0, 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def alone(folder):
    """What a single process answers, which is what transformers does with the same override."""
    with running_server(folder, *COMMON.split()) as server:
        answer = complete(server, PROMPT, 12, echo=True)
    Oracle(folder, index_topk=8).assert_matches(answer.tokens, answer.logprobs)
    with pytest.raises(AssertionError):
        Oracle(folder).assert_matches(answer.tokens, answer.logprobs)
    return answer.tokens


@contextlib.contextmanager
def machines(*commands):
    with contextlib.ExitStack() as stack:
        servers = [Server(folder, *COMMON.split(), *flags.split()) for folder, flags in commands]
        for server in servers:
            stack.callback(server.stop)
        yield servers


def ranks_of(server):
    first = psutil.Process(server.pids()["worker"])
    return [first, *first.children()]


def test_two_nodes_answer_as_one_process_and_outlive_a_rank_of_either(folder, alone):
    both = f"-pp 2 --nnodes 2 --master-port {free_port()} --rpc-secret s --hf-token {TOKEN}"
    with machines((folder, both), (folder, f"{both} --node-rank 1 --headless")) as (first, second):
        first.wait_until_ready()
        assert complete(first, PROMPT, 12).tokens == alone
        assert second.pids().keys() == {"worker"}
        bodies = sixteen_bodies(100)[:4]
        undisturbed = results([Stream(first.url, body) for body in bodies])
        for restarts, server in enumerate((second, first), 1):
            streams = start_streams(first.url, bodies)
            ranks_of(server)[0].kill()
            assert results(streams) == undisturbed
            eventually(lambda count=restarts: second.log.count("Serving again") == count, what="the restart")
        children = [
            each for one in (first, second) for each in psutil.Process(one.process.pid).children(True)
        ]
        assert not any(TOKEN in " ".join(child.cmdline()) for child in children)
        assert not any(word in first.log + second.log for word in (TOKEN, "Traceback"))


def test_data_parallel_ranks_may_be_shared_out_unevenly(folder, alone):
    both = f"-dp 3 -ep --data-parallel-address localhost --data-parallel-rpc-port {free_port()}"
    own = f"{both} --data-parallel-size-local 1", f"{both} -dpl 2 --data-parallel-start-rank 1 --headless"
    with machines(*((folder, flags) for flags in own)) as (first, second):
        first.wait_until_ready()
        assert complete(first, PROMPT, 12).tokens == alone
        ranks = [ranks_of(first), ranks_of(second)]
        assert list(map(len, ranks)) == [1, 2]
        sockets = [each for rank in ranks[0] + ranks[1] for each in rank.net_connections("tcp")]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_machines_with_other_weights_both_stop_and_say_so(folder, tmp_path):
    other = write_checkpoint(tmp_path, seed=1, num_hidden_layers=2)
    both = f"-tp 2 --nnodes 2 --master-port {free_port()}"
    with machines((folder, both), (other, f"{both} --node-rank 1 --headless")) as servers:
        for server in servers:
            assert server.process.wait(300) == 2
            assert "Rank 1 differs from rank 0 in its weights" in server.log and "Traceback" not in server.log
