"""Broken weights stop the start and are named. Zeros that are there on purpose do not."""

import math

import pytest
import torch
from safetensors.torch import save_file

from fourstroke.common.checkpoint import WEIGHT_INDEX, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.safetensors_header import EMBEDDING, HEAD, read_places
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.loader.checkpoint_weights import open_weights
from tests.support.chat_files import edit_json
from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.worker.driver import Driver

UP, DOWN = (f"model.layers.1.mlp.experts.3.{part}_proj.weight" for part in ("up", "down"))
NORM, BIAS = "model.layers.1.input_layernorm.weight", "model.layers.1.mlp.gate.e_score_correction_bias"
SCALES = f"{UP}_scale_inv"
ZEROS = "has zeros in place of its values"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, num_hidden_layers=2)


def load(folder, ranks=1):
    """Reads every tensor as the ranks of a group would."""
    checkpoint = Checkpoint("test", folder)
    config, plain = read_glm_config(checkpoint.config), checkpoint.count_plain_tokens()
    shapes = glm_tensors(config)
    for rank in range(ranks):
        shard = ShardSpec(config, ParallelConfig(tensor=ranks), rank)
        with open_weights(checkpoint.weight_files(), shard, shapes, plain) as weights:
            for name, shape in shapes.items():
                weights.matrix(name.removesuffix(".weight")) if len(shape) == 2 else weights.vector(name)


def with_fp8(folder):
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    tensors = read_tensors(folder)
    return tensors | {UP: (tensors[UP] * 64).to(torch.float8_e4m3fn), SCALES: torch.full([2, 4], 1 / 64)}


def set_apart(folder, tensors, *names):
    """Gives the tensors a shard of their own, and returns its path."""
    files = {name: "own.safetensors" if name in names else "rest.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    edit_json(folder / WEIGHT_INDEX, weight_map=files)
    (folder / "model.safetensors").unlink()
    return folder / "own.safetensors"


def fill_with_zeros(path, start, end=None):
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(len(data[start:end])) + (data[end:] if end else b""))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", [UP, NORM, BIAS, EMBEDDING])
def test_one_value_that_is_not_finite_is_named_and_the_largest_finite_ones_load(folder, dtype, name):
    tensors = read_tensors(folder)
    values = tensors[name] = tensors[name].to(dtype)
    values.view(-1)[:2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min])
    write_tensors(folder, tensors)
    load(folder)
    for value in (math.nan, -math.nan, math.inf, -math.inf):
        values.view(-1)[-1] = value
        write_tensors(folder, tensors)
        with pytest.raises(StartupError, match=f"{name} in .*model.safetensors has values that are NaN"):
            load(folder)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        (UP, 0x7F, "NaN"),
        (UP, 0xFF, "NaN"),
        (SCALES, math.nan, "NaN"),
        (SCALES, math.inf, "NaN"),
        (SCALES, 0, ZEROS),
    ],
)
def test_broken_fp8_codes_and_scales_are_named_by_the_rank_that_has_them(folder, name, value, problem):
    tensors = with_fp8(folder)
    (tensors[name].view(torch.uint8) if name == UP else tensors[name])[-1, -1] = value
    write_tensors(folder, tensors)
    with pytest.raises(StartupError, match=f"{name} in .*{problem}"):
        load(folder, ranks=2)


def test_the_end_of_a_large_tensor_is_checked(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=5000))
    tensors[HEAD][-1, -1] = math.nan
    write_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=f"{HEAD} in .*NaN"):
        Driver(tmp_path, attention_backend="reference")


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9, 0.9999])
def test_a_download_that_stopped_is_named(folder, kept):
    path = folder / "model.safetensors"
    fill_with_zeros(path, int(path.stat().st_size * kept))
    with pytest.raises(StartupError, match=rf"tensor \S+ in .*model.safetensors {ZEROS}"):
        Driver(folder, attention_backend="reference")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        (HEAD, 0),
        (HEAD, 0.5),
        (HEAD, 0.75),
        (HEAD, 0.95),
        (EMBEDDING, 0.5),
        (UP, 0),
        (UP, 0.5),
        (DOWN, 0.5),
        (UP, 0.99),
    ],
)
def test_a_shard_of_one_matrix_that_stopped_is_named_even_at_the_end_of_a_row(folder, name, kept):
    path = set_apart(folder, read_tensors(folder), name)
    place = read_places(path)[name]
    fill_with_zeros(path, place.start + int((place.end - place.start) * kept))
    with pytest.raises(StartupError, match=f"{name} in .*own.safetensors {ZEROS}"):
        Driver(folder, attention_backend="reference")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("start", "end"), [(1000, 2048), (1024, 3000), (1000, 4096), (0, 3000)])
def test_a_range_that_a_parallel_download_missed_is_named(folder, ranks, start, end):
    path = folder / "model.safetensors"
    first = read_places(path)[UP].start
    fill_with_zeros(path, first + start, first + end)
    with pytest.raises(StartupError, match=f"{UP} in .*{ZEROS}"):
        load(folder, ranks)


def test_a_norm_of_zeros_is_named(folder):
    write_tensors(folder, read_tensors(folder) | {NORM: torch.zeros(64)})
    with pytest.raises(StartupError, match=f"{NORM} in .*{ZEROS}"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "zeros"),
    [
        (BIAS, [...]),
        (DOWN, [...]),  # an inserted layer adds nothing until it is trained
        (HEAD, [slice(256, None)]),  # added tokens and padding
        (EMBEDDING, [0, 7, slice(272, None)]),
        (UP, [slice(24, None)]),  # padded to a multiple
        (DOWN, [(..., slice(16, None)), slice(60, None)]),
    ],
    ids=str,
)
def test_zeros_on_purpose_load_even_at_the_end_of_a_shard(folder, name, zeros):
    tensors = read_tensors(folder)
    for place in zeros:
        tensors[name][place] = 0
    set_apart(folder, tensors, name)
    load(folder)
    load(folder, ranks=2)


def test_pruned_weights_and_an_empty_fp8_block_load(folder):
    tensors, generator = with_fp8(folder), torch.Generator().manual_seed(0)
    tensors[UP].view(torch.uint8)[:16, 48:] = tensors[SCALES][0, 3] = 0
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name not in (UP, SCALES):
            tensor[torch.rand(tensor.shape, generator=generator) < 0.7] = 0
            tensor[::5] = 0
    write_tensors(folder, tensors)
    load(folder)
