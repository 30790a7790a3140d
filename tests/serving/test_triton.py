"""The Triton kernels through all four services against transformers, on a GPU or in the interpreter."""

import subprocess

import pytest
import torch

from fourstroke.worker.config import probe
from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.scored import complete, complete_all
from tests.support.server import FOURSTROKE, clean_environment, free_port, running_server

pytestmark = pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")

K = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Layers 0 and 2 own an indexer, and layer 1 borrows."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=3, index_topk=K)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--enforce-eager"]], ids=["padded", "eager"])
def test_past_top_k(folder, mode):
    """Steps of up to four rows take the padded path; the three requests decode side by side across K."""
    flags = ["--attention-backend", "triton", "--dtype", "float32", "--max-num-seqs", 4, *mode]
    environment = {"OMP_NUM_THREADS": "1"} | ({"TRITON_INTERPRET": "1"} if probe.interpreting() else {})
    prompts = [random_tokens(seed, length) for seed, length in enumerate([K - 2, 2 * K + 2, 2])]
    with running_server(folder, *flags, "--max-num-batched-tokens", 16, env=environment) as server:
        answers = complete_all(server, prompts, 5, echo=True, temperature=1, seed=0)
        warm = complete(server, prompts[1], 2)
        assert "Using Triton kernels" in server.log
    for answer in (*answers, warm):
        Oracle(folder).assert_matches(answer.tokens, answer.logprobs)
    assert warm.cached_tokens > K
    dense = Oracle(folder, index_topk=4 * K).token_logprobs(answers[1].tokens)
    assert (dense - torch.tensor(answers[1].logprobs)).abs().max() > 100 * TOLERANCE


def test_without_a_gpu_it_is_refused_before_any_weight_is_read(tmp_path):
    (write_checkpoint(tmp_path, num_hidden_layers=1) / "model.safetensors").unlink()
    command = [*FOURSTROKE, "serve", tmp_path, "--attention-backend", "triton", "--port", str(free_port())]
    hidden = clean_environment({"CUDA_VISIBLE_DEVICES": ""})
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "Cannot use the triton backend" in done.stderr
    assert "TRITON_INTERPRET=1" in done.stderr
    assert "Traceback" not in done.stderr
