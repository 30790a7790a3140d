"""A rank reads its slices and nothing else, and FP8 stays FP8."""

import json
from contextlib import ExitStack

import pytest
import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.safetensors_header import HEADER_LENGTH
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.loader.checkpoint_weights import open_weights
from fourstroke.worker.loader.safetensors_file import SafetensorsFile
from tests.support.checkpoints import read_tensors, write_checkpoint
from tests.worker.distributed.checkpoints import quantise


def test_a_slice_of_a_tensor_that_no_memory_could_hold(tmp_path):
    """The file is sparse."""
    side, path = 1 << 19, tmp_path / "huge.safetensors"
    header = json.dumps({"w": {"dtype": "BF16", "shape": [side, side], "data_offsets": [0, 2 * side * side]}})
    with path.open("wb") as file:
        file.write(HEADER_LENGTH.pack(len(header)) + header.encode())
        file.seek(2 * side * side - 2, 1)
        file.write(b"\x80\x3f")
    with ExitStack() as stack:
        stack.callback(path.unlink)
        corner = SafetensorsFile(path).read("w", (range(side - 2, side), range(side - 3, side)))
    assert corner.tolist() == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("rank", range(4))
def test_fp8_slices_keep_their_codes_and_their_values(tmp_path, rank):
    folder = write_checkpoint(tmp_path / "plain", num_hidden_layers=1, intermediate_size=128)
    checkpoint = Checkpoint("fp8", quantise(folder, (48, 64)))
    config, whole = read_glm_config(checkpoint.config), read_tensors(folder)
    with open_weights(
        checkpoint.weight_files(), ShardSpec(config, ParallelConfig(tensor=4), rank), glm_tensors(config)
    ) as weights:
        gate, up, down = (
            weights.matrix(f"model.layers.0.mlp.{part}_proj") for part in ("gate", "up", "down")
        )
    fused = gate.above(up)
    assert fused.values.dtype == down.values.dtype == torch.float8_e4m3fn
    assert (fused.block, down.block) == ((16, 64), (48, 32))
    own = slice(32 * rank, 32 * rank + 32)
    gate, up, down_whole = (
        whole[f"model.layers.0.mlp.{part}_proj.weight"] for part in ("gate", "up", "down")
    )
    assert torch.equal(fused.dense(), torch.cat([gate[own], up[own]]))
    assert torch.equal(down.dense(), down_whole[:, own])
