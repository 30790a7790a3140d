"""Quantised checkpoints, written by the compressed-tensors library, beside their dequantised twins."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional

from fourstroke.common.checkpoint import MODELOPT_CONFIG, WEIGHT_INDEX
from tests.support.checkpoints import edit_config
from tests.worker.runner.spec_decode.drafting import DRAFT, write_with_draft

# Experts are as wide as one rank's of GLM-5.2. Half of the dense MLP's 96 channels cuts a group of 32.
DIMENSIONS = {
    "hidden_size": 128,
    "q_lora_rank": 64,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "index_topk": 8,
    "index_topk_pattern": "FS",
}
EXPERTS = r"re:model\.layers\.1\.mlp\.experts\."


def nvfp4(*targets):
    return _with_format(preset_name_to_scheme("NVFP4", list(targets)), "nvfp4-pack-quantized")


def block_fp8(*targets, block=(32, 32)):
    scheme = preset_name_to_scheme("FP8_BLOCK", list(targets))
    scheme.weights.block_structure, scheme.input_activations.group_size = list(block), block[1]
    return _with_format(scheme, "float-quantized")


def integers(*targets, bits=4, group=None, symmetric=True):
    scheme = preset_name_to_scheme("W4A16", list(targets))
    strategy = "group" if group else "channel"
    scheme.weights = QuantizationArgs(num_bits=bits, group_size=group, strategy=strategy, symmetric=symmetric)
    return _with_format(scheme, "pack-quantized")


def _with_format(scheme, name):
    scheme.format = name
    return scheme


def compress(weight, scheme):
    """Gives the tensors that the library stores, by suffix, and the float32 values that it makes of them."""
    args, weight = scheme.weights, weight.float()
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    whole = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = whole.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    is_nvfp4 = args.strategy == "tensor_group"
    gain = generate_gparam(weight.min(), weight.max()) if is_nvfp4 else None
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, gain)
    given = {"weight": weight, "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero_point}
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    if is_nvfp4:
        gains = {"weight_global_scale": gain, "input_global_scale": torch.ones(1)}
        stored = compressor.compress(given | gains, scheme)
        # Its own way back rounds to BF16.
        levels = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        return stored, dequantize(levels, stored["weight_scale"].float(), args=args, global_scale=gain)
    stored = compressor.compress(given, scheme)
    values = compressor.decompress(stored, scheme)["weight"]
    return stored | {"weight_scale": stored["weight_scale"].bfloat16()}, values


def as_modelopt(stored):
    """ModelOpt stores the same codes and block scales."""
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.tensor(1.0),
    }


def quantise(folder, target, schemes, ignore=(), rename=dict):
    """Writes `folder` again as `target`, and leaves `folder` with the dequantised values.

    A matrix gets the first of the schemes that matches.
    """
    shutil.copytree(folder, target)

    def matches(module, names):
        patterns = [
            name.removeprefix("re:") if name != "Linear" else r"(?!.*(embed_tokens|gate)$)" for name in names
        ]
        return any(re.match(pattern, module) for pattern in patterns)

    weight_map = {}
    for path in sorted(folder.glob("*.safetensors")):
        twin, stored = {name: tensor.clone() for name, tensor in load_file(path).items()}, {}
        for name, tensor in twin.items():
            module = name.removesuffix(".weight")
            scheme = next((each for each in schemes if matches(module, each.targets)), None)
            if tensor.ndim == 2 and scheme and not matches(module, ignore):
                parts, twin[name] = compress(tensor, scheme)
                stored |= {f"{module}.{suffix}": part.contiguous() for suffix, part in rename(parts).items()}
            else:
                stored[name] = tensor
        save_file(twin, path, metadata={"format": "pt"})
        save_file(stored, target / path.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(stored, path.name)
    if (target / WEIGHT_INDEX).exists():
        (target / WEIGHT_INDEX).write_text(json.dumps({"weight_map": weight_map}))
    edit_config(target, quantization_config=stated(schemes, ignore))
    return target


def stated(schemes, ignore=()):
    formats = {scheme.format for scheme in schemes}
    return QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=list(ignore),
        quantization_status="compressed",
    ).model_dump(mode="json")


def _modelopt(folder, target):
    """Only a file of its own names the format. Its list leaves out that `q_a_proj` is not quantised."""
    ignore = ["lm_head", "re:.*(shared_experts|q_a_proj)", f"re:{DRAFT}"]
    quantise(folder, target, [nvfp4("Linear")], ignore, as_modelopt)
    edit_config(target, quantization_config=None)
    described = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.shared_experts*", f"{DRAFT}*"]}
    (target / MODELOPT_CONFIG).write_text(json.dumps({"quantization": described}))
    return target


def _nvfp4_and_fp8(folder, target):
    return quantise(folder, target, [nvfp4(r"re:.*mlp\..*_proj$"), block_fp8(r"re:.*self_attn\.")])


def _integers(folder, target):
    schemes = [
        integers(EXPERTS, group=128),
        integers(f"re:{DRAFT}.*_proj$", bits=8),
        integers(r"re:.*indexer\.", "lm_head", symmetric=False),
        integers(r"re:model\.layers\.0\.self_attn\.(kv|q|o)_", bits=8, group=32, symmetric=False),
        integers("Linear", group=32, symmetric=False),
    ]
    return quantise(folder, target, schemes)


RECIPES = {"modelopt": _modelopt, "nvfp4 and fp8": _nvfp4_and_fp8, "integers": _integers}


def write_quantised(parent, recipe, damping=0.3, **config):
    """Gives a checkpoint with a draft layer, and its twin."""
    twin = write_with_draft(parent / "twin", damping, **DIMENSIONS | config)
    return RECIPES[recipe](twin, parent / "quantised"), twin
