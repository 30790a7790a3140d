"""`--load-format dummy`."""

import math

import pytest
import torch

from fourstroke.worker.kernels.reference import experts
from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.scored import complete
from tests.support.server import running_server
from tests.worker.driver import Driver
from tests.worker.kernels.triton.glm import FP8, INT4, NVFP4, compressed


def without_weights(folder, **config):
    (write_checkpoint(folder, **config) / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    "config",
    [{}, FP8, NVFP4, compressed({"Linear": INT4 | {"symmetric": False}})],
    ids=["BF16", "FP8", "NVFP4", "INT4"],
)
def test_the_experts_are_chosen_evenly(tmp_path, monkeypatch, config):
    driver = Driver(without_weights(tmp_path, **config), load_format="dummy", attention_backend="reference")
    route, chosen = experts.route, []
    monkeypatch.setattr(
        experts, "route", lambda *given: (chosen.append((routed := route(*given))[0]), routed)[1]
    )
    [answer] = driver.generate([list(range(256))], 1)
    assert all(map(math.isfinite, answer.logprobs))
    # Each of 8 experts expects 64 of a layer's 512 visits. Sampling and the lengths of 64-wide router rows
    # each spread that by about 8; tokens that had collapsed onto one state would give 0 or 256.
    loads = torch.stack([each.flatten().bincount(minlength=8) for each in chosen])
    assert len(loads) == 3 and loads.min() > 64 - 45 and loads.max() < 64 + 45


@pytest.mark.parametrize("flags", [[], pytest.param(["-tp", "2"], marks=pytest.mark.slow)])
def test_a_folder_with_no_weights_serves(tmp_path, flags):
    with running_server(without_weights(tmp_path), "--load-format", "dummy", *flags) as server:
        assert all(map(math.isfinite, complete(server, random_tokens(0, 40), 3).logprobs))
        assert "The weights are random" in server.log
