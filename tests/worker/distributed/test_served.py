"""Ranks as processes, through all four services, against transformers."""

import subprocess
import sys

import pytest

from fourstroke.worker.config import probe
from fourstroke.worker.distributed.interfaces import LOOPBACK
from tests.support.checkpoints import CONFIG, random_tokens, write_checkpoint
from tests.support.cluster import Cluster
from tests.support.metrics import Metrics
from tests.support.oracle import Oracle
from tests.support.scored import complete, complete_all
from tests.support.server import clean_environment, eventually, free_port, running_server
from tests.worker.distributed.checkpoints import AWKWARD, quantise, without_draft
from tests.worker.distributed.ranks import flags_of, settings_of
from tests.worker.runner.spec_decode.drafting import speculative, write_with_draft

K = CONFIG["index_topk"]
EXACT = ("--dtype", "float32", "--max-num-batched-tokens", 50, "--num-gpu-blocks-override", 64)
ON_CPU = (*EXACT, "--attention-backend", "cpu")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD)


def check(server, folder):
    """A batch whose members come and go; then, alone, a prompt that ends on a block's edge, cold and warm."""
    prompts = [random_tokens(seed, length) for seed, length in enumerate([1, K - 2, 5 * K + 3, 2 * K + 9])]
    answers = complete_all(server, prompts, 6, echo=True, temperature=1, seed=1)
    cold, warm = (complete(server, random_tokens(9, 4 * K), 5) for _ in range(2))
    oracle = Oracle(folder)
    for answer in (*answers, cold, warm):
        oracle.assert_matches(answer.tokens, answer.logprobs)
    assert warm.cached_tokens > K


def await_accepted_drafts(server):
    eventually(lambda: Metrics(server.url)("vllm:spec_decode_num_accepted_tokens_total") > 0, 10, "a draft")


@slow
@pytest.mark.parametrize("layout", ["pp2", "dp2 ep", "tp2 dcp2", "tp4 dcp4 ep", "dp2 pp2"])
def test_a_layout_matches_transformers(folder, layout):
    with running_server(folder, *ON_CPU, *flags_of(layout)) as server:
        check(server, folder)


@slow
@pytest.mark.parametrize(("layout", "backend"), [("tp4 pp2", "reference"), ("tp2 dcp2 dp2 ep", "cpu")])
def test_steps_that_are_split_by_rows_match_transformers(folder, layout, backend):
    flags = "--attention-backend", backend, "--sequence-parallel-rows", 8
    with running_server(folder, *EXACT, *flags, *flags_of(layout)) as server:
        check(server, folder)


def test_a_mixed_layout_with_drafts(tmp_path):
    folder = write_with_draft(tmp_path / "model", damping=0.2, index_topk_pattern="FS")
    flags = *flags_of("tp2 dcp2 pp2 ep"), "--speculative-config", speculative("mtp", 3)
    with running_server(folder, *ON_CPU, *flags) as server:
        check(server, without_draft(folder))
        await_accepted_drafts(server)
        assert server.log.count("Using cpu kernels") == 1


@slow
def test_fp8_matches_its_dequantised_twin(tmp_path):
    folder = write_checkpoint(tmp_path / "plain", **AWKWARD)
    with running_server(quantise(folder, (32, 24)), *ON_CPU, *flags_of("tp2")) as server:
        check(server, folder)


@slow
def test_two_torchrun_nodes_of_two_ranks(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    settings = settings_of("tp2 dp2 ep") | {"dtype": "float32", "max_num_batched_tokens": 50}
    settings |= {"num_gpu_blocks_override": 16, "kv_offloading_size": 0.01, "kv_offloading_path": tmp_path}
    place = "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"

    def node(number):
        torchrun = sys.executable, "-m", "torch.distributed.run", *place, f"--node-rank={number}"
        return [*torchrun, "--module", "fourstroke", "worker"]

    with Cluster(folder, "gateway0", "scheduler0", "detok0", "worker0", **settings) as cluster:
        cluster.start("worker0", node(0))
        variables = {f"FOURSTROKE_{name.upper()}": str(value) for name, value in cluster.settings.items()}
        nodes = [cluster.processes["worker0"], subprocess.Popen(node(1), env=clean_environment(variables))]
        try:
            check(cluster.start_all().settle(), folder)
            long_prompts = [random_tokens(seed, 200) for seed in range(20, 24)]
            first = complete_all(cluster, long_prompts, 2)
            again = [complete(cluster, prompt, 2) for prompt in long_prompts]
            assert [(each.tokens, each.cached_tokens) for each in again] == [
                (each.tokens, 192) for each in first
            ]
            assert len(list(tmp_path.iterdir())) == 2, "Each machine has a host tier of its own."
        finally:
            for process in nodes:  # SIGKILL would leave torchrun's ranks running
                process.terminate()
                process.wait(60)


@slow
@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
@pytest.mark.parametrize("layout", ["tp2 dcp2 ep", "dp2 ep", "pp2"])
def test_triton_in_the_interpreter(tmp_path, layout):
    """Small steps take the padded path. Under data parallelism, one DP rank is idle at the end."""
    folder = write_with_draft(tmp_path / "model", damping=0.05, index_topk=4, index_topk_pattern="FS")
    flags = (
        "--attention-backend",
        "triton",
        "--max-num-seqs",
        2,
        "--speculative-config",
        speculative("mtp", 2),
    )
    with running_server(folder, *EXACT, *flags, *flags_of(layout), env={"TRITON_INTERPRET": "1"}) as server:
        answers = complete_all(server, [random_tokens(0, 1), random_tokens(1, 11)], 4, echo=True)
        answers.append(complete(server, random_tokens(2, 3), 2))
        await_accepted_drafts(server)
    oracle = Oracle(without_draft(folder))
    for answer in answers:
        oracle.assert_matches(answer.tokens, answer.logprobs)
