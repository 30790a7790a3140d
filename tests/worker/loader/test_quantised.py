"""Quantised checkpoints: each rank's slices, and what is refused."""

import json
import shutil

import pytest
import torch

from fourstroke.common.checkpoint import MODELOPT_CONFIG, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.engine import read_model
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.safetensors_header import read_places
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.loader.checkpoint_weights import open_weights
from tests.support.checkpoints import edit_config, random_tokens, read_tensors, write_tensors
from tests.support.oracle import Oracle
from tests.support.quantised import RECIPES, integers, nvfp4, quantise, stated, write_quantised
from tests.support.relatives import write_relative
from tests.worker.driver import Driver

UP = "model.layers.1.mlp.experts.2.up_proj"
DENSE = "model.layers.0.mlp.down_proj"  # with zero points, among the integers


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return {recipe: write_quantised(tmp_path_factory.mktemp("model"), recipe) for recipe in RECIPES}


@pytest.fixture
def copy(written, tmp_path):
    return lambda recipe: shutil.copytree(written[recipe][0], tmp_path / "copy")


def load(folder, ranks=1, rank=0, drafting=True):
    """Gives each matrix of one rank, and its cut."""
    checkpoint = Checkpoint("test", folder)
    settings = WorkerSettings(speculative_config=SpeculativeConfig("mtp", 1) if drafting else None)
    architecture, config = read_model(checkpoint, settings)
    shapes, shard = architecture.tensors(config), ShardSpec(config, ParallelConfig(tensor=ranks), rank)
    with open_weights(checkpoint.weight_files(), shard, shapes) as weights:
        return {
            name: (weights.matrix(name.removesuffix(".weight")), shard.cut(name, shape))
            for name, shape in shapes.items()
            if len(shape) == 2
        }


def assert_holds(matrices, twin):
    tensors = read_tensors(twin)
    for name, (weight, (rows, columns)) in matrices.items():
        torch.testing.assert_close(
            weight.dense(), tensors[name][rows][:, columns], rtol=2**-21, atol=0, msg=name
        )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("ranks", "rank"), [(1, 0), (4, 1), (7, 3)], ids=["whole", "cut groups", "cut words"]
)
def test_a_rank_holds_its_slices_of_the_dequantised_twin(written, recipe, ranks, rank):
    folder, twin = written[recipe]
    matrices = load(folder, ranks, rank)
    assert_holds(matrices, twin)
    assert matrices[f"{UP}.weight"][0].packed
    assert bool(matrices[f"{DENSE}.weight"][0].packed) == (ranks < 7)


def test_the_stored_tensors_decide_where_the_lists_are_wrong(written, copy):
    folder = copy("integers")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        group["targets"] = ["re:language_model"]
    edit_config(folder, quantization_config=config | {"ignore": ["re:.*experts"]})
    assert_holds(load(folder), written["integers"][1])


def test_modelopt_in_config_json_with_no_input_scales_and_with_cache_scales(written, copy):
    folder = copy("modelopt")
    (folder / MODELOPT_CONFIG).unlink()
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    tensors = {name: each for name, each in read_tensors(folder).items() if "input_scale" not in name}
    write_tensors(folder, tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)})
    assert_holds(load(folder), written["modelopt"][1])


def test_a_quantised_draft_layer_and_idle_indexers_are_skipped(tmp_path):
    folder, twin = write_quantised(tmp_path, "integers", index_topk_pattern="FF")
    edit_config(folder, index_topk_pattern="FS", num_nextn_predict_layers=0)
    assert_holds(load(folder, drafting=False), twin)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_grouped_attention_joins_matrices_of_different_formats(tmp_path, backend):
    twin = write_relative(tmp_path / "twin", "Qwen2")
    folder = quantise(twin, tmp_path / "quantised", [nvfp4("re:.*k_proj"), integers("Linear")])
    [answer] = Driver(folder, attention_backend=backend, dtype="float32").generate([random_tokens(0, 9)], 2)
    Oracle(twin).assert_matches(answer.tokens, answer.logprobs)


