"""E4M3 weights, activations and caches, with the hardware's type and with sm80's integer operations."""

import pytest
import torch
import triton.language as tl
from torch.nn import functional

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.reference.basics import quantise
from fourstroke.worker.kernels.triton import numerics
from fourstroke.worker.kernels.triton.jit import follow, kernel
from fourstroke.worker.kernels.weights import MlpWeights, Weight
from tests.support.twins import Pages, as_tensor, cos_sin_for, noise, poisoned, put
from tests.worker.kernels.test_attention import ROUND, assert_picks_the_best, attend
from tests.worker.kernels.triton.glm import GLM
from tests.worker.kernels.triton.harness import twins

both_routes = pytest.mark.parametrize("integer_fp8", [False, True], ids=["native", "integer"])


def fp8_matrix(seed, rows, columns):
    """Scales that differ from block to block, and are no powers of two."""
    scales = (1.3 + noise(seed + 100, -(-rows // 128), -(-columns // 128)).abs()) * columns**-0.5 / 100
    return Weight(noise(seed, rows, columns, scale=60).to(torch.float8_e4m3fn), scales)


def fp8_mlp(seed, hidden, width):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return MlpWeights(*(fp8_matrix(seed + number, *shape) for number, shape in enumerate(shapes)))


def plain_linear(kernels, x, weight):
    """With FP8 tensor cores, each 128 values of a row are first rounded under a scale of their own."""
    if kernels.gpu.family.fp8 and kernels.formats.dtype != "float32":
        groups = [quantise(group, 1e-12) for group in x.split(128, dim=1)]
        x = torch.cat([codes.float() * scales for codes, scales in groups], dim=1)
    return functional.linear(x, weight.dense()).to(kernels.gpu.dtype).float()


def assert_near(actual, expected, dtype):
    limit = {"float32": 2e-5, "bfloat16": 1e-2}[dtype] * expected.abs().max().item()
    torch.testing.assert_close(as_tensor(actual), expected, rtol=0, atol=limit)


@kernel
def round_trip(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    widened: tl.tensor,
    halves: tl.tensor,
    WIDTH: tl.constexpr,
):
    follow()
    columns = tl.arange(0, WIDTH)[None, :]
    rounded, scale = numerics.quantise(tl.load(values + columns), 1e-4, codes.dtype.element_ty)
    tl.store(codes + columns, rounded)
    tl.store(scales + tl.arange(0, 1), scale)
    tl.store(widened + columns, numerics.widen(rounded, tl.float32))
    tl.store(halves + columns, numerics.round_to_odd(tl.load(values + columns) * 8).to(tl.float16))


@both_routes
def test_every_code_and_every_tie_rounds_as_in_torch(integer_fp8):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    values = functional.pad(torch.cat([sizes, -sizes]), (0, 1024 - 2 * len(sizes)))
    gpu = twins("bfloat16", integer_fp8=integer_fp8).tested.gpu
    codes, widened = gpu.empty(1024, dtype=gpu.codes), gpu.empty(1024, dtype=torch.float32)
    scale, halves = gpu.empty(1, dtype=torch.float32), gpu.empty(1024, dtype=torch.float16)
    gpu.launch(round_trip, (1,), Tile(), (values / 8).to(gpu.place), codes, scale, widened, halves, 1024)
    expected = values.to(torch.float8_e4m3fn)
    assert scale.item() == 1 / 8
    assert torch.equal(codes.view(torch.uint8).cpu(), expected.view(torch.uint8))
    assert torch.equal(widened.cpu(), expected.float())
    assert torch.equal(halves.cpu().to(expected.dtype).float(), expected.float())  # sm89's two steps
    assert not torch.equal(values.half().to(expected.dtype).float(), expected.float())


@pytest.mark.parametrize(
    ("dtype", "integer_fp8"), [("bfloat16", False), ("bfloat16", True), ("float32", False)]
)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(3, 4096, 70), (40, 300, 200), (260, 256, 192)],
    ids=["sliced inputs", "partial blocks", "large tile"],
)
def test_linear(dtype, integer_fp8, rows, inputs, outputs):
    kernels = twins(dtype, integer_fp8=integer_fp8).tested
    weight = fp8_matrix(0, outputs, inputs)
    x = noise(1, rows, inputs) * 2.0 ** (torch.arange(inputs) // 128 % 3)
    linear = kernels.linear(weight)
    assert linear.matrix.values.itemsize == 1
    assert (linear.products[0][1].slices > 1) == (inputs == 4096)
    assert_near(linear(put(kernels, x)), plain_linear(kernels, x, weight), dtype)


@both_routes
def test_a_packed_latent_has_the_references_656_bytes(integer_fp8):
    config, pages = GLM.attention, Pages([3, 17], 16)
    up = Weight(torch.zeros(config.heads * (config.nope_dim + config.value_dim), config.latent_rank))

    def store(kernels):
        cache, rows = poisoned(kernels.latent_cache(config, 1, pages.blocks)), pages.rows(kernels, padding=2)
        attention = kernels.attention(config, noise(0, 512) * 4.0 ** (torch.arange(512) // 128), 1e-5, up)
        attention.store(put(kernels, noise(1, 22, 576)), cos_sin_for(kernels, rows, 64), cache, rows)
        return cache

    actual, expected = twins("bfloat16", fp8_latents=True, integer_fp8=integer_fp8).both(store)
    assert actual.shape[-1] == 656
    assert torch.equal(actual, expected)


def test_caches_are_read_without_the_fp8_type():
    pair, pages = twins("bfloat16", fp8_latents=True, integer_fp8=True), Pages([17, 70], 16)
    pair.assert_agree(lambda kernels: attend(kernels, ROUND, pages, [1, 2], 1, top_k=32))
    indexer = IndexerConfig(heads=32, dim=128, rope_dim=64, top_k=16, interleaved=True)
    assert_picks_the_best(pair, indexer, pages, [1, 2], 1)
