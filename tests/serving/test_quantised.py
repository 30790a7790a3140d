"""Four-bit checkpoints through all four services, against transformers on their dequantised twins."""

import pytest

from fourstroke.worker.config import probe
from tests.support.checkpoints import random_tokens
from tests.support.metrics import Metrics
from tests.support.oracle import Oracle
from tests.support.quantised import RECIPES, write_quantised
from tests.support.scored import complete_all
from tests.support.server import eventually, running_server
from tests.worker.distributed.checkpoints import without_draft
from tests.worker.runner.spec_decode.drafting import speculative

EXACT = ("--dtype", "float32", "--num-gpu-blocks-override", 64, "--max-num-seqs", 2)
FLAGS = {
    "one rank": ("--attention-backend", "cpu"),
    "two ranks": ("--attention-backend", "cpu", "-tp", 2, "--speculative-config", speculative("mtp", 2)),
    "triton": ("--attention-backend", "triton", "--enforce-eager"),
}
VLLM_NAMES = {"modelopt": "modelopt_fp4"}


@pytest.fixture(scope="module", params=RECIPES)
def model(request, tmp_path_factory):
    folder, twin = write_quantised(tmp_path_factory.mktemp("model"), request.param)
    return folder, VLLM_NAMES.get(request.param, "compressed-tensors"), Oracle(without_draft(twin))


@pytest.mark.slow
@pytest.mark.parametrize("case", FLAGS)
def test_logprobs_match_the_dequantised_twin(model, case):
    if case == "triton" and not probe.has_triton():
        pytest.skip("Triton is not installed")
    folder, name, oracle = model
    env, new_tokens = ({"TRITON_INTERPRET": "1"}, 2) if case == "triton" else ({}, 12)
    with running_server(folder, *EXACT, *FLAGS[case], "--quantization", name, env=env) as server:
        answers = complete_all(server, [random_tokens(0, 2), random_tokens(1, 19)], new_tokens, echo=True)
        if case == "two ranks":
            accepted = "vllm:spec_decode_num_accepted_tokens_total"
            eventually(lambda: Metrics(server.url)(accepted) > 0, 10, "a draft")
    for answer in answers:
        oracle.assert_matches(answer.tokens, answer.logprobs)
