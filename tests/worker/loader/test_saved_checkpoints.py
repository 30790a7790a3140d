"""Weights and configs as fine-tuning tools leave them give transformers' answers, or are refused by name."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file, save_model

from fourstroke.common.checkpoint import WEIGHT_FILE, WEIGHT_INDEX, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings
from fourstroke.worker.config.architectures import find_architecture
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.loader.checkpoint_weights import open_weights
from tests.support.chat_files import edit_json
from tests.support.checkpoints import edit_config, random_tokens, read_tensors, write_tensors
from tests.support.oracle import Oracle
from tests.support.relatives import RELATIVES, write_relative
from tests.worker.driver import Driver

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SAVED_ROPE = {"rope_type": "default", "rope_theta": 1e6}
EXPERTS = "model.layers.1.mlp.experts"


def answer(folder):
    return Driver(folder, attention_backend="reference", dtype="float32").generate([random_tokens(0, 40)], 1)[
        0
    ]


def check(folder, oracle):
    found = answer(folder)
    oracle.assert_matches(found.tokens, found.logprobs)


def read_config(name, **fields):
    config = RELATIVES[name] | fields
    return find_architecture(config).read_config(config)


def save_in_shards(folder):
    model = Oracle(folder).model
    (folder / WEIGHT_FILE).unlink()
    model.save_pretrained(folder, max_shard_size="100KB")


def test_a_head_that_was_trained_apart_counts_under_a_tied_config(tmp_path):
    edit_config(write_relative(tmp_path, "Qwen3"), tie_word_embeddings=True)
    check(tmp_path, Oracle(tmp_path, tie_word_embeddings=False))


def test_a_copy_of_the_embedding_stays_tied_unless_one_value_differs(tmp_path):
    tensors = read_tensors(write_relative(tmp_path, "Llama"))
    tensors[HEAD] = tensors[EMBEDDING].clone()
    for tied in (True, False):
        write_tensors(tmp_path, tensors)
        assert Driver(tmp_path, attention_backend="reference").runner.model.config.tied_embeddings == tied
        tensors[HEAD][-1, -1] += 1


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    oracle = Oracle(write_relative(tmp_path, "Llama"))
    save_model(oracle.model, tmp_path / WEIGHT_FILE)
    assert EMBEDDING not in read_tensors(tmp_path)
    check(tmp_path, oracle)


def test_new_weights_beside_old_shards_are_refused_and_a_stale_index_is_ignored(tmp_path):
    folder, newer = (
        write_relative(tmp_path / "old", "Qwen2"),
        write_relative(tmp_path / "new", "Qwen2", seed=1),
    )
    save_in_shards(folder)
    shutil.copy(newer / WEIGHT_FILE, folder)
    with pytest.raises(StartupError, match=f"both {WEIGHT_FILE} and the shards of {WEIGHT_INDEX}"):
        answer(folder)
    for shard in folder.glob("model-*"):
        shard.unlink()
    check(folder, Oracle(newer))


def test_a_tensor_may_be_in_two_shards_only_with_the_same_values(tmp_path):
    expected, head = answer(write_relative(tmp_path, "Qwen2")), read_tensors(tmp_path)[HEAD]
    edit_json(tmp_path / WEIGHT_INDEX, weight_map={EMBEDDING: WEIGHT_FILE, HEAD: "patch.safetensors"})
    save_file({HEAD: head}, tmp_path / "patch.safetensors")
    assert answer(tmp_path) == expected
    save_file({HEAD: -head}, tmp_path / "patch.safetensors")
    with pytest.raises(StartupError, match=f"two different tensors for {HEAD}.*{WEIGHT_FILE}.*patch"):
        answer(tmp_path)


def test_an_adapter_is_not_silently_left_out(tmp_path):
    settings = ModelSettings(model=str(write_relative(tmp_path, "Qwen2")))
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA")
    assert Checkpoint.open(settings).weight_files()  # a merge can leave the config behind
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors.*merge"):
        Checkpoint.open(settings)


def test_experts_may_be_stored_fused(tmp_path):
    oracle = Oracle(write_relative(tmp_path, "GLM-4.7-Flash"))
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in read_tensors(tmp_path)
    check(tmp_path, oracle)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_reads_its_slice_of_fused_fp8_experts(tmp_path, rank):
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    tensors = read_tensors(write_relative(tmp_path, "GLM-4.7-Flash"))
    tensors, dense = {name: tensor for name, tensor in tensors.items() if EXPERTS not in name}, {}
    for part, shape in (("gate_up", (24, 32, 64)), ("down", (24, 64, 16))):
        codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), 1 + torch.rand(shape)[:, ::8, ::8]
        tensors |= {f"{EXPERTS}.{part}_proj": codes, f"{EXPERTS}.{part}_proj_scale_inv": scales}
        dense[part] = (codes.float() * scales.repeat_interleave(8, 1).repeat_interleave(8, 2))[5]
    write_tensors(tmp_path, tensors)
    config, own = read_config("GLM-4.7-Flash", quantization_config=fp8), slice(8 * rank, 8 * rank + 8)
    expected = {
        "gate": dense["gate_up"][own],
        "up": dense["gate_up"][16:][own],
        "down": dense["down"][:, own],
    }
    shard = ShardSpec(config, ParallelConfig(tensor=2), rank)
    with open_weights([tmp_path / WEIGHT_FILE], shard, glm_tensors(config)) as weights:
        for part, values in expected.items():
            assert torch.equal(weights.matrix(f"{EXPERTS}.5.{part}_proj").dense(), values)


def test_index_sharing_may_be_switched_on_over_stored_indexers(tmp_path):
    sharing = {"index_topk_freq": 2, "index_skip_topk_offset": 1}
    tensors = read_tensors(write_relative(tmp_path, "GLM-5.1"))
    edit_config(tmp_path, **sharing)
    write_tensors(
        tmp_path, {name: each for name, each in tensors.items() if ".1.self_attn.indexer" not in name}
    )
    oracle = Oracle(tmp_path)
    write_tensors(tmp_path, tensors)
    check(tmp_path, oracle)


def test_a_draft_layer_may_be_switched_off_but_no_other_layer(tmp_path):
    expected, tensors = answer(write_relative(tmp_path, "GLM-5.1")), read_tensors(tmp_path)
    tensors |= {name.replace("layers.1.", "layers.2."): tensor.clone() for name, tensor in tensors.items()}
    write_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=r"unexpected tensors: model\.layers\.2\."):
        answer(tmp_path)
    write_tensors(tmp_path, tensors | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert answer(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (
            "Qwen3",
            {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 32},
        ),
        ("Llama-3", {"original_max_position_embeddings": 32}),
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "hidden_act": "swish"}),
        ("Qwen3", {"rope_scaling": YARN | {"beta_fast": 0, "beta_slow": 2, "truncate": False}}),
        ("DeepSeek-V3", {"norm_topk_prob": None, "rope_interleave": None}),
    ],
    ids=str,
)
def test_a_field_means_what_it_means_to_transformers(tmp_path, name, fields):
    check(tmp_path, Oracle(write_relative(tmp_path, name, **fields)))


@pytest.mark.parametrize(
    "pasted", [YARN, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256.0}]
)
def test_scaling_that_is_pasted_into_a_saved_config_keeps_rope_theta(tmp_path, pasted):
    """transformers loses it, so the oracle gets both as one section."""
    oracle = Oracle(write_relative(tmp_path, "Qwen3", rope_parameters=SAVED_ROPE | YARN))
    edit_config(tmp_path, rope_parameters=SAVED_ROPE, rope_scaling=pasted)
    check(tmp_path, oracle)


@pytest.mark.parametrize("name", RELATIVES)
def test_a_config_means_the_same_after_transformers_has_saved_it(name):
    from transformers import AutoConfig

    stated = copy.deepcopy(RELATIVES[name]) | {"num_nextn_predict_layers": 0}
    saved = json.loads(AutoConfig.for_model(**stated).to_json_string())
    assert find_architecture(saved).read_config(saved) == read_config(name)


@pytest.mark.parametrize(
    "fields",
    [
        {"architectures": ["FSDPDeepseekV3ForCausalLM"]},
        {"architectures": None},
        {"n_routed_experts": None, "num_local_experts": 24},
        {"sliding_window": 1024, "is_causal": True, "layer_types": ["full_attention"] * 2},
    ],
    ids=str,
)
def test_another_wording_is_the_same_model(fields):
    assert read_config("DeepSeek-V3", **fields) == read_config("DeepSeek-V3")


@pytest.mark.parametrize("name", ["GLM-5.1", "Llama"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"model_type": "granite"}, "architectures .* model_type 'granite'"),
        ({"rope_theta": 5, "rope_parameters": SAVED_ROPE}, "rope_theta 5 but rope_parameters.rope_theta"),
        (
            {"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2}},
            "rope_parameters.* but rope_scaling",
        ),
        ({"rope_scaling": YARN | {"type": "linear"}}, "rope_scaling.rope_type 'yarn' but rope_scaling.type"),
        ({"rope_parameters": {"full_attention": SAVED_ROPE}}, "rope_parameters.full_attention"),
        ({"rope_scaling": YARN | {"attention_factor": "1"}}, "attention_factor"),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_named(name, fields, message):
    with pytest.raises(StartupError, match=message):
        read_config(name, **fields)
