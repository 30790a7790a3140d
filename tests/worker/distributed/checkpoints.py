"""Checkpoints that are hard to share out."""

import json

import torch
from safetensors.torch import save_file

from fourstroke.common.checkpoint import WEIGHT_INDEX
from tests.support.checkpoints import CONFIG, edit_config, read_tensors, write_checkpoint, write_tensors
from tests.worker.runner.spec_decode.drafting import DRAFT

# Layer 0 owns the only indexer, so top-k indices cross every cut. No width is a multiple of 4.
AWKWARD = {
    "index_topk_pattern": "FSSS",
    "attention_bias": True,
    "vocab_size": CONFIG["vocab_size"] + 1,
    "intermediate_size": 97,
    "moe_intermediate_size": 30,
    "n_routed_experts": 10,
    "num_experts_per_tok": 3,
}


def copy_of(folder, name):
    return write_checkpoint(folder.parent / name, **json.loads((folder / "config.json").read_text()))


def without_draft(folder):
    """For transformers, which has no draft layer."""
    twin = copy_of(folder, "main")
    write_tensors(
        twin, {name: each for name, each in read_tensors(folder).items() if not name.startswith(DRAFT)}
    )
    return twin


def quantise(folder, block):
    """Returns a twin in FP8, in three files, and leaves `folder` with its dequantised values."""
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    twin = copy_of(folder, "fp8")
    (twin / "model.safetensors").unlink()
    edit_config(twin, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    stored = dict(tensors)
    for name in tensors:
        if (
            name.endswith(("_proj.weight", "mqa.weight", "wk.weight", "wq_b.weight"))
            and "weights_" not in name
        ):
            rows, columns = tensors[name].shape
            scales = (
                1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=generator)
            ) / 256
            each = scales[torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]]
            stored[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], tensors[name] = scales, stored[name].float() * each
    write_tensors(folder, tensors)
    shard_of = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(stored)}
    for shard in set(shard_of.values()):
        save_file({name: stored[name] for name in stored if shard_of[name] == shard}, twin / shard)
    (twin / WEIGHT_INDEX).write_text(json.dumps({"weight_map": shard_of}))
    return twin
