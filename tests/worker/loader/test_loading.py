"""What loads, and that whatever does not is refused by name."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fourstroke.common.checkpoint import WEIGHT_INDEX
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.tensors import glm_tensors
from tests.support.checkpoints import (
    CONFIG,
    edit_config,
    random_tokens,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from tests.worker.driver import Driver

OWNER, SHARER = "model.layers.2.self_attn.indexer.wk.weight", "model.layers.1.self_attn.indexer.wk.weight"
QUANTISED = tuple(f"{end}.weight" for end in ("_a_proj", "_b_proj", "mqa", "up_proj", "gate_proj", "wk"))
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}
# GLM-5.2's dimensions, from its config.json.
PUBLISHED = CONFIG | {
    "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78,
    "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
    "index_topk_freq": 4, "index_skip_topk_offset": 3, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
}  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def run(folder: Path, backend="reference"):
    return Driver(folder, attention_backend=backend, dtype="float32").generate([random_tokens(0, 40)], 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({OWNER: None}, f"lacks tensors: {OWNER}"),
        ({"lm_head.weight": None}, "lacks tensors: lm_head.weight"),
        ({SHARER: torch.zeros(32, 64)}, f"unexpected tensors: {SHARER}"),
        ({"model.layers.4.enorm.weight": torch.zeros(64)}, "unexpected tensors: model.layers.4.enorm"),
        ({OWNER: torch.zeros(64, 32)}, rf"wrong shape: {OWNER} is \[64, 32\], expected \[32, 64\]"),
        ({OWNER: torch.zeros(32, 64, dtype=torch.int8)}, f"unsupported type: {OWNER} is I8"),
    ],
    ids=["missing", "no head", "in a shared layer", "undeclared draft layer", "misshapen", "integers"],
)
def test_a_wrong_tensor_is_named(folder, change, message):
    tensors = read_tensors(folder) | change
    write_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(StartupError, match=message):
        run(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "names MambaForCausalLM.*runs GlmMoeDsaForCausalLM"),
        ({"architectures": "GlmMoeDsaForCausalLM"}, "architectures"),
        ({"kv_lora_rank": None}, "kv_lora_rank.*missing"),
        ({"hidden_size": "64"}, "hidden_size.*'64'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"routed_scaling_factor": []}, "routed_scaling_factor"),
        ({"attention_bias": "false"}, "attention_bias"),
        ({"qk_rope_head_dim": 15}, "qk_rope_head_dim must be even"),
        ({"index_head_dim": 8}, "index_head_dim"),
        ({"indexer_types": ["full"]}, "indexer_types.*each of 4 layers"),
        ({"indexer_types": 4}, "indexer_types"),
        ({"index_topk_pattern": "SFFF"}, "Layer 0 shares an index"),
        ({"n_group": 3}, "n_group"),
        ({"rope_parameters": "default"}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_parameters": LONGROPE}, "short_factor equals long_factor"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq' is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 8]}}, "weight_block_size"),
        ({"hidden_size": 1 << 30}, "Not enough memory"),
    ],
    ids=str,
)
def test_a_wrong_config_is_named(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(StartupError, match=message):
        run(folder)


def test_a_truncated_or_absent_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"Cannot read .*model\.safetensors"):
        run(folder)
    path.unlink()
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        run(folder)


def test_the_draft_layer_is_skipped(folder):
    expected = run(folder)
    draft = {f"model.layers.4.{name}.weight": torch.full([3], math.nan) for name in ("eh_proj", "enorm")}
    write_tensors(folder, read_tensors(folder) | draft)
    edit_config(folder, num_nextn_predict_layers=1)
    assert run(folder) == expected


def test_shards(folder):
    expected, tensors = run(folder), read_tensors(folder)
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / WEIGHT_INDEX).write_text(json.dumps({"weight_map": shard_of}))
    assert run(folder) == expected


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("block", [(16, 32), (20, 24)], ids=["fused blocks line up", "ragged blocks"])
def test_fp8_weights_equal_their_dequantised_values(folder, backend, block):
    tensors, quantised, generator = read_tensors(folder), {}, torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(QUANTISED)]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=generator)) / 256
        each = scales[torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]]
        codes = (tensors[name] / each).to(torch.float8_e4m3fn)
        quantised |= {name: codes, f"{name}_scale_inv": scales}
        tensors[name] = codes.float() * each
    write_tensors(folder, tensors)
    expected = run(folder, backend)

    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    write_tensors(folder, tensors | quantised)
    assert run(folder, backend) == expected

    del quantised[f"{OWNER}_scale_inv"]
    write_tensors(folder, tensors | quantised)
    with pytest.raises(StartupError, match=f"lacks tensors: {OWNER}_scale_inv"):
        run(folder, backend)


def test_the_tensors_of_glm_5_2_add_up_to_its_published_size():
    config = read_glm_config(PUBLISHED)
    assert [layer for layer in range(78) if config.owns_indexer[layer]] == [0, 1, *range(2, 78, 4)]
    sizes = {name: math.prod(shape) for name, shape in glm_tensors(config).items()}
    # The draft layer is an owner with experts, like layer 74, plus three norms and a projection.
    draft = [size for name, size in sizes.items() if ".layers.74." in name] + [6144] * 3 + [6144 * 12288]
    assert len(sizes) + len(draft) == 59_585
    assert sum(sizes.values()) + sum(draft) == 753_329_940_480
