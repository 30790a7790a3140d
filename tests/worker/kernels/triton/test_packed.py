"""Packed weights, against the values that the compressed-tensors library makes of them."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.fields import Fields
from fourstroke.worker.config.quantization import read_quantization
from fourstroke.worker.config.weight_formats.codes import Code
from fourstroke.worker.kernels.weights import MlpWeights, Weight
from tests.support.quantised import compress, integers, nvfp4, stated
from tests.support.twins import as_tensor, matrix, noise, put
from tests.worker.kernels.triton.glm import GLM
from tests.worker.kernels.triton.harness import needs_gpu, twins
from tests.worker.kernels.triton.test_experts import SMALL
from tests.worker.kernels.triton.test_fp8 import fp8_matrix

SCHEMES = {
    "nvfp4": nvfp4("Linear"),
    "int4": integers("Linear", group=128),
    "int4 with zero points": integers("Linear", group=32, symmetric=False),
    "int8 by channel": integers("Linear", bits=8),
    "int8 with zero points": integers("Linear", bits=8, group=16, symmetric=False),
}


def format_of(name):
    return read_quantization(Fields({"quantization_config": stated([SCHEMES[name]])})).formats[0]


def packed(name, seed, rows, columns):
    """Gives the weight as the loader would, and its values. Groups differ in size, and lean to one side."""
    sizes = noise(seed + 100, rows, columns // 16).mul(0.7).exp().repeat_interleave(16, 1)
    stored, values = compress((noise(seed, rows, columns) + 0.2) * sizes / (2 * columns**0.5), SCHEMES[name])
    weight_format = format_of(name)
    encoded = weight_format.read(
        lambda suffix, _=None: stored[suffix], (rows, columns), (range(rows), range(columns))
    )
    return Weight.of(weight_format.code, encoded), values


def one_hot_product(kernels, weight, columns):
    """Each row picks one column, so the result is the widened weights themselves."""
    linear = kernels.linear(weight)
    assert linear.matrix.packing
    linear.result = torch.float32
    return as_tensor(linear(put(kernels, torch.eye(columns)))).T


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", SCHEMES)
def test_each_weight_is_widened_with_one_rounding_at_most(name, dtype):
    weight, values = packed(name, 0, 24, 256)
    kernels = twins(dtype).tested
    # An E2M1 code times its scale has six bits, so only the float32 gain rounds.
    rounding = torch.finfo(torch.float32 if name == "nvfp4" else kernels.gpu.dtype).eps
    least = 2.0**-24 if dtype == "float16" else 0  # its subnormals' step
    if dtype == "float16" and name != "nvfp4":
        values = replace(weight, scales=weight.scales.half()).dense()
    limit = max(rounding / 2, 2.0**-22)
    torch.testing.assert_close(one_hot_product(kernels, weight, 256), values, rtol=limit, atol=least)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_e2m1_code_under_every_scale_is_exact(dtype):
    """Negative, subnormal and zero scales are among them."""
    scales = torch.arange(256, dtype=torch.uint8)
    scales = scales.masked_fill(scales % 128 == 127, 0).view(torch.float8_e4m3fn).view(32, 8)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(32, 8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = (scales.float()[:, :, None] * torch.cat([sizes, -sizes])).flatten(1)
    weight = Weight(codes, scales, (1, 16), Code.E2M1)
    assert torch.equal(weight.dense(), expected)
    assert torch.equal(one_hot_product(twins(dtype).tested, weight, 128), expected)


@pytest.mark.parametrize(
    ("name", "rows", "inputs", "outputs"),
    [
        ("int8 with zero points", 3, 4096, 40),
        ("nvfp4", 40, 368, 136),
        ("int8 by channel", 3, 352, 70),
        ("int4 with zero points", 260, 128, 136),
    ],
    ids=["sliced inputs", "a partial grain", "a partial grain of one group", "large tile"],
)
def test_linear(name, rows, inputs, outputs):
    pair, (weight, _), bias = twins("bfloat16"), packed(name, 0, outputs, inputs), noise(2, outputs)
    pair.assert_agree(lambda kernels: kernels.linear(weight, bias)(put(kernels, noise(1, rows, inputs))))
    linear = pair.tested.linear(weight)
    assert (linear.products[0][1].slices > 1) == (inputs == 4096)
    planned = format_of(name).gpu_bytes((outputs, inputs), (range(outputs), range(inputs)), 2)
    assert linear.matrix.values.nbytes + linear.matrix.scales.nbytes == planned


def test_groups_too_fine_for_a_tile_are_widened_at_load():
    weight, _ = packed("int4", 0, 16, 128)
    finer = replace(weight, scales=weight.scales.repeat(1, 16), block=(1, 8))
    pair = twins("float32")
    assert pair.tested.linear(finer).matrix.scales is None
    pair.assert_agree(lambda kernels: kernels.linear(finer)(put(kernels, noise(1, 3, 128))))


def make(name, seed, rows, columns):
    plain = {"plain": matrix, "fp8": fp8_matrix}.get(name)
    return plain(seed, rows, columns) if plain else packed(name, seed, rows, columns)[0]


def run_experts(routed, shared, rows, config=SMALL, hidden=128, held=None, dtype="bfloat16"):
    """Each expert is the names of its three formats. Returns the layer, and asserts that it is right."""

    def mlp(seed, names, width):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return MlpWeights(*(make(names[part], seed + part, *shape) for part, shape in enumerate(shapes)))

    experts = {
        number: mlp(10 * number, routed(number), config.width) for number in held or range(config.count)
    }
    weights = matrix(0, config.count, hidden), noise(1, config.count, scale=0.1), experts.get
    weights, layers = (*weights, mlp(5, shared, config.shared_width), held), []

    def run(kernels):
        layers.append(kernels.experts(config, *weights))
        return layers[-1](put(kernels, noise(2, rows, hidden)))

    twins(dtype).assert_agree(run)
    return layers[0]


@pytest.mark.parametrize(
    ("name", "rows"),
    [("nvfp4", 1), ("int4 with zero points", 9), ("int4", 33)],
    ids=["lone", "unsorted", "many"],
)
def test_a_shared_expert_of_the_same_format_is_stacked(name, rows):
    layer = run_experts(lambda _: [name] * 3, [name] * 3, rows)
    assert layer.shared is None
    assert all(each.fused_down.matrices.packing for each in (layer.lone, layer.few, layer.many))


@pytest.mark.parametrize(("routed", "shared"), [("nvfp4", "plain"), ("int4", "int8 by channel")])
def test_a_shared_expert_of_another_format_runs_beside(routed, shared):
    layer = run_experts(lambda _: [routed] * 3, [shared] * 3, 1)
    assert layer.shared and layer.few.up.matrices.packing


def test_a_lone_row_slices_its_inputs():
    config = replace(SMALL, count=2, chosen=1, width=128, shared_width=128)
    assert run_experts(lambda _: ["int4"] * 3, ["int4"] * 3, 1, config, hidden=1536).lone.up.slices == 3


@pytest.mark.parametrize("rows", [2, 33])
def test_whole_experts_of_one_rank(rows):
    layer = run_experts(
        lambda _: ["nvfp4"] * 3, ["plain"] * 3, rows, replace(SMALL, width=512), held=range(1, 2)
    )
    assert layer.few.fused_down.shape.slices == 2
    assert layer.many.fused_down is None


@pytest.mark.parametrize(
    ("routed", "packed_parts"),
    [
        (lambda _: ["nvfp4", "int4", "int4"], [False, True]),
        (lambda _: ["int4", "int4", "fp8"], [True, False]),
        (lambda number: ["int4", "int4", "int8 by channel" if number == 2 else "int4"], [True, False]),
        (lambda number: ["fp8" if number else "nvfp4"] * 3, [False, False]),
    ],
    ids=["gate and up", "up and down", "one down", "one expert"],
)
def test_formats_may_differ_anywhere(routed, packed_parts):
    layer = run_experts(routed, ["plain", "nvfp4", "int4"], 1, dtype="float32")
    assert [bool(each.matrices.packing) for each in (layer.few.up, layer.few.down)] == packed_parts


@needs_gpu
@pytest.mark.parametrize("rows", [1, 6, 48, 600])
@pytest.mark.parametrize("name", SCHEMES)
def test_at_the_size_of_glm(name, rows):
    config = replace(GLM.experts, count=32, width=256, shared_width=256)
    run_experts(lambda _: [name] * 3, ["plain"] * 3, rows, config, GLM.hidden_size)
