import pytest
import torch

from fourstroke.worker.kernels.interface import SamplingMetadata, pack_sampling
from fourstroke.worker.kernels.reference.sampling import sample
from tests.support.twins import noise

LIMITS = {
    "greedy": {"temperature": 0},
    "plain": {"temperature": 0.7},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.2},
    "all": {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "extremes": {"temperature": 1e-6, "top_k": 10**6, "top_p": 1e-9},
}


def metadata(rows, temperature=1.0, top_k=0, top_p=0.0, min_p=0.0):
    words = torch.from_numpy(pack_sampling(temperature, top_k, top_p, min_p, (0xDEADBEEF, 0xF00DF00D)).copy())
    return SamplingMetadata(words[:, None].repeat(1, rows), torch.arange(rows, dtype=torch.int32))


@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize("limits", LIMITS)
def test_draws_the_reference_tokens(make_twins, limits):
    logits = noise(0, 12, 1003, scale=2)  # BF16 values, so many are tied
    logits[:, 990:] = -torch.inf
    limited = metadata(len(logits), **LIMITS[limits])
    actual, expected = make_twins().both(
        lambda kernels: kernels.sample(
            logits.to(kernels.device, copy=True),
            SamplingMetadata(*(each.to(kernels.device) for each in limited)),
        )
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 3 / 7, 0, 0]),
        ({"min_p": 0.3}, [4 / 9, 3 / 9, 2 / 9, 0]),
    ],
)
def test_the_reference_draws_from_the_right_distribution(limits, expected):
    count, expected = 2000, torch.tensor(expected)
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().repeat(count, 1)
    shares = sample(logits, metadata(count, **limits)).bincount(minlength=4) / count
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()
