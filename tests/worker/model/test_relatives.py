"""Each relative of GLM-5.2 in this process against transformers, and what of them is refused."""

import json
import math
from pathlib import Path

import pytest
import torch

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.architectures import find_architecture
from fourstroke.worker.config.probe import has_triton
from fourstroke.worker.kernels.cpu import grouped_block
from tests.scheduler.paper import output_of
from tests.support.checkpoints import edit_config, random_tokens, read_tensors, write_model, write_tensors
from tests.support.oracle import Oracle
from tests.support.relatives import RELATIVES, K, write_relative
from tests.worker.driver import Driver
from tests.worker.runner.spec_decode.drafting import Engine, speculative

PUBLISHED = Path(__file__).parents[4] / "shared" / "relatives"
PROMPTS = [random_tokens(0, 4 * K + 5), random_tokens(1, 3)]


def answers(folder, backend="reference", prompts=PROMPTS):
    driver = Driver(folder, attention_backend=backend, dtype="float32", max_num_seqs=2)
    return driver.generate(prompts, 3, chunk=2 * K - 3)


def check(oracle, answers):
    for answer in answers:
        oracle.assert_matches(answer.tokens, answer.logprobs)


@pytest.mark.parametrize("name", RELATIVES)
def test_it_matches_transformers(tmp_path, name):
    oracle = Oracle(write_relative(tmp_path, name))
    for backend in ("reference", "cpu"):
        check(oracle, answers(tmp_path, backend))


@pytest.mark.skipif(not has_triton(), reason="Triton is not installed")
@pytest.mark.parametrize(
    "name", ["Qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Qwen2", "DeepSeek-V2-Lite"))]
)
def test_it_matches_transformers_on_triton(tmp_path, name):
    small = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 8}
    oracle = Oracle(write_relative(tmp_path, name, **small))
    check(oracle, answers(tmp_path, "triton", [random_tokens(0, K + 2), random_tokens(1, 1)]))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("DeepSeek-V3.2", {"index_topk": 1024}),
        ("DeepSeek-V3.2", {"indexer_rope_interleave": True}),
        ("DeepSeek-V3", {"topk_group": 8}),
        ("DeepSeek-V3", {"rope_scaling": None}),
        ("DeepSeek-V2", {"topk_method": "greedy"}),
        ("DeepSeek-V2-Lite", {"scoring_func": "sigmoid"}),
        ("Llama-3", {"rope_scaling": None}),
    ],
    ids=str,
)
def test_the_small_checkpoints_depend_on_what_sets_each_relative_apart(tmp_path, name, mistake):
    oracle = Oracle(write_relative(tmp_path, name))
    edit_config(tmp_path, **mistake)
    with pytest.raises(AssertionError, match="is off by"):
        check(oracle, answers(tmp_path))


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "Qwen3"])
def test_fp8_with_power_of_two_scales_equals_its_dequantised_twin(tmp_path, name):
    tensors, quantised = read_tensors(write_relative(tmp_path, name)), {}
    for module in [name for name in tensors if name.endswith("_proj.weight") and "indexer" not in name]:
        codes = (tensors[module] * 64).to(torch.float8_e4m3fn)
        scales = torch.full([-(-side // 128) for side in codes.shape], 1 / 64)
        quantised |= {module: codes, f"{module}_scale_inv": scales}
        tensors[module] = codes.float() / 64
    write_tensors(tmp_path, tensors)
    expected = answers(tmp_path)
    stated = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_config(tmp_path, quantization_config=stated)
    write_tensors(tmp_path, tensors | quantised)
    assert answers(tmp_path) == expected


def test_tensors_that_published_checkpoints_hold_in_excess_are_skipped(tmp_path):
    expected = answers(write_relative(tmp_path, "Llama"))
    excess = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8),
        "lm_head.weight": torch.zeros(1),
    }
    write_tensors(tmp_path, read_tensors(tmp_path) | excess)
    assert answers(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "method"), [("GLM-4.7-Flash", "mtp"), ("DeepSeek-V3.2", "mtp"), ("Llama", "ngram")]
)
def test_speculation_changes_no_token(tmp_path, name, method):
    """The draft layer is stored as the published ones are: with copies of the embedding and the head."""
    config = RELATIVES[name] | {"num_nextn_predict_layers": 1}
    tensors = read_tensors(write_model(tmp_path, config))
    if method == "mtp":
        architecture, generator = find_architecture(config), torch.Generator().manual_seed(1)
        shapes = architecture.tensors(architecture.read_config(config).with_draft_layer())
        copies = [f"model.layers.2.{copy}.weight" for copy in ("embed_tokens", "shared_head.head")]
        shapes |= dict.fromkeys(copies, shapes["lm_head.weight"])
        draft = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
        write_tensors(tmp_path, draft | tensors)
    plain, drafting = (
        Engine(tmp_path, each, attention_backend="cpu") for each in (None, speculative(method))
    )
    request = random_tokens(0, 7) * 5, 24, {}
    assert output_of(*drafting.generate(request)) == output_of(*plain.generate(request))
    assert drafting.counts.draft_tokens > 0


def test_grouped_attention_compiles_once(tmp_path):
    driver = Driver(write_relative(tmp_path, "Qwen3"), attention_backend="cpu")
    assert len(grouped_block._run.signatures) == 1
    driver.generate([random_tokens(0, 600), random_tokens(1, 1)], 2)
    assert len(grouped_block._run.signatures) == 1


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("Qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("Qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding windows"),
        ("Qwen3", {"num_key_value_heads": 4}, "num_key_value_heads must divide"),
        ("Qwen3", {"head_dim": 15}, "head_dim must be even"),
        ("Llama", {"mlp_bias": True}, "mlp_bias"),
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama", {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ("DeepSeek-V2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("DeepSeek-V2", {"topk_method": "random"}, "topk_method 'random'"),
        ("DeepSeek-V3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("DeepSeek-V3.2", {"q_lora_rank": None}, "q_lora_rank"),
        ("DeepSeek-V3.2", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt 'e5m2'"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_named(name, fields, message):
    config = RELATIVES[name] | fields
    with pytest.raises(StartupError, match=message):
        find_architecture(config).read_config(config)


def test_grouped_attention_has_no_fp8_cache(tmp_path):
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs latent attention"):
        Driver(write_relative(tmp_path, "Llama"), kv_cache_dtype="fp8")


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="The published configs in ../shared are absent.")
@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "DeepSeek-V3.2", "GLM-4.7-Flash", "GLM-5.1"])
def test_a_published_config_gives_the_model_that_transformers_builds(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    stated = json.loads((PUBLISHED / f"{name}.config.json").read_text())
    architecture = find_architecture(stated)
    config = architecture.read_config(stated)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**stated), trust_remote_code=False)
    ours = sum(map(math.prod, architecture.tensors(config).values()))
    assert ours == sum(tensor.numel() for tensor in model.state_dict().values())
    assert config.attention.softmax_scale == pytest.approx(model.model.layers[0].self_attn.scaling)
