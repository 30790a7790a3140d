"""--hf-overrides and --tokenizer change what every service reads, and so the model's identity."""

import json

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.overrides import apply_overrides
from fourstroke.common.rpc.identity import identify
from fourstroke.common.settings import ModelSettings
from fourstroke.common.spellings import read_spellings
from fourstroke.worker.config.engine import idle_overrides, read_model
from fourstroke.worker.config.fields import Fields, read_rope
from fourstroke.worker.config.settings import WorkerSettings
from tests.gateway.toy import Front, from_chat, user
from tests.support.checkpoints import CONFIG
from tests.support.saved_tokenizers import write_bytes_tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0}
NEWER = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500}}
OLDER = {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500}


def opened(folder, **flags):
    return Checkpoint.open(ModelSettings(model=str(folder), **flags))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (write_bytes_tokenizer(tmp_path / "model") / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "model"


def test_an_object_is_replaced_unless_it_is_a_model_s_config():
    config = {"plain": {"a": 1}, "text_config": {"model_type": "m", "inner": {"a": 1}}, "kept": 1}
    overrides = {"plain": {"b": 2}, "text_config": {"inner": {"b": 2}}, "new": None}
    nested = {"model_type": "m", "inner": {"a": 1, "b": 2}}
    assert apply_overrides(config, overrides) == {**overrides, "text_config": nested, "kept": 1}


@pytest.mark.parametrize("config", [NEWER, OLDER], ids=["newer", "older"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": YARN}, ("yarn", 4, 500)),
        ({"rope_scaling": YARN}, ("yarn", 4, 500)),
        ({"rope_parameters": YARN | {"rope_theta": 7}}, ("yarn", 4, 7)),
        ({"rope_theta": 7}, ("linear", 2, 7)),
        ({"rope_scaling": None}, ("default", 1, 500)),
    ],
    ids=str,
)
def test_rope_is_overridden_wherever_the_config_has_it(config, overrides, expected):
    rope = read_rope(Fields(apply_overrides(config | {"max_position_embeddings": 64}, overrides)), 16)
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == expected


def test_overrides_give_the_identity_of_a_config_that_was_edited(folder):
    plain, overridden = identify(opened(folder)), identify(opened(folder, hf_overrides={"index_topk": 8}))
    assert plain == identify(opened(folder, hf_overrides={})) != overridden
    (folder / "config.json").write_text(json.dumps(CONFIG | {"index_topk": 8}))
    assert identify(opened(folder)) == overridden


def test_an_identity_without_overrides_is_the_one_that_earlier_releases_stored(tmp_path):
    (tmp_path / "config.json").write_text('{"rope_parameters": {"rope_theta": 5}, "a": null}')
    (tmp_path / "tokenizer.json").write_text("{}")
    identity = identify(opened(tmp_path))
    assert (identity.config, identity.tokenizer) == ("4b046d16f3c3d356", "44136fa355b3678a")


def test_a_bad_override_is_named(folder):
    with pytest.raises(StartupError, match=r"needs index_topk, .* --hf-overrides"):
        read_model(opened(folder, hf_overrides={"index_topk": "all"}), WorkerSettings())


def test_an_override_that_changes_nothing_is_found(folder):
    overrides = {"index_top_k": 8, "index_topk": 8, "rope_theta": 7}
    assert idle_overrides(opened(folder, hf_overrides=overrides)) == ["index_top_k"]


def test_another_tokenizer_brings_its_tokens_and_template(folder, tmp_path):
    (other := tmp_path / "other").mkdir()
    write_bytes_tokenizer(other, words=["zebra"])
    (other / "config.json").unlink()
    (other / "chat_template.jinja").write_text("zebra {{ messages[0].content }}")
    (folder / "chat_template.jinja").write_text("own {{ messages[0].content }}")
    checkpoint = opened(folder, tokenizer=str(other))
    assert identify(checkpoint).tokenizer != identify(opened(folder)).tokenizer
    assert identify(checkpoint).config == identify(opened(folder)).config
    (folder / "tokenizer.json").unlink()
    front = Front(folder, tokenizer=str(other))
    assert from_chat(front, messages=[user("Hi")]) == "zebra Hi"
    assert read_spellings(checkpoint).inner[front.ids(front.chat([user("Hi")]))[0]] == b"zebra"
    with pytest.raises(StartupError, match=f"The tokenizer {tmp_path} has no tokenizer.json"):
        Front(other.with_name("model"), tokenizer=str(tmp_path))