def nans(tensor):
    return torch.full(tensor.shape, torch.nan).to(tensor.dtype)


@pytest.mark.parametrize(
    ("recipe", "name", "change", "message"),
    [
        ("modelopt", f"{UP}.weight_scale", None, "lacks tensors: NAME"),
        ("modelopt", f"{UP}.weight_scale_2", None, "lacks tensors: NAME"),
        ("modelopt", f"{UP}.weight_scale", nans, "NAME in .* NaN"),
        ("modelopt", f"{UP}.weight_scale_2", nans, "NAME in .* NaN"),
        ("modelopt", f"{UP}.weight_scale_2", torch.zeros_like, "global scale of zero"),
        ("modelopt", f"{UP}.weight_scale", torch.zeros_like, "NAME in .* has zeros"),
        (
            "modelopt",
            f"{UP}.weight_scale",
            lambda each: each.view(torch.uint8),
            "unsupported type: NAME is U8",
        ),
        ("modelopt", f"{UP}.pre_quant_scale", lambda _: torch.ones(128), "unexpected tensors: NAME"),
        ("nvfp4 and fp8", f"{UP}.weight_global_scale", None, "lacks tensors: NAME"),
        ("nvfp4 and fp8", f"{UP}.weight_global_scale", torch.zeros_like, "global scale of zero"),
        ("nvfp4 and fp8", "model.layers.0.self_attn.o_proj.weight_scale", None, "lacks tensors: NAME"),
        ("integers", f"{UP}.weight_scale", None, "lacks tensors: NAME"),
        ("integers", f"{UP}.weight_scale", lambda each: each.repeat(1, 2), "wrong shape: NAME"),
        ("integers", f"{UP}.weight_scale", lambda each: each * (each != each.max()), "NAME in .* has zeros"),
        ("integers", f"{UP}.weight_packed", lambda each: each[:, :8].clone(), "wrong shape: NAME"),
        ("integers", f"{UP}.weight_g_idx", lambda _: torch.zeros(128).int(), "activation ordering.*NAME"),
        ("integers", f"{DENSE}.weight_zero_point", None, "lacks tensors: NAME"),
    ],
)
def test_a_wrong_tensor_is_named(copy, recipe, name, change, message):
    tensors = read_tensors(folder := copy(recipe))
    before = tensors.pop(name, None)
    write_tensors(folder, tensors | ({name: change(before)} if change else {}))
    with pytest.raises(StartupError, match=message.replace("NAME", name)):
        load(folder)


def test_lost_zero_points_do_not_pass_for_a_symmetric_format_of_the_same_shapes(copy):
    tensors = read_tensors(folder := copy("integers"))
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"] = {
        "first": stated([integers("x", group=32)])["config_groups"]["group_0"]
    } | config["config_groups"]
    edit_config(folder, quantization_config=config)
    load(folder)
    del tensors[f"{DENSE}.weight_zero_point"]
    write_tensors(folder, tensors)
    with pytest.raises(StartupError, match=f"lacks tensors: {DENSE}.weight_zero_point"):
        load(folder)


@pytest.mark.parametrize("recipe", RECIPES)
def test_without_its_description_nothing_is_read_as_plain(copy, recipe):
    edit_config(folder := copy(recipe), quantization_config=None)
    (folder / MODELOPT_CONFIG).unlink(missing_ok=True)
    with pytest.raises(StartupError, match=r"The checkpoint (lacks|has unexpected) tensors"):
        load(folder)


@pytest.mark.parametrize(("recipe", "suffix"), [("modelopt", "weight"), ("integers", "weight_packed")])
@pytest.mark.parametrize("to_the_end", [False, True])
def test_zeros_where_a_download_stopped_are_found(copy, recipe, suffix, to_the_end):
    path = (folder := copy(recipe)) / "model.safetensors"
    content, start = bytearray(path.read_bytes()), read_places(path)[f"{UP}.{suffix}"].start + 64 * 9 + 20
    end = len(content) if to_the_end else start + 4096
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(StartupError, match="has zeros in place of its values"):
        load(folder)
