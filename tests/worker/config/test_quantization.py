"""What a config says of quantisation, and what of that is refused."""

import json

import pytest

from fourstroke.common.checkpoint import MODELOPT_CONFIG, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.engine import read_model
from fourstroke.worker.config.held_weights import HeldWeights
from fourstroke.worker.config.settings import WorkerSettings
from tests.worker.kernels.triton.glm import FP8, INT4, NVFP4, compressed, write_config


def read(folder, beside=None, **config):
    if beside:
        (folder / MODELOPT_CONFIG).write_text(json.dumps({"quantization": beside}))
    return read_model(Checkpoint("test", write_config(folder, **config)), WorkerSettings())[1]


def changed(config, **fields):
    return {"quantization_config": config["quantization_config"] | fields}


def scheme(**weights):
    return compressed({"Linear": INT4 | weights})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "'gptq' is not supported"),
        ({"quantization_config": {"quant_method": ["fp8"]}}, "is not supported"),
        (changed(NVFP4, quant_algo="NVFP4_AWQ"), "quant_algo 'NVFP4_AWQ'"),
        (changed(NVFP4, quant_algo=None), "quant_algo None"),
        (changed(NVFP4, group_size=32), "group_size 32"),
        (changed(NVFP4, ignore="lm_head"), "needs ignore, a list"),
        ({"beside": {"quant_algo": "FP8"}}, "hf_quant_config.json has quant_algo 'FP8'"),
        ({"beside": {"quant_algo": "NVFP4"}, **FP8}, "'fp8' but hf_quant_config.json"),
        (scheme(actorder="group"), "activation ordering"),
        (scheme(actorder=True), "activation ordering"),
        (scheme(num_bits=3), "num_bits 3"),
        (scheme(strategy="tensor"), "strategy 'tensor'"),
        (scheme(group_size=0), "needs group_size"),
        (
            changed(scheme(type="float", group_size=32), format="mxfp4-pack-quantized"),
            "'mxfp4-pack-quantized'",
        ),
        (changed(scheme(type="float", group_size=32), format=None), "group_size 32"),
        (changed(scheme(type="float", num_bits=8, strategy="channel"), format=None), "strategy 'channel'"),
        (changed(scheme(), format="int-quantized"), "format 'int-quantized'"),
        (changed(scheme(), transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (changed(scheme(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed(scheme(), ignore=["re:("]), r"'\(' in ignore"),
        (changed(scheme(), config_groups={"group_0": 4}), "needs group_0, an object"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, **config)


def test_an_order_that_only_chose_the_codes_is_accepted(tmp_path):
    assert read(tmp_path, **scheme(actorder="static")).quantization.formats[0].name == "INT4 in groups of 128"


def test_a_name_outranks_a_pattern_and_a_pattern_the_class(tmp_path):
    sizes = {"Linear": 16, "re:.*up_proj": 32, "model.layers.0.mlp.up_proj": 64}
    config = compressed({target: INT4 | {"group_size": size} for target, size in sizes.items()})
    stated = read(tmp_path, **changed(config, ignore=[r"re:model\.layers\.2\."])).quantization.stated_format
    modules = "0.mlp.up_proj", "1.mlp.up_proj", "1.mlp.gate_proj", "2.mlp.up_proj", "3.mlp.gate"
    found = [stated(f"model.layers.{module}") for module in modules]
    assert [each and each.group for each in found] == [64, 32, 16, None, None]


def test_the_plan_widens_what_the_kernels_cannot_join(tmp_path):
    ignore = ["re:.*q_a_proj", "model.layers.3.mlp.experts.7.up_proj"]
    held = HeldWeights(read(tmp_path, **changed(scheme(), ignore=ignore)))
    widened = "self_attn.kv_a_proj_with_mqa", "self_attn.kv_b_proj", "mlp.experts.0.gate_proj"
    packed = "self_attn.q_b_proj", "mlp.experts.0.down_proj", "mlp.shared_experts.up_proj"
    assert not any(held.gpu_format(f"model.layers.3.{module}") for module in widened)
    assert all(held.gpu_format(f"model.layers.3.{module}") for module in packed)
